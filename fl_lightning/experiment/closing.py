"""What the command line says at the end of a run: how it went, and what to do next."""

import shlex
from functools import partial
from pathlib import Path

from fl_common.console import in_bytes
from fl_common.curves import late_change_in
from fl_lightning.experiment.plugins import method_names
from fl_lightning.experiment.resolve import HARDWARE
from fl_lightning.experiment.settings import Settings
from fl_lightning.run.display import as_accuracy, scores_in
from fl_lightning.server.state import TIME_PARTS
from fl_lightning.trainer import FederatedTrainer


def closing_lines(trainer: FederatedTrainer, settings: Settings, out: Path, *, is_simulated: bool = True) -> list[str]:
    summary, lines = trainer.summary, []
    shown = partial(as_accuracy, is_share=summary["accuracy_is_share"])
    if summary["test_accuracy"] is not None:
        method = late_change_in(trainer.history) or ""
        before = trainer.history[-1].get(f"{method}/accuracy_before")
        earlier = "" if before is None else f" ({shown(before)} before {method.title()})"
        best = f"; the best was {shown(summary['best_accuracy'])}, in round {summary['best_round']}"
        lines.append(
            f"Accuracy {shown(summary['test_accuracy'])} at the end{earlier}{best if settings.rounds else ''}."
        )
    if (mean := (own := summary.get("held_out", {})).get("clients/test/accuracy")) is not None:
        spread = ""
        if "clients/test/accuracy_min" in own:  # secure aggregation withholds it
            tenth, worst = shown(own["clients/test/accuracy_p10"]), shown(own["clients/test/accuracy_min"])
            spread = f", {tenth} at the tenth percentile, {worst} at worst"
        lines.append(f"Clients on their own test data: {shown(mean)} on average{spread}.")
    if not lines and (scores := scores_in(trainer.history[-1], summary["accuracy_is_share"])):
        lines.append(f"At the end: {', '.join(scores)}.")
    if share := summary["serial_share"]:
        lines.append(f"Serial share: rank 0 alone ran {share:.0%} of the rounds' samples.")
    lines += [
        f"Traffic: {in_bytes(summary['traffic']['up'])} up and {in_bytes(summary['traffic']['down'])} down.",
        *([_time_line(trainer)] if summary["seconds"] else []),
        f"The run is in {out}, and its plots in {out / 'figures'}",
    ]
    if is_simulated and settings.rounds and (baseline := _baseline_of(settings.method)):
        config, name = shlex.quote(str(out / "config.yaml")), " --name none" * bool(settings.name)
        lines.append(
            f"For the baseline, all else equal: fl-lightning train --config {config} --method {baseline}{name}"
        )
    return lines


def _time_line(trainer: FederatedTrainer) -> str:
    seconds = trainer.summary["seconds"]
    before = next((row for row in trainer.history if row["round"] == 0), {})
    own = {part: seconds[part] - before.get(f"time/{part}_seconds", 0) for part in TIME_PARTS}
    early, parts = before.get("time/round_seconds", 0), ", ".join(f"{part} {own[part]:.1f}" for part in own)
    return (
        f"Time: {seconds['preparation'] + early:.1f} s before round 1; {seconds['rounds'] - early:.1f} s from then on "
        f"({parts}); saving {seconds['saving']:.1f} s; landscape {seconds['final_callbacks']:.1f} s."
    )


def _baseline_of(method: str) -> str | None:
    """FedEGG is compared with what it is stacked on, and any other method with FedAvg. Closed-form heads stay."""
    names = method_names(method)
    heads = [name for name in names if name in ("afl", "refit")]
    rules = [name for name in names if name not in (*heads, "fedavg")]
    base = [name for name in rules if name != "fedegg"] if "fedegg" in rules else []
    return shlex.quote("+".join([*(base or ["fedavg"]), *heads])) if rules else None


def resume_command(settings: Settings, out: Path) -> str:
    flags = [f"--{name.replace('_', '-')} {getattr(settings, name)}" for name in HARDWARE if name in settings.given]
    return " ".join(["fl-lightning train --out", shlex.quote(str(out)), "--resume", *flags])
