"""A package's names, imported on first use, so that --help and a refusal of the settings do not wait for torch."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any


def importing_lazily(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `homes` gives the module that holds each name."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(f"{homes[name]}.{name}")

    return get
