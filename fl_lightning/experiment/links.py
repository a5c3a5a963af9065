"""Arguments that a project's own LightningCLI fills in. Its YAML lacks them, and their defaults would be wrong."""

import ast
import inspect
import os
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from fl_common.errors import UserError
from fl_lightning.experiment.classes import argument_names

DEPTH = 3  # of the folders that are searched


def check_nothing_is_linked(section: str, kind: type, given: Collection[str]) -> None:
    """`given` names the arguments that the description sets, nested ones with full stops."""
    if kind.__module__.partition(".")[0] == "fl_lightning":
        return
    given = {_bare(name) for name in given}
    for file, target, how in _filled_in_under(_project_of(kind)):
        owner, _, name = _bare(target).partition(".")
        is_set = any(f"{own}.".startswith(f"{name}.") for own in given)
        if owner == section and name.partition(".")[0] in argument_names(kind) and not is_set:
            raise UserError(
                f"The LightningCLI in {file} sets {target} {how}, and that code does not run here. "
                f"Give {section}.init_args.{name} its value, or another setting's as ${{data.init_args.NAME}}."
            )


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "init_args")


def _project_of(kind: type) -> Path:
    """The working folder if the class lies in it, and else the class's outermost package."""
    file = Path(inspect.getfile(kind)).resolve()
    if file.is_relative_to(Path.cwd().resolve()):
        return Path.cwd()
    return file.parents[max(0, kind.__module__.count(".") - (file.name != "__init__.py"))]


@cache
def _filled_in_under(project: Path) -> list[tuple[Path, str, str]]:
    found = []
    for folder, subfolders, names in os.walk(project):
        is_deep = len(Path(folder).relative_to(project).parts) >= DEPTH
        subfolders[:] = [name for name in subfolders if not (is_deep or name[0] == "." or "test" in name)]
        for file in (Path(folder, name) for name in names if name.endswith(".py")):
            if file.is_file() and b"add_arguments_to_parser" in (source := file.read_bytes()):
                found += [(file, target, how) for target, how in _filled_in(source)]
    return found


def _filled_in(source: bytes) -> Iterator[tuple[str, str]]:
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return
    for call in calls:
        method, named = getattr(call.func, "attr", None), {own.arg: own.value for own in call.keywords}
        if method == "link_arguments":
            arguments = dict(zip(("source", "target"), call.args, strict=False)) | named
            if isinstance(target := arguments.get("target"), ast.Constant) and "source" in arguments:
                yield str(target.value), f"from {ast.unparse(arguments['source'])}"
        elif method == "set_defaults" and call.args and isinstance(defaults := call.args[0], ast.Dict):
            for key, value in zip(defaults.keys, defaults.values, strict=True):
                if isinstance(key, ast.Constant):
                    yield str(key.value), f"to {ast.unparse(value)}"
