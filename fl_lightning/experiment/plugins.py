"""Methods and models by name, or by where a user's class lives."""

import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fl_common.errors import UserError, check_choice, suggestion
from fl_lightning.core.method import Method
from fl_lightning.data.datamodules import is_datamodule_class
from fl_lightning.methods import built_in

log = logging.getLogger("fl_lightning")
TRUST = "If you trust it, add --trust-code (trust_code=True)."
FIND_THE_PROJECT = "Run from its folder, or install it. If its code is under src/, set PYTHONPATH=src."
# Where the references of the stored run last opened were found, since the working folder may not have them.
_folders: dict[str, Path] = {}
_trusted_runs: set[Path] = set()  # whose files have been imported


def imported(reference: str) -> Any:
    """The model, method or DataModule at a reference."""
    check_reference(reference)
    found = found_at(reference)
    is_data = isinstance(found, type) and is_datamodule_class(found)
    if not (is_data or _is_class_of(found, nn.Module, Method) or _builds_a_model(found)):
        raise UserError(f"{reference} is refused: it is not a subclass of torch.nn.Module or of Method.")
    return found


def found_at(reference: str) -> Any:
    """What `package.module:Name` or `path/to/file.py:Name` names. The working folder is searched too."""
    source, _, name = reference.rpartition(":")
    folder = _folders.get(reference, Path.cwd())
    try:
        if source.endswith(".py"):
            module = _from_file(_stored_file(source, folder) if reference in _folders else Path(source).expanduser())
        else:
            module = _by_name(source, folder)
    except (ModuleNotFoundError, ValueError) as error:
        raise UserError(f"Cannot import {reference}: {error}. {_how_to_import(source, error)}") from error
    if not hasattr(module, name):
        where = getattr(module, "__file__", "this notebook")
        raise UserError(f"Cannot import {reference}: {where} has no {name!r}.{suggestion(name, vars(module))}")
    return getattr(module, name)


def _how_to_import(source: str, error: Exception) -> str:
    missing = getattr(error, "name", None)
    if not missing or f"{source}.".startswith(f"{missing}."):
        return FIND_THE_PROJECT
    return (
        f"The project was found, but it imports {missing}. Install that dependency. If it is part of the project, "
        "put its folder on the path, as with PYTHONPATH=src."
    )


def search_the_working_folder() -> None:
    """A project's own script finds the modules beside it, and so must the `fl-lightning` command."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def check_reference(reference: str) -> None:
    """Refuse what cannot hold a model or method, and may act when it is imported."""
    source = reference.rpartition(":")[0]
    parts = source.split(".")
    if not source.endswith(".py") and (
        not all(parts) or parts[0] in sys.stdlib_module_names or "__main__" in parts[1:]
    ):
        raise UserError(f"{reference} is refused: it is not a subclass of torch.nn.Module or of Method.")


def admit(reference: str, run: Path | None, trust_code: bool) -> None:
    """Import what the stored `run` names, if it is the user's own or trusted. With no run, the user named it."""
    _folders.pop(reference, None)
    if run is None:
        return
    check_reference(reference)
    if not admit_module(reference, run, trust_code):
        source = reference.rpartition(":")[0]
        raise UserError(f"Cannot import {reference}: there is no {source}. {FIND_THE_PROJECT}")
    if not (isinstance(imported(reference), type) or trust_code):
        raise UserError(f"The run in {run} names {reference}, which is a function, not a class. {TRUST}")


def admit_module(reference: str, run: Path, trust_code: bool) -> bool:
    """Refuse a module that came with the stored run. Returns whether there is such a module."""
    source = reference.rpartition(":")[0]
    folder = Path.cwd() if _places(source, Path.cwd()) or not _places(source, run) else run.absolute()
    places = _places(source, folder)
    if not places:
        return False
    for place, is_installed in places:
        if not trust_code and (doubt := _doubt(place, is_installed, run)):
            raise UserError(f"The run in {run} names {reference}, which {doubt}. Importing it runs its code. {TRUST}")
        if any(place.is_relative_to(other) for other in _trusted_runs - {run.absolute()}) and is_installed:
            raise UserError(f"{source} has been imported from another run, as {place}. Open {run} in a new process.")
    _folders[reference] = folder
    _trusted_runs.update({folder} - {Path.cwd()})
    log.info(f"Importing {reference} from {places[0][0].parent}, as the run in {run} asks.")
    return True


def _stored_file(source: str, folder: Path) -> Path:
    """The run may have been started from another folder."""
    file = folder / Path(source).expanduser()
    return file if file.is_file() else folder / file.name


def _places(source: str, folder: Path) -> list[tuple[Path, bool]]:
    """Where an import would look, and whether that is installed, without importing anything."""
    if source.endswith(".py"):
        return [(file, False)] if (file := _stored_file(source, folder)).is_file() else []
    top, *rest = source.split(".")
    if top == "__main__":  # the running script
        return [(Path(sys.argv[0]).absolute(), True)]
    spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(folder)])
    roots = [Path(root).absolute() for root in spec.submodule_search_locations or [str(spec.origin)]] if spec else []
    return [(root.joinpath(*rest), root.parent != folder) for root in roots]


def _doubt(place: Path, is_installed: bool, run: Path) -> str:
    project = Path.cwd().resolve()
    for form in (os.path.abspath, os.path.realpath):  # a link must not lead out of the folder unnoticed
        file, folder = Path(form(place)), Path(form(run))
        if not is_installed and project in folder.parents:
            folder = project / folder.relative_to(project).parts[0]  # all that was unpacked with the run
        if file.is_relative_to(folder):
            return f"came with the folder {folder}"
    if not (is_installed or Path(os.path.abspath(place)).is_relative_to(project)):
        return "is neither installed nor in the working folder"
    return ""


def _by_name(name: str, folder: Path) -> ModuleType:
    if name != "__main__" and str(folder) not in sys.path and not importlib.util.find_spec(name.partition(".")[0]):
        sys.path.append(str(folder))
    return importlib.import_module(name)


def _from_file(file: Path) -> ModuleType:
    file = file.resolve()
    if not file.is_file():
        raise ModuleNotFoundError(f"there is no file {file}")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the files beside it
    usual = None if "." in file.stem else importlib.util.find_spec(file.stem)
    if usual and usual.origin and Path(usual.origin).resolve() == file:
        return importlib.import_module(file.stem)
    # Its name is another module's, such as another run's net.py.
    name = f"{file.stem.replace('.', '_')}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _is_class_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, type) and issubclass(value, kinds)


def _builds_a_model(value: Any) -> bool:
    """A function of the user's own, or a library's that is declared to return a module."""
    if not inspect.isfunction(value := inspect.unwrap(value)):
        return False
    file = Path(inspect.getfile(value))
    is_own = file.is_file() and not any(
        file.is_relative_to(sysconfig.get_path(place)) for place in ("stdlib", "purelib")
    )
    return is_own or _is_class_of(inspect.signature(value).return_annotation, nn.Module)


def method_names(method: str) -> list[str]:
    names = [name.strip() for name in method.split("+")]
    return [name if ":" in name else name.lower() for name in names]


def method_classes(method: str) -> list[type[Method]]:
    classes = []
    for name in method_names(method):
        if ":" not in name:
            check_choice("method", name, built_in())
        kind = imported(name) if ":" in name else built_in()[name]
        if not _is_class_of(kind, Method):
            raise UserError(f"{name} is not a subclass of fl_lightning.methods.Method.")
        classes.append(kind)
    return classes
