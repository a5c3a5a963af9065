"""The `fl-lightning` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from fl_lightning import recipe
from fl_lightning.commands import deploy
from fl_lightning.experiment import flags
from fl_lightning.experiment.settings import PRESETS, default_project

MODE_HELP = "whether a lower or a higher --metric is better (default: known for a loss, an accuracy and the like)"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fl-lightning", description="Federated learning on PyTorch Lightning and Fabric."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False, **options)

    demo = command("demo", "compare four methods on handwritten digits, with no download or key")
    demo.add_argument("--out", help="the folder for the runs (default: a new one under runs/)")
    demo.add_argument("--devices", type=int, default=2, help="the number of CPU workers (default: 2)")
    flags.add_flags(
        command("train", "run one experiment", epilog=flags.EPILOG, usage="%(prog)s [flags]", add_help=False)
    )
    command("methods", "list the methods, their arguments and their papers")
    doctor = command("doctor", "check this machine, or all machines under torchrun or srun")
    doctor.add_argument("--accelerator", choices=("auto", "cpu", "gpu"), default="auto", help="the devices to check")
    doctor.add_argument(
        "--devices",
        default="auto",
        help="the number of GPUs on each node, or of CPU workers (default: all GPUs, or 2 workers)",
    )
    sweep = command(
        "sweep",
        "tune methods, and run each under every condition and seed",
        epilog="FILE is a YAML file with settings of `train`, and any of `methods:`, `seeds:`, `alphas:`, `cases:` "
        "(the conditions, each a dict of settings) and `tune:` (settings, each with the values to try). Any flag of "
        "`train` applies to every run. A run takes the file's settings, then its condition's, its method's and the "
        "flags; the later override the earlier. If you run the command again, finished runs are skipped and "
        "interrupted runs are resumed.",
        usage="%(prog)s [FILE] [flags]",
    )
    sweep.add_argument(
        "--config", action="append", metavar="FILE", help="a YAML file of settings that the sweep builds on"
    )
    flags.add_trust_flag(sweep)
    for flag, metavar, meaning in (
        ("--methods", "METHOD", "the methods to run"),
        ("--alphas", "ALPHA", "the Dirichlet partition's alphas"),
        ("--seeds", "SEED", "the seeds themselves, not their number"),
    ):
        text = f"{meaning}, in place of the file's"
        sweep.add_argument(flag, nargs="+", metavar=metavar, default=argparse.SUPPRESS, help=text)
    sweep.add_argument(
        "--metric",
        metavar="COLUMN",
        default=argparse.SUPPRESS,
        help="the column of metrics.csv by which `tune:` chooses (default: as in `compare`)",
    )
    sweep.add_argument("--mode", choices=("min", "max"), default=argparse.SUPPRESS, help=MODE_HELP)
    sweep.add_argument(
        "--side-by-side",
        nargs="?",
        const="true",
        metavar="BOOL",
        default=argparse.SUPPRESS,
        help="give each device a run, instead of giving each run all devices; the weights are the same either way "
        "(default: true for `Tables`, the small built-in models, and images of at most 64 px)",
    )
    sweep.add_argument("--out", help="the folder for the runs (default: runs/ and the file's name)")
    sweep.add_argument("--dry-run", action="store_true", help="check and list the runs, and stop")
    compare = command("compare", "turn runs into tables and one HTML page")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold them")
    compare.add_argument("--out", default="comparison", help="the folder for the results (default: comparison)")
    compare.add_argument(
        "--baseline",
        help="the run name from which differences are taken, seed by seed (default: fedavg, or else the first)",
    )
    compare.add_argument(
        "--metric",
        metavar="COLUMN",
        help="the column of metrics.csv to compare by (default: test/accuracy, or the clients' score if they have "
        "personal models, or else another score or the loss)",
    )
    compare.add_argument("--mode", choices=("min", "max"), help=MODE_HELP)
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    compare.add_argument("--columns", metavar="COLUMN", help="further columns to show, such as dp/epsilon", **names)
    compare.add_argument("--by", metavar="SETTING", help="further settings whose values get separate tables", **names)
    compare.add_argument(
        "--x",
        choices=("rounds", "bytes", "time", "clock"),
        help="the curves' horizontal axis (default: clock if all runs have one, or else rounds)",
    )
    compare.add_argument(
        "--against", metavar="NAME", help="plot the final metric against a setting or a column", **names
    )
    compare.add_argument(
        "--last",
        type=int,
        metavar="N",
        help="average the last N rounds (default: 10, and the final value in the paper's table and with --against)",
    )
    compare.add_argument(
        "--target",
        type=float,
        help="count the rounds and the traffic until the metric reaches this value; an accuracy is from 0 to 1 "
        "(default: 95%% of the baseline's, if higher is better)",
    )
    compare.add_argument(
        "--paths",
        action="store_true",
        help="draw the runs' training paths on one loss landscape; this reads their data and builds their models",
    )
    flags.add_trust_flag(compare)
    deploy.add_steps(command("deploy", "run an experiment across organisations that each keep their data"))
    dashboard = command("dashboard", "build a W&B workspace that compares a project's runs")
    dashboard.add_argument("--entity", help="the W&B user or team (default: yours)")
    dashboard.add_argument(
        "--project", default=default_project(), help="the W&B project (default: $WANDB_PROJECT, or else fl-lightning)"
    )
    dashboard.add_argument(
        "--print", action="store_true", dest="only_print", help="print the definition instead of saving it"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser, arguments = build_parser(), list(sys.argv[1:] if argv is None else argv)
    # A sweep's file is taken off first, or argparse would mistake the value of a flag it does not know for it.
    sweep_file = (
        arguments.pop(1) if arguments[:1] == ["sweep"] and arguments[1:2] and not arguments[1].startswith("-") else None
    )
    takes_settings = arguments[:1] in (["train"], ["sweep"])
    takes_settings |= arguments[:2] in (["deploy", step] for step in deploy.TAKE_SETTINGS)
    given = flags.parse(parser, arguments) if takes_settings else vars(parser.parse_args(arguments))
    with recipe.plain_errors():
        match given.pop("command"):
            case "train":
                recipe.train(given, PRESETS, {})
            case "demo":
                from fl_lightning.commands.demo import run_demo

                run_demo(**given)
            case "methods":
                print(_method_list())
            case "doctor":
                from fl_lightning.commands.doctor import run_doctor

                run_doctor(**given)
            case "sweep":
                from fl_lightning.commands.sweep import run_sweep

                run_sweep(sweep_file, given)
            case "compare":
                from fl_lightning.report.compare import compare

                compare(**given)
            case "deploy":
                deploy.run_deploy(given)
            case "dashboard":
                from fl_lightning.report.dashboard import publish

                publish(**given)


def _method_list() -> str:
    import textwrap

    from fl_lightning.experiment.resolve import parameters_of
    from fl_lightning.methods import built_in

    lines = []
    for name, kind in built_in().items():
        lines.append(f"{name:<12} {kind.paper}")
        arguments = ", ".join(
            f"{key}={str(entry.default).replace(' ', '')}" for key, entry in parameters_of(kind).items()
        )
        lines += textwrap.wrap(arguments, 100, initial_indent=" " * 15, subsequent_indent=" " * 15)
    return "\n".join(
        [*lines, "", "Stack them with +, and set arguments by name: --method fedprox+fedegg --fedprox.mu 0.1"]
    )
