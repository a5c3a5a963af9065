"""What summary.json says of a run's metrics, traffic and time."""

import math
from collections.abc import Mapping
from typing import Any

from fl_lightning.core.publication import Publication
from fl_lightning.server.state import TIME_PARTS, ServerState

HELD_OUT = ("val/", "clients/val/", "clients/test/")


def metrics_of(state: ServerState) -> dict[str, Any]:
    history, preparation = state.history, state.preparation
    last = next((row for row in reversed(history) if row.keys() & {"test/loss", "test/accuracy"}), {})
    best = max((row for row in history if "test/accuracy" in row), key=lambda row: row["test/accuracy"], default={})
    traffic = {
        way: preparation[f"comm/bytes_{way}"] + sum(row[f"comm/bytes_{way}"] for row in history)
        for way in ("up", "down")
    }
    share = state.samples["rank 0"] / (state.samples.total() or 1)
    latest = {name: value for row in history for name, value in row.items()}
    held_out = {name: value for name, value in latest.items() if name.startswith(HELD_OUT) and math.isfinite(value)}
    return {
        "rounds": state.round,
        "test_accuracy": last.get("test/accuracy"),
        "test_loss": last["test/loss"] if math.isfinite(last.get("test/loss", math.nan)) else None,
        "best_accuracy": best.get("test/accuracy"),
        "accuracy_is_share": state.accuracy_is_share,
        "best_round": best.get("round"),
        "traffic": traffic | {"preparation": state.preparation_bytes},
        "serial_share": share,
        "upload_bytes": state.reply_bytes,
        **({"held_out": held_out} if held_out else {}),
    }


def as_published(summary: Mapping[str, Any], state: ServerState, publication: Publication) -> dict[str, Any]:
    """A withheld entry is None. The methods' own entries have been checked as they were made."""
    public = publication.only("summary", summary)
    public["fingerprints"] = publication.only("fingerprint", summary["fingerprints"])
    return dict.fromkeys(summary) | public | state.summary


def seconds_of(state: ServerState) -> dict[str, float]:
    def total(part: str) -> float:
        return math.fsum(row.get(f"time/{part}_seconds", 0) for row in state.history)

    parts = {part: total(part) for part in TIME_PARTS}
    return {"preparation": state.preparation["seconds"], "rounds": total("round"), **parts}
