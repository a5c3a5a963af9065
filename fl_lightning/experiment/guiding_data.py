"""FedEGG's guiding set, as the settings describe it."""

import logging
import random
from dataclasses import replace
from pathlib import Path

from fl_common.errors import UserError, check_count
from fl_lightning import guiding
from fl_lightning.data import catalog
from fl_lightning.data.built_in import Images
from fl_lightning.data.images import ImageSet
from fl_lightning.experiment.classes import class_at
from fl_lightning.experiment.description import site_specs
from fl_lightning.experiment.models import Inputs
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.unused import refuse_unused
from fl_lightning.guiding.public import SOURCES

log = logging.getLogger("fl_lightning")
GENERATED_PER_CLASS = 32


def load_guiding(settings: Settings, inputs: Inputs, out: Path) -> tuple[ImageSet, guiding.Selection | None]:
    """The guiding images, and the selection that they came from if they are part of a public set."""
    if "data" in settings.arguments:
        inputs = _as_the_sites_images(settings, inputs)
    source, few_classes, selection = settings.guide_data, len(inputs.classes) <= 10, None
    if settings.guide_images is not None:
        check_count("guide_images", settings.guide_images)
    public = _public_set(settings)
    refuse_unused(settings, _unused_by_the_source(settings, bool(public)), f"the guiding data is {source}")
    if public:
        selection = _selection(settings, inputs, public, out)
        count = settings.guide_classes or min(20 if few_classes else 40, len(public.ids))
        chosen = selection.choose(count, public.ids, settings.guide_level, settings.seed)
        if len(chosen) < count:
            reason = f"the ranking holds only {len(chosen)} classes"
            refuse_unused(settings, ["guide_classes"], reason, f"Give --guide-classes {len(chosen)} or fewer.")
        images = public.images(chosen, settings.guide_images, inputs.size)
    elif settings.guide_level != "low":
        raise UserError(
            f"--guide-level {settings.guide_level} needs a public set to draw from: tiny-imagenet or imagenet."
        )
    elif source == "generated":
        count = min(settings.guide_classes or (10 if few_classes else 30), len(inputs.classes))
        names = sorted(random.Random(0).sample(inputs.classes, count))
        per_class = settings.guide_images if "guide_images" in settings.given else None
        images = guiding.generated_images(
            names, per_class or GENERATED_PER_CLASS, model=settings.llm_model, image_model=settings.image_model
        )
    elif source == "fonts":
        images = guiding.rendered_digits(side=inputs.size)
    else:
        images = catalog.load(source, settings.data, image_size=inputs.size).train
    log.info(f"Guiding task: {len(images):,} images of {len(images.classes)} classes from {source}.")
    return inputs.view_of(images), selection


def _unused_by_the_source(settings: Settings, is_public_set: bool) -> list[str]:
    if is_public_set:
        return ["image_model"]
    if settings.guide_data == "generated":
        return ["guide_source"]
    takes_all_images = settings.guide_images is None and settings.guide_data != "fonts"
    unused = ["guide_source", "guide_classes", "llm_model", "image_model"]
    return unused if takes_all_images else [*unused, "guide_images"]


def _as_the_sites_images(settings: Settings, inputs: Inputs) -> Inputs:
    """Of all DataModules, it is known only of `Images` how it prepares its samples."""
    specs = site_specs(settings.arguments["data"], settings.arguments.get("sites", {})).values()
    if not specs or any(class_at(spec["class_path"]) is not Images for spec in specs):
        raise UserError(
            "FedEGG's guiding images cannot be made to look like a DataModule's samples. "
            "In Python, pass FedEGG a guiding dataset in the form of those samples."
        )
    half = [0.5] * inputs.offered["in_channels"]
    return replace(inputs, mean=half, std=half)


def _public_set(settings: Settings) -> guiding.PublicSet | None:
    source, name = settings.guide_data, catalog.known_name(settings.guide_data)
    try:
        if name in ("tiny-imagenet", "imagenet"):
            root = catalog.data_folder(settings.data)
            beside = [
                path
                for path in root.parent.glob("*")
                if path.is_dir() and catalog.known_name(catalog.plain(path.name)) == name
            ]
            within = root.is_dir() and any(
                catalog.known_name(catalog.plain(path.name)) == name for path in root.iterdir()
            )
            # --data may be the clients' own folder, which a download must not land in.
            is_own = catalog.guess(settings.data) == "custom" or catalog.known_name(catalog.plain(root.name))
            data = root if within or not is_own else root.parent if beside else None
            return guiding.PublicSet(catalog.locate(name, data, own_folder=False))
        if name or source in ("generated", "fonts") or not (path := catalog.own_path(source, settings.data)).is_dir():
            return None
    except UserError as error:
        raise UserError(f"FedEGG's guiding data (--guide-data): {error}") from error
    public = guiding.PublicSet(path)
    return public if public.is_imagenet else None


def _selection(settings: Settings, inputs: Inputs, public: guiding.PublicSet, out: Path) -> guiding.Selection:
    if settings.guide_level == "high":
        return guiding.Selection("a random draw", {})
    # A resumed run keeps its own, whatever has become of the cache or the key.
    saved = out / "guiding.json"
    if (settings.resume and saved.exists()) or settings.guide_source not in SOURCES:
        path = saved if settings.resume and saved.exists() else Path(settings.guide_source).expanduser()
        selection = guiding.Selection.load(path)
        log.info(f"Guiding classes come from {selection.source}, as saved in {path}")
        return selection
    return guiding.select(inputs.classes, public.ids, settings.guide_source, settings.llm_model)
