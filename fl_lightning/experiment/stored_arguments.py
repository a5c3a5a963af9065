"""The code that a stored run's `init_args` would run. jsonargparse may import whatever text looks like a path."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from fl_common.errors import UserError
from fl_lightning.experiment.classes import reference_to
from fl_lightning.experiment.plugins import TRUST, admit_module, found_at
from fl_lightning.experiment.yaml_files import parsed
from fl_lightning.run.fingerprints import is_the_users

HARMLESS_BASES = ("Module", "Optimizer", "LRScheduler", "Callback", "LightningDataModule")
HARMLESS_MODULES = ("torch.nn.functional", "torch.nn.init", "torchvision.transforms", "torchmetrics.functional")
HARMLESS_LOGGERS = ("CSVLogger", "TensorBoardLogger")


def admit_arguments(arguments: Any, run: Path, trust_code: bool) -> None:
    """Without trust they may name only layers, optimisers, transforms and the like, and the user's own code."""
    for text in _texts_in(arguments):
        if not (".py:" in text or ("." in text and all(map(str.isidentifier, text.replace(":", ".").split("."))))):
            continue
        reference = reference_to(text)
        refusal = UserError(f"The run in {run} names {text}, which may run any code. {TRUST}")
        parts = reference.rpartition(":")[0].split(".")
        if not trust_code and (parts[0] in sys.stdlib_module_names or "__main__" in parts):
            raise refusal
        if admit_module(reference, run, trust_code) and not _is_harmless(reference) and not trust_code:
            raise refusal


def _texts_in(value: Any) -> Iterator[str]:
    """jsonargparse reads a text as YAML too."""
    if isinstance(value, Mapping | list):
        for item in [*value.keys(), *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value.strip()
        with suppress(yaml.YAMLError, ValueError):
            if (read := parsed(value, "An argument")) != value:
                yield from _texts_in(read)


def _is_harmless(reference: str) -> bool:
    source, _, name = reference.rpartition(":")
    try:
        found = found_at(reference)
    except UserError:
        try:  # it may be an attribute of a class
            found = getattr(found_at(reference_to(source)), name) if "." in source else None
        except (UserError, AttributeError):
            found = None
    if found is None or isinstance(found, torch.dtype):  # None: it is a text, such as data.csv
        return True
    if isinstance(found, type) and any(base.__name__ in HARMLESS_BASES for base in found.__mro__):
        return True
    if not (inspect.isclass(found) or inspect.isroutine(found)):
        return False
    home = found.__module__ or ""
    is_own = is_the_users(sys.modules.get(home)) and not home.startswith(("fl_lightning", "fl_common", "fl_callbacks"))
    return is_own or home.startswith((*HARMLESS_MODULES, "torch._C._nn")) or found.__name__ in HARMLESS_LOGGERS
