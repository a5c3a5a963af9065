"""The assignments in a user's files that the model's code depends on, such as `CONFIG = dict(lr=0.1)`.

They are read from the source, since at run time a setting cannot be told from a counter or a cache.
"""

import ast
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from numbers import Number
from types import ModuleType

# The seeds of one experiment may differ in the seed, the hardware and where files lie, and a run goes on with others.
SEED_OR_HARDWARE = re.compile(
    r"(?!(.*_)?(n|num)_seeds)(.*_)?(seeds?|random_state|devices?|gpus|workers|resume)|seed_(everything|value)",
    re.IGNORECASE,
)
# A private run publishes the hash, by which a short key could be guessed. So any key is a secret, unless its name says
# that it picks an entry of a batch or of the metrics.
SECRET = re.compile(r"(.*_)?(key|secret|password)", re.IGNORECASE)
KEY_OF_AN_ENTRY = re.compile(
    r"(.*_)?(label|target|class|input|output|image|text|feature|column|logit|loss|metric|monitor|sort)s?_key",
    re.IGNORECASE,
)
LOCATION = re.compile(r"(.*_)?(path|dir|folder|root)", re.IGNORECASE)
LOCATION_OR_RESULT = re.compile(r"(.*_)?(out|output)", re.IGNORECASE)


def assignments(
    file: ModuleType, names: Iterable[str], is_the_users: Callable[[ModuleType | None], bool]
) -> Iterator[str]:
    """To these names, and to those that the assigned values name, here or where they are imported from. A class's name
    stands for the assignments in its body."""
    waiting, seen = [(file, name) for name in sorted(names)], set()
    statements: dict[ModuleType, list[ast.stmt]] = {}
    for file, name in waiting:
        if (file, name) in seen or not is_the_users(file):
            continue
        seen.add((file, name))
        if file not in statements:
            statements[file] = _statements_of(file)
        for statement in statements[file]:
            if isinstance(statement, ast.ImportFrom):
                waiting += _origins(statement, file, name)
            for value in _values_given(statement, name):
                yield f"{name} = {ast.unparse(value)}"
                waiting += [(file, node.id) for node in ast.walk(value) if isinstance(node, ast.Name)]


def is_free(name: object, value: object) -> bool:
    """`value` may be its source."""
    name = str(name)
    if LOCATION.fullmatch(name):  # numbers are no location, though they be called drop_path
        return not _is_numbers(value)
    if LOCATION_OR_RESULT.fullmatch(name):
        return _has_a_slash(value)
    if SECRET.fullmatch(name):
        return not KEY_OF_AN_ENTRY.fullmatch(name)
    return bool(SEED_OR_HARDWARE.fullmatch(name))


def _is_numbers(value: object) -> bool:
    with suppress(ValueError, TypeError):
        value = ast.literal_eval(value) if isinstance(value, ast.expr) else value
    return all(isinstance(own, Number) for own in (value if isinstance(value, list | tuple) else [value]))


def _has_a_slash(value: object) -> bool:
    nodes = ast.walk(value) if isinstance(value, ast.AST) else []
    literals = [value, *(node.value for node in nodes if isinstance(node, ast.Constant))]
    return any(isinstance(own, str) and re.search(r"[/\\]", own) for own in literals)


def _statements_of(file: ModuleType) -> list[ast.stmt]:
    path = str(file.__file__)
    linecache.checkcache(path)
    try:
        return ast.parse("".join(linecache.getlines(path))).body
    except SyntaxError:  # it is being edited
        return []


def _origins(statement: ast.ImportFrom, file: ModuleType, name: str) -> list[tuple[ModuleType, str]]:
    own_names = [
        name if alias.name == "*" else alias.name
        for alias in statement.names
        if (alias.asname or alias.name) in (name, "*")
    ]
    if not own_names:
        return []
    origin = sys.modules.get(resolve_name("." * statement.level + (statement.module or ""), file.__package__))
    return [(origin, own) for own in own_names] if origin else []


def _values_given(statement: ast.stmt, name: str) -> Iterator[ast.AST]:
    is_its_class = isinstance(statement, ast.ClassDef) and statement.name == name
    for own in getattr(statement, "body", []) if is_its_class else [statement]:
        targets = [target for target in _targets_of(own) if is_its_class or target == name]
        if not all(is_free(target, getattr(own, "value", None)) for target in targets):
            yield _WithoutFreeEntries().visit(own)


def _targets_of(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        targets = [statement.target]
    else:
        return []
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


class _WithoutFreeEntries(ast.NodeTransformer):
    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        return None if is_free(node.arg, node.value) else self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        entries = zip(node.keys, node.values, strict=True)
        kept = [(key, value) for key, value in entries if not is_free(getattr(key, "value", ""), value)]
        return self.generic_visit(ast.Dict([key for key, _ in kept], [value for _, value in kept]))
