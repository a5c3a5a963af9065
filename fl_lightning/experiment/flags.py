"""The command line of recipes and of `fl-lightning train`."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, get_args, get_origin

from fl_lightning.experiment.settings import COMMON, PRESETS, Settings

Presets = Mapping[str, Mapping[str, Any]]
SHOWING_DEFAULTS = ("clients", "alpha", "clients_per_round")
EPILOG = (
    "Set a method's arguments as in `--fedprox.mu 0.1`; `fl-lightning methods` lists them. Set the arguments of your "
    "classes as `--model.NAME` and `--data.NAME`. Turn a switch off as in --no-trim. A flag overrides --config, which "
    "overrides the preset. In a YAML file, a setting has its flag's name, with dashes or underscores."
)


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def add_trust_flag(parser: Any) -> None:
    """It is not a setting, so that no file can give it."""
    parser.add_argument("--trust-code", action="store_true", help="import Python files that came with a stored run")


def add_flags(parser: argparse.ArgumentParser, presets: Presets = PRESETS, by_dataset: Presets | None = None) -> None:
    """The parser must have `add_help=False`, or argparse would list --help before the common flags."""
    settings = {setting.name: setting for setting in fields(Settings) if setting.metadata}
    defaults = {name: _default_of(settings[name], presets, by_dataset or {}) for name in SHOWING_DEFAULTS}
    group = parser.add_argument_group("flags that most runs need")
    for name in COMMON:
        _add_setting(group, settings[name], defaults.get(name))
    group = parser.add_argument_group("configuration")
    group.add_argument("-h", "--help", action="help", help="show this help and stop")
    group.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="a YAML file of settings, such as LightningCLI's or a run's config.yaml; later files take priority",
    )
    group.add_argument("--print-config", action="store_true", help="print all settings as YAML for --config, and stop")
    add_trust_flag(group)
    for name, setting in settings.items():
        if section := setting.metadata["section"]:
            group = parser.add_argument_group(section)
        if name not in COMMON:
            _add_setting(group, setting, defaults.get(name))


def _default_of(setting: Field[Any], presets: Presets, by_dataset: Presets) -> str:
    values = {name: str(preset.get(setting.name, setting.default)).lower() for name, preset in presets.items()}
    texts = list(set(values.values()))
    if len(texts) > 1:
        texts = [f"{value} in the preset {name}" for name, value in values.items()]
    texts += [f"but {own[setting.name]} on {dataset}" for dataset, own in by_dataset.items() if setting.name in own]
    return ", ".join(texts)


def _add_setting(group: Any, setting: Field[Any], default: str | None) -> None:
    text = setting.metadata["help"] + (f" (default: {default})" if default else "")
    options = {"default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
    if setting.type is bool or setting.name == "wandb":
        options |= {"nargs": "?", "const": "true", "metavar": "BOOL" if setting.type is bool else "MODE"}
    else:
        kinds = {setting.type, *get_args(setting.type)}
        is_number = get_origin(setting.type) is not tuple and kinds & {int, float}
        options["metavar"] = "NUMBER" if is_number else setting.name.rpartition("_")[2].upper()
    group.add_argument(flag_of(setting.name), **options)


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, as text. Unknown ones are kept, for the settings' own check to name or use."""
    spelt = [re.sub(r"^--[\w-]+", lambda match: match[0].replace("_", "-"), argument) for argument in arguments]
    known, rest = parser.parse_known_args([re.sub(r"^--no-([\w.-]+)$", r"--\1=false", word) for word in spelt])
    given = vars(known)
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if not flag.startswith("--"):
            parser.error(f"unexpected argument {flag!r}")
        given[flag[2:]] = value if has_value else rest.pop(0) if rest and not rest[0].startswith("--") else "true"
    return given
