"""What summary.json says of a run's figures, traffic and time."""

import math
from typing import Any

from fl_lightning.core.federation import TIME_PARTS, Federation


def figures_of(federation: Federation) -> dict[str, Any]:
    history, preparation = federation.history, federation.preparation
    last = next((row for row in reversed(history) if row.keys() & {"test/loss", "test/accuracy"}), {})
    best = max((row for row in history if "test/accuracy" in row), key=lambda row: row["test/accuracy"], default={})
    traffic = {
        way: preparation[f"comm/bytes_{way}"] + sum(row[f"comm/bytes_{way}"] for row in history)
        for way in ("up", "down")
    }
    return {
        "rounds": federation.round,
        "test_accuracy": last.get("test/accuracy"),
        "test_loss": last["test/loss"] if math.isfinite(last.get("test/loss", math.nan)) else None,
        "best_accuracy": best.get("test/accuracy"),
        "best_round": best.get("round"),
        "traffic": traffic | {"preparation": federation.preparation_bytes},
        "serial_share": federation.samples["rank 0"] / (federation.samples.total() or 1),
        "upload_bytes": federation.reply_bytes,
    }


def seconds_of(federation: Federation) -> dict[str, float]:
    def total(part: str) -> float:
        return math.fsum(row[f"time/{part}_seconds"] for row in federation.history)

    parts = {part: total(part) for part in TIME_PARTS}
    return {"preparation": federation.preparation["seconds"], "rounds": total("round"), **parts}
