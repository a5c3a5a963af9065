"""Objects from a `class_path` and its `init_args`, by jsonargparse, which is LightningCLI's own parser."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from fl_common.errors import UserError, suggestion
from fl_common.plain_values import flattened, nested
from fl_lightning.experiment.layers import under
from fl_lightning.experiment.plugins import found_at, search_the_working_folder
from fl_lightning.experiment.yaml_files import parsed

Spec = Mapping[str, Any]  # flat: "class_path", "init_args.lr", "dict_kwargs.other"


def reference_to(class_path: str) -> str:
    """`package.Class` as `package:Class`."""
    module, _, name = str(class_path).rpartition(".")
    return class_path if ":" in str(class_path) or not module else f"{module}:{name}"


def class_path_of(reference: str) -> str:
    return reference if ".py:" in reference else reference.replace(":", ".")


def class_at(class_path: str, usual_package: str | None = None) -> type:
    """A class of the `usual_package` needs only its name."""
    if ":" in (reference := reference_to(class_path)):
        found = found_at(reference)
    else:
        if class_path == "ReduceLROnPlateau":  # LightningCLI's takes a monitor
            usual_package = "lightning.pytorch.cli"
        found = usual_package and getattr(importlib.import_module(usual_package), str(class_path), None)
    if not isinstance(found, type):
        raise UserError(f"The class_path {class_path!r} must name a class with its module, as package.module.Class.")
    return found


@cache
def argument_names(kind: type) -> set[str]:
    """With those that it hands on to its base class."""
    return set(_first_parts(_parser(kind, ()).get_defaults().get("init_args") or Namespace()))


def _first_parts(arguments: Namespace) -> list[str]:
    return [key for key in arguments.keys(branches=True) if "." not in key]


def checked(section: str, kind: type, spec: Spec, supplied: Collection[str] = ()) -> dict[str, Any]:
    """The spec with its texts read by the class's annotations. `supplied` arguments come later, from elsewhere."""
    config = _parse(section, kind, spec, supplied)[1]
    read = {key: config.get(key) for key in spec if key.startswith("init_args.")}
    return dict(spec) | {key: _listed(value) for key, value in read.items() if _is_plain(value, spec[key])}


def keywords_of(section: str, kind: type, spec: Spec, supplied: Collection[str] = ()) -> dict[str, Any]:
    """What to call the class with. Arguments that are classes themselves are built."""
    parser, config = _parse(section, kind, spec, supplied)
    with _naming(section, kind):
        arguments = parser.instantiate(config).get("init_args") or Namespace()
    return {key: arguments[key] for key in _first_parts(arguments)} | nested(under("dict_kwargs", spec))


def built(section: str, kind: type, spec: Spec, supplied: Mapping[str, Any] | None = None) -> Any:
    supplied = supplied or {}
    return kind(**keywords_of(section, kind, spec, supplied), **supplied)


def each_built(section: str, specs: Any, usual_package: str) -> list[Any]:
    """From one class or a list of them, as a Trainer takes callbacks and loggers."""
    objects, specs = [], parsed(specs, section) if isinstance(specs, str) else specs
    for given in specs if isinstance(specs, list) else [specs]:
        spec = flattened(given) if isinstance(given, Mapping) else {"class_path": given}
        spec = {key: value for key, value in spec.items() if key != "init_args"}
        objects.append(built(section, class_at(spec.get("class_path", ""), usual_package), spec))
    return objects


def _parser(kind: type, supplied: Collection[str]) -> ArgumentParser:
    search_the_working_folder()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "init_args", instantiate=False, fail_untyped=False, skip=set(supplied))
    return parser


def _parse(section: str, kind: type, spec: Spec, supplied: Collection[str]) -> tuple[ArgumentParser, Namespace]:
    arguments, known = nested(under("init_args", spec)), argument_names(kind)
    for name in arguments:
        if name not in known:
            raise UserError(f"{section}: {kind.__name__} has no argument {name!r}.{suggestion(name, known)}")
    with _naming(section, kind):
        parser = _parser(kind, supplied)
        return parser, parser.parse_object({"init_args": arguments} if arguments else {})


@contextmanager
def _naming(section: str, kind: type) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        reason = " ".join(str(error).split()).replace("init_args.", f"{section}.init_args.", 1)
        raise UserError(f"Cannot build {kind.__name__}. {reason}") from error


def _is_plain(value: Any, written: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_plain(item, written) for item in value)
    return type(value) in (bool, int, float, str) or (value is None and written in (None, "null"))


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, list | tuple) else value
