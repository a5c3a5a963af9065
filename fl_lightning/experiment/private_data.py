"""What a private experiment may read off its data, beyond training on it."""

from collections.abc import Sequence
from pathlib import Path

from fl_common.errors import UserError
from fl_common.files import read_json
from fl_lightning.core.publication import CLASSES, SCORES, Publication
from fl_lightning.data.catalog import known_name
from fl_lightning.experiment.resolve import build_methods
from fl_lightning.experiment.settings import Settings
from fl_lightning.methods import roles
from fl_lightning.run.folder import holds_run

SIMULATING = "If the data is public, and privacy is only being simulated, add --public-data."


def publication_of(settings: Settings) -> Publication:
    private = [method for method in build_methods(settings) if roles.PROMISES_PRIVACY in method.roles]
    return Publication(type(private[0]).__name__ if private else None)


def reads_as_public(settings: Settings, fact: str) -> bool:
    """The named datasets are public, whatever runs on them."""
    is_public = settings.public_data or known_name(str(settings.dataset)) is not None
    return is_public or publication_of(settings).allows("fact", fact)


def check_private_data(settings: Settings) -> None:
    if settings.holdout and not reads_as_public(settings, SCORES):
        raise UserError(
            "--holdout, which `tune:` also uses, would publish exact scores on the clients' samples, and the privacy "
            f"guarantee does not cover those. Tune on public data, and give the values that it finds. {SIMULATING}"
        )
    if "data" not in settings.arguments:
        public_classes(settings)


def public_classes(settings: Settings) -> Sequence[str]:
    """The model's classes, or none where they are those that occur in the data."""
    if settings.classes and not len(set(settings.classes)) == len(settings.classes) > 1:
        raise UserError("--classes must name at least two classes, each once, with commas between them.")
    if reads_as_public(settings, CLASSES):
        return settings.classes
    out = Path(str(settings.out)).expanduser()
    if not settings.classes and settings.resume and holds_run(out) and (out / "model.json").exists():
        return list(read_json(out / "model.json")["classes"])  # the run has published them already
    if not settings.classes:
        raise UserError(
            "A private run cannot read its classes off the data, since a rare one would reveal its client. "
            f"List all that could occur, as --classes healthy,flu. {SIMULATING}"
        )
    if settings.image_size is None:
        raise UserError(
            f"A private run cannot read the size of its images off the data. Give --image-size. {SIMULATING}"
        )
    return settings.classes
