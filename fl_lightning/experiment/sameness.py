"""What an experiment is made of beyond its settings, in fingerprints that are the same for every seed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from fl_common.errors import UserError
from fl_common.plain_values import digest_of, flattened
from fl_lightning.experiment.classes import reference_to
from fl_lightning.experiment.loaded import Data
from fl_lightning.experiment.models import build_module
from fl_lightning.experiment.plugins import found_at, method_names
from fl_lightning.experiment.resolve import as_config
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.yaml_files import SECTIONS
from fl_lightning.run.fingerprints import ARGUMENTS, INITIAL_WEIGHTS, code_fingerprint, weights_fingerprint
from fl_lightning.run.identity import is_free_setting


def fingerprints_of(data: Data, module: nn.Module) -> dict[str, str]:
    """`module` has not trained yet. A network that is chosen by name is known by that name."""
    settings, found = data.settings, dict(data.fingerprints)
    if ":" in settings.model or settings.weights:
        with_seed_0 = build_module(replace(settings, seed=0), data.inputs) if settings.seed else module
        found[INITIAL_WEIGHTS] = weights_fingerprint(with_seed_0)
    named = list(_classes_in({name: own for name, own in settings.arguments.items() if name in SECTIONS}))
    named += [found_at(own) for own in (settings.model, *method_names(settings.method)) if ":" in own]
    if arguments := _arguments_of_classes(settings):  # settings are compared only where both runs name them
        found[ARGUMENTS] = digest_of(arguments)
    if named:
        found["the experiment's code"] = code_fingerprint(named)
    return found


def _arguments_of_classes(settings: Settings) -> list[str]:
    flat = flattened(as_config(settings))
    of_classes = [name for name in flat if "." in name and name.partition(".")[0] in (*SECTIONS, "model_args")]
    return sorted(name for name in of_classes if not is_free_setting(name, flat[name]))


def _classes_in(value: Any, key: str = "") -> Iterator[Any]:
    if isinstance(value, Mapping):
        for name in sorted(name for name in value if not name.startswith("logger")):
            yield from _classes_in(value[name], name)
    elif isinstance(value, list):
        for item in value:
            yield from _classes_in(item)
    elif key.endswith("class_path") and ":" in (reference := reference_to(value)):
        with suppress(UserError):  # the class that takes it has its own way to read it
            yield found_at(reference)
