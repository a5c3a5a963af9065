"""Settings as YAML and JSON can hold them."""

import hashlib
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """A value as YAML and JSON can hold it."""
    match value:
        case None | bool() | str():
            return value
        case _ if hasattr(value, "tolist"):
            return value.tolist()
        case int() | float():
            return value
        case list() | tuple():
            return [plain(item) for item in value]
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
    return type(value).__name__


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flattened`."""
    settings: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = settings
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return settings


def digest_of(value: Any) -> str:
    """A short hash of its repr. Stored runs hold such hashes, so the form must stay."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Names that only one side has are no difference, so that a later release can add settings."""
    return "; ".join(
        f"{name} ({first[name]!r} against {second[name]!r})"
        for name in first
        if name in second and first[name] != second[name]
    )
