"""A recipe is a script that holds an experiment's settings. These functions give it a command line."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_common import limits
from fl_common.errors import UserError
from fl_common.json_text import parsed_json
from fl_lightning.core.failures import WorkerLost
from fl_lightning.experiment import flags

__all__ = ["main", "sweep"]


def main(
    description: str | None,
    *,
    paper: Mapping[str, Any],
    laptop: Mapping[str, Any],
    by_dataset: Mapping[str, Mapping[str, Any]] | None = None,
    spellings: Mapping[str, str] | None = None,
    argv: Sequence[str] | None = None,
) -> None:
    """Read the flags of `fl-lightning train` from the command line, and run the experiment.

    If the presets differ, the default is "paper" on a machine with a GPU, and "laptop" otherwise.

    Args:
        description: The text at the top of `--help`.
        paper: The settings of `--preset paper`, by name.
        laptop: The settings of `--preset laptop`, by name.
        by_dataset: Settings that change in both presets with the dataset, by the dataset's name.
        spellings: Further flags, each with the flag that it stands for.
        argv: The arguments to read in place of the command line's.
    """
    parser = argparse.ArgumentParser(
        description=description, epilog=flags.EPILOG, usage="%(prog)s [flags]", allow_abbrev=False, add_help=False
    )
    presets = {"paper": paper, "laptop": laptop}
    flags.add_flags(parser, presets, by_dataset)
    words = (word.partition("=") for word in (sys.argv[1:] if argv is None else argv))
    given = flags.parse(parser, [(spellings or {}).get(flag, flag) + sign + value for flag, sign, value in words])
    with plain_errors():
        train(given, presets, by_dataset or {}, preset_by_hardware=paper != laptop)


def sweep(
    description: str | None, preset: Mapping[str, Any], columns: Sequence[str] = (), argv: Sequence[str] | None = None
) -> None:
    """Read the command line, run a sweep, and compare its runs. Each client's scores go into results.csv.

    Args:
        description: The text at the top of `--help`.
        preset: What a sweep file would hold. It must have `seeds`, `tune` and `out`.
        columns: Further columns of metrics.csv to show in the table.
        argv: The arguments to read in place of the command line's.
    """
    parser = argparse.ArgumentParser(description=description, epilog="Any flag of `train` applies.", allow_abbrev=False)
    unset: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument(
        "--methods", nargs="+", metavar="METHOD", help="the methods to run, in place of the recipe's", **unset
    )
    parser.add_argument(
        "--repeats", type=int, default=len(preset["seeds"]), help="how many seeds to run, from --seed on"
    )
    parser.add_argument("--seed", type=int, default=preset["seeds"][0], help="the first seed")
    parser.add_argument("--out", help="the folder for the runs, or of a sweep to resume (default: a new one in runs/)")
    parser.add_argument("--dry-run", action="store_true", help="check and list the runs, and stop")
    for name, values in preset["tune"].items():
        parser.add_argument(f"--{name.replace('_', '-')}", nargs="+", default=values, help="the values to try")
    given = flags.parse(parser, sys.argv[1:] if argv is None else argv)
    with plain_errors():
        from fl_lightning.commands.study import run_study

        run_study(preset, given, columns)


def train(
    given: dict[str, Any],
    presets: Mapping[str, Any],
    by_dataset: Mapping[str, Any],
    *,
    preset_by_hardware: bool = False,
) -> None:
    _check_limits(given)
    import yaml
    from lightning.fabric.accelerators.cuda import num_cuda_devices

    from fl_lightning.executors.local.hardware import is_follower
    from fl_lightning.experiment.resolve import as_config, resolve
    from fl_lightning.experiment.training import run_experiment

    config_file, options = given.pop("config"), {"trust_code": given.pop("trust_code")}
    options["only_print"] = only_print = given.pop("print_config")
    settings = resolve(given, presets, config_file, **options)
    if preset_by_hardware and settings.accelerator != "cpu" and num_cuda_devices():
        options["default_preset"] = "paper"
        settings = resolve(given, presets, config_file, **options)
    if changes := by_dataset.get(str(settings.dataset)):
        presets = {name: {**preset, **changes} for name, preset in presets.items()}
        settings = resolve(given, presets, config_file, **options)
    if only_print:
        print(yaml.safe_dump(as_config(settings), sort_keys=False, allow_unicode=True), end="")
        return
    if not is_follower():
        why = ""
        if preset_by_hardware and "preset" not in settings.given:
            why = " (the default without a GPU)"
            if settings.preset == "paper":
                why = " (the default with a GPU; --preset laptop is a much shorter run)"
        extra = f", stacked with {settings.extra_methods}," if settings.extra_methods and settings.rounds else ""
        dataset, model = (str(name).rpartition(":")[2] for name in (settings.dataset, settings.model))
        what = f"{settings.method}{extra} on {dataset} with {model}"
        print(f"Preset: {settings.preset}{why}. {what}.", flush=True)
    run_experiment(settings)


def _check_limits(given: Mapping[str, Any]) -> None:
    """Those that show before torch is imported, which takes seconds."""
    from fl_common.text import read_text
    from fl_lightning.experiment.yaml_files import read_yaml

    for file in given["config"] or ():
        read_yaml(file)
    for path in (Path(given.get(name, "")).expanduser() for name in ("partition", "guide_source")):
        if path.suffix.lower() == ".json" and path.is_file():
            content = parsed_json(read_text(path), path)
            clients = content.get("clients", content) if isinstance(content, dict) else content
            limits.check_clients(len(clients) if isinstance(clients, dict | list) else 0)
    if folder := given.get("dataset"):
        limits.check_no_loop(Path(folder).expanduser())
    for name, check in (("devices", limits.check_workers), ("image_size", limits.check_image_size)):
        if str(given.get(name)).isdecimal():
            check(int(given[name]))


@contextmanager
def plain_errors() -> Iterator[None]:
    """End on a user's mistake, a lost worker or Ctrl-C with one message and no traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, WorkerLost) as error:
        if not getattr(error, "from_rank_zero", False):
            print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, UserError) else 1)
