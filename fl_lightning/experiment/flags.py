"""The command line of recipes and of `fl-lightning train`."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from fl_lightning.experiment.settings import Settings

EPILOG = (
    "A method's arguments are set as --fedprox.mu 0.1, and your own classes' as --model.NAME and --data.NAME; "
    "`fl-lightning methods` lists them. --no-trim and the like turn a switch off. "
    "A flag beats --config, which beats the preset."
)


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    """It is no setting, so that no file can give it."""
    parser.add_argument("--trust-code", action="store_true", help="import Python files that came with a stored run")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="a YAML file of settings, such as LightningCLI's or a run's config.yaml; of several, the later win",
    )
    parser.add_argument("--print-config", action="store_true", help="print the resolved settings and stop")
    add_trust_flag(parser)
    group: Any = parser
    for setting in fields(Settings):
        if not setting.metadata:
            continue
        if section := setting.metadata["section"]:
            group = parser.add_argument_group(section)
        flag = "--" + setting.name.replace("_", "-")
        options = {"default": argparse.SUPPRESS, "help": setting.metadata["help"].replace("%", "%%")}
        if setting.type is bool or setting.name == "wandb":
            metavar = "BOOL" if setting.type is bool else "MODE"
            group.add_argument(flag, nargs="?", const="true", metavar=metavar, **options)
        else:
            group.add_argument(flag, metavar=setting.name.rpartition("_")[2].upper(), **options)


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
