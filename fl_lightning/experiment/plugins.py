"""Methods and models by name, or by where a user's class lives."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from fl_callbacks._helpers.errors import UserError, check_choice, suggestion
from fl_lightning.core.method import Method
from fl_lightning.methods import built_in


def imported(reference: str) -> Any:
    """The object at `package.module:Name` or `path/to/file.py:Name`. The working folder is searched too."""
    module_name, _, name = reference.rpartition(":")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        folder, module_name = str(Path(module_name).expanduser().resolve().parent), Path(module_name).stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(module_name)
    except (ModuleNotFoundError, ValueError) as error:
        raise UserError(f"Cannot import {reference}: {error}. Run from its folder, or install it.") from error
    if not hasattr(module, name):
        raise UserError(
            f"Cannot import {reference}: {module.__file__} has no {name!r}.{suggestion(name, vars(module))}"
        )
    return getattr(module, name)


def method_classes(method: str) -> list[type[Method]]:
    classes = []
    for name in map(str.strip, method.split("+")):
        if ":" not in name:
            name = name.lower().replace("centralized", "centralised")
            check_choice("method", name, built_in())
        kind = imported(name) if ":" in name else built_in()[name]
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise UserError(f"{name} is not a subclass of fl_lightning.methods.Method.")
        classes.append(kind)
    return classes
