"""One layer of settings, such as a file or the flags, as flat keys in one spelling.

LightningCLI's keys become `model.class_path`, `model.init_args.lr`, `sites.north.root` and the like.
"""

import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import yaml

from fl_common.errors import UserError
from fl_common.plain_values import flattened
from fl_lightning.experiment.yaml_files import SECTIONS, spelt

CLASS_SECTIONS = ("model", "data", "optimizer", "lr_scheduler")
PARTS_OF_A_CLASS = ("class_path", "init_args", "dict_kwargs")
SHORT_NAMES = {
    "seed_everything": "seed",
    "trainer.accelerator": "accelerator",
    "trainer.devices": "devices",
    "trainer.num_nodes": "num_nodes",
    "trainer.precision": "precision",
    "trainer.gradient_clip_val": "gradient_clip_val",
    "trainer.accumulate_grad_batches": "accumulate_grad_batches",
}
IMAGES = "fl_lightning.data.Images"  # its arguments are the settings of the same names
INTERPOLATION = re.compile(r"\$\{([^{}]*)\}")


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "none", "~"))


def normalised(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, with keys such as `fedprox.mu`, and with underscores for dashes."""
    flat: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for key, value in _entries(layer):
        if key == "seed_everything" and (is_null(value) or str(value).lower() in ("true", "false")):
            continue  # any seed will do
        if key in (*SHORT_NAMES, "batch_size") and is_null(value) and key != "trainer.gradient_clip_val":
            continue
        if key == "trainer.devices" and value == [0]:
            value = 1
        name = SHORT_NAMES.get(key) or _in_full(key)
        if name in flat and str(flat[name]) != str(value):
            raise UserError(
                f"One setting is given twice: {written_as[name]} is {flat[name]!r}, and {key} is {value!r}. Remove one."
            )
        flat[name], written_as[name] = value, key
    return flat


def _entries(layer: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in layer.items():
        if spelt(key).partition(".")[0] not in SECTIONS:
            yield from ((spelt(name), own) for name, own in flattened({key: value}).items() if name != "format_version")
            continue
        if spelt(key) == "sites" and isinstance(value, Mapping):
            if dotted := [name for name in value if "." in str(name)]:
                raise UserError(f"The name of the site {dotted[0]!r} must not hold a full stop.")
            value = {str(name): own or "{}" for name, own in value.items()}
        yield from _leaves(spelt(key), value)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    holds_arguments = key in SECTIONS or key.endswith(PARTS_OF_A_CLASS[1:])
    if isinstance(value, Mapping) and (holds_arguments or _can_be_flattened(value)):
        for name, own in value.items():
            yield from _leaves(f"{key}.{name}", own)
    elif _holds_odd_keys(value):
        yield key, yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=1 << 30).strip()
    elif not (value is None and key.endswith(PARTS_OF_A_CLASS[1:])):
        yield key, value


def _can_be_flattened(value: Mapping[Any, Any]) -> bool:
    return bool(value) and all(isinstance(name, str) and "." not in name for name in value)


def _holds_odd_keys(value: Any) -> bool:
    """Flat keys and JSON would lose them, so such a value is kept as YAML text, which jsonargparse reads too."""
    if isinstance(value, Mapping):
        return not _can_be_flattened(value) or any(map(_holds_odd_keys, value.values()))
    return isinstance(value, list) and any(map(_holds_odd_keys, value))


def _in_full(key: str) -> str:
    """As in LightningCLI, `model.lr` is short for `model.init_args.lr`."""
    section, _, name = key.partition(".")
    if section in CLASS_SECTIONS and name and name.partition(".")[0] not in PARTS_OF_A_CLASS:
        return f"{section}.init_args.{name}"
    if section == "sites" and name.split(".")[1:2] == ["init_args"]:
        return key.replace(".init_args", "", 1)
    return key


def under(prefix: str, flat: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{prefix}."): value for key, value in flat.items() if key.startswith(f"{prefix}.")}


def overlaid(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """The later win."""
    return reduce(_overlaid, layers, dict[str, Any]())


def _overlaid(lower: dict[str, Any], higher: Mapping[str, Any]) -> dict[str, Any]:
    """A value replaces all that stood under its key, as `trainer.logger: null` does a logger's arguments."""
    replacing = [key for key in higher if key.partition(".")[0] in SECTIONS and key not in ("model", "data")]

    def is_replaced(key: str) -> bool:
        return any(key.startswith(f"{other}.") or other.startswith(f"{key}.") for other in replacing)

    kept = {key: value for key, value in lower.items() if key in ("model", "data") or not is_replaced(key)}
    for short, section in (("model", "model"), ("dataset", "data")):
        is_argument = kept.get(f"{section}.class_path") == IMAGES and ":" not in str(higher.get(short))
        if short in higher and not is_argument:
            kept.pop(f"{section}.class_path", None)
        if f"{section}.class_path" in higher:
            kept.pop(short, None)
    # Later keys win over their short names, so the higher go last. The sites keep their order.
    return {key: kept[key] for key in kept if key not in higher or key.startswith("sites.")} | dict(higher)


def with_values(flat: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A value that is a class keeps none of the arguments of the class that it replaces."""
    cleared = {name: None for name, value in values.items() if isinstance(value, Mapping)}
    return overlaid(flat, cleared, normalised(values))


def interpolated(flat: Mapping[str, Any]) -> dict[str, Any]:
    """With another setting's value in place of `${data.init_args.size}`, in the arguments of classes."""

    def value_of(name: str, key: str, passed: tuple[str, ...]) -> Any:
        target = SHORT_NAMES.get(name) or _in_full(name)
        if ":" in name:
            raise UserError(f"{key} is ${{{name}}}, and OmegaConf's resolvers are not run. Write the value itself.")
        if flat.get(target) is None or target in passed:
            raise UserError(f"{key} is ${{{name}}}, but no such setting has a value. Write the value itself.")
        return filled(flat[target], key, (*passed, target))

    def filled(value: Any, key: str, passed: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [filled(item, key, passed) for item in value]
        if isinstance(value, Mapping):
            return {name: filled(item, key, passed) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        if whole := INTERPOLATION.fullmatch(value):
            return value_of(whole[1], key, passed)
        return INTERPOLATION.sub(lambda match: str(value_of(match[1], key, passed)), value)

    return {key: filled(value, key, ()) if key.partition(".")[0] in SECTIONS else value for key, value in flat.items()}
