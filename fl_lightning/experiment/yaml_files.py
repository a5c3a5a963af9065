"""YAML as people write it, within limits."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from fl_common.errors import UserError
from fl_common.text import read_text
from fl_common.versions import FORMAT_VERSION, check_version

MAX_SIZE = 250_000  # characters, with every alias written out
MAX_DEPTH = 32


class _TextLoader(yaml.BaseLoader):
    """Leaves values as text, so that their setting's type decides what 1e-3, 010 or `no` mean."""

    flatten_mapping: Any = SafeConstructor.flatten_mapping

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, keys = super().compose_mapping_node(anchor), set()
        for key in (spelt(key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key in keys:
                raise yaml.YAMLError(f"the key {key} is given twice")
            keys.add(key)
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        self.flatten_mapping(node)
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def spelt(key: str) -> str:
    section, dot, name = key.strip().lstrip("-").replace("-", "_").partition(".")
    return section.lower() + dot + (name if section == "model_args" else name.lower())


def parsed(text: str, source: object, loader: Any = yaml.SafeLoader, limit: int = MAX_SIZE) -> Any:
    too_deep = UserError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        level, size = [yaml.compose(text, yaml.BaseLoader)], 0
    except RecursionError:
        raise too_deep from None
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(node.value) + 1 for node in level if node)
        if size > limit:
            raise UserError(f"{source} is over the limit of {limit:,} characters once its aliases are written out.")
        level = [child for node in level for child in _children(node)]
        if not level:
            return yaml.load(text, loader)
    raise too_deep


def _children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return list(chain.from_iterable(node.value))
    return node.value if isinstance(node, yaml.SequenceNode) else []


def read_yaml(path: str | Path) -> dict[str, Any]:
    text = read_text(Path(path).expanduser(), MAX_SIZE).expandtabs(2).replace("\xa0", " ")
    try:
        content = parsed(text, path, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    version = content.get("format_version", str(FORMAT_VERSION))
    check_version(int(version) if str(version).isdecimal() else version, Path(path))
    return content
