"""A sweep's files. Any of them may be a stored run's, and then may name code that came with that run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fl_lightning.experiment.layers import normalised, overlaid
from fl_lightning.experiment.models import OPTIMISER_SETTINGS
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS, Settings
from fl_lightning.experiment.trust import admit_code, has_classes, stored_run_of
from fl_lightning.experiment.yaml_files import read_description, spelt

OF_ONE_RUN = ("out", "name")


@dataclass
class Origins:
    """Which of a sweep's settings come from stored runs. Every run of the sweep is resolved through it."""

    trust_code: bool = False
    layers: list[tuple[Mapping[str, Any], Path]] = field(default_factory=list)  # flat, each with its run
    of_the_sweep_file: Path | None = None  # if that is a run's, every setting counts as the run's
    _admitted: set[str] = field(default_factory=set)

    def resolve(self, given: Mapping[str, Any]) -> Settings:
        flat, authors = normalised(given), dict[str, Path]()
        for key, value in given.items():
            entry = repr((key, value, has_classes(flat)))
            if entry not in self._admitted and (run := self._author_of(key, value)):
                authors |= dict.fromkeys(normalised({key: value}), run)
                self._admitted.add(entry)  # so that an import is announced once, and not for each run
        admit_code(flat, authors, self.trust_code)
        settings = resolve({}, PRESETS, given)
        # A sweep's conditions and methods share the other settings, though only some of them may use one.
        of_the_model = [name for name in settings.asked if name in OPTIMISER_SETTINGS or name.startswith("model_args.")]
        return replace(settings, asked=frozenset(key for key in of_the_model if not self._author_of(key, flat[key])))

    def _author_of(self, key: str, value: Any) -> Path | None:
        for layer, run in self.layers:
            if key in layer and repr(layer[key]) == repr(value):  # as text, since a NaN equals nothing
                return run
        return self.of_the_sweep_file


def read_sweep(file: str | None, configs: Sequence[str], trust_code: bool) -> tuple[dict[str, Any], Origins]:
    """The sweep file's content. Under `config` are the flat settings of the files that it and --config name."""
    path, origins = Path(file or "").expanduser(), Origins(trust_code)
    written = read_description(path) if file else {}
    if file:
        origins.of_the_sweep_file = stored_run_of(path, written)
    content = {spelt(key): value for key, value in written.items()}
    named = content.get("config", [])
    beside = [path.parent / name for name in ([named] if isinstance(named, str) else named)]
    layers = []
    for config in (*beside, *(Path(name).expanduser() for name in configs)):
        settings = read_description(config)
        layers.append(normalised(settings))
        if run := stored_run_of(config, settings):
            origins.layers.append((layers[-1], run))
    content["config"] = {key: value for key, value in overlaid(*layers).items() if key not in OF_ONE_RUN}
    return content, origins
