"""FedAvg through fl_lightning's Python API. The third argument lists what to turn on: compile, trim, hooks."""

import sys
from typing import Any

import modules
import torch
import workload
from torch.utils.data import Subset, TensorDataset

from fl_lightning import FederatedTrainer

if __name__ == "__main__":
    task, options = workload.load(), sys.argv[3].split(",")
    module = (modules.WithHook if "hooks" in options else modules.Plain)(task["network"].train(), task["lr"])
    pool = TensorDataset(task["images"].clone(), task["labels"].clone())
    switches: dict[str, Any] = {name: name in options for name in ("compile", "trim")}
    trainer = FederatedTrainer(
        len(task["cohorts"]),
        clients_per_round=len(task["cohorts"][0]),
        batch_size=task["batch_size"],
        batchnorm="frozen",
        devices=1 if "one" in options else "auto",
        strategy="auto" if torch.cuda.is_available() else "ddp_fork",
        **switches,
    )
    trainer.fit(module, [Subset(pool, rows.tolist()) for rows in task["clients"]])
    if trainer.is_global_zero:
        if switches["compile"] and not trainer.summary["captured_step"]:
            raise SystemExit("The step was not captured.")
        seconds = [row["time/round_seconds"] for row in trainer.history]
        workload.report(seconds, module.network.state_dict(), trainer.summary["seconds"]["capture"])
