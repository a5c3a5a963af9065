"""Four hospitals predict heart disease: each alone, by FedAvg, by a personal method, and with their rows pooled.

--data also takes any CSV of numbers and categories with a label and a client column. Every method's learning rate is
chosen on a part of the training rows, from the same grid.
"""

import argparse
import csv
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from fl_common.csv_text import as_text
from fl_lightning import ClientData, FederatedTrainer
from fl_lightning.data.catalog import data_folder
from fl_lightning.data.heart import read_heart
from fl_lightning.data.records import Records, read_records
from fl_lightning.executors.local.hardware import is_follower
from fl_lightning.experiment import scripts
from fl_lightning.methods import Centralised, Ditto, FedAvg, FineTune, LocalOnly
from fl_lightning.recipe import plain_errors
from fl_lightning.run.own_files import check_replaceable, staged

PERSONAL = {"ditto": Ditto, "finetune": FineTune}
METRICS = {"test/auc": "AUC", "test/accuracy": "Accuracy"}


class LogisticRegression(L.LightningModule):
    def __init__(self, features: int, classes: int, lr: float) -> None:
        super().__init__()
        self.features, self.classes, self.lr = features, classes, lr
        self.linear = torch.nn.Linear(features, classes)
        self.scored: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, rows: torch.Tensor) -> Any:
        return self.linear(rows)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        logits = self(batch[0])
        self.scored.append((logits.double().softmax(1).cpu(), batch[1].cpu()))
        return F.cross_entropy(logits, batch[1])

    def on_test_epoch_end(self) -> None:
        """Each class against the rest. A hospital whose test rows are all of one class has no AUC."""
        scores, labels = (torch.cat(parts).numpy() for parts in zip(*self.scored, strict=True))
        present = np.unique(labels)
        if len(present) > 1 and np.isfinite(scores).all():
            self.log("auc", np.mean([roc_auc_score(labels == label, scores[:, label]) for label in present]))
        self.scored.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr)


def parse() -> argparse.Namespace:
    parser = scripts.parser_with_usual_flags(__doc__, devices=1)
    add = parser.add_argument
    add("--label-column", default="auto", help="of a CSV")
    add("--client-column", default="auto", help="of a CSV")
    add("--split-column", default="auto", help="of a CSV; without one, a third of each client's rows is its test set")
    add("--categories", nargs="+", default=[], metavar="COLUMN", help="columns whose numbers stand for categories")
    add("--drop", nargs="+", default=[], metavar="COLUMN", help="columns to leave out")
    add("--scale-by", choices=("all", "client"), help="whose training rows standardise a client's; for a CSV, all")
    add("--personal", choices=PERSONAL, default="ditto", help="the personal method")
    add("--rounds", type=int, default=15, help="in each, every client trains")
    add("--local-steps", type=int, default=100, help="of a client in a round")
    add("--batch-size", type=int, default=4, help="of a step")
    add("--lr", type=float, nargs="+", default=[0.0003, 0.001, 0.003, 0.01, 0.03], help="learning rates to try")
    add("--repeats", type=int, default=3, help="seeds to average over, from --seed on")
    return parser.parse_args()


def read(options: argparse.Namespace) -> Records:
    path = data_folder(options.data)
    if not (path.is_file() or path.suffix.lower() in (".csv", ".tsv")):
        records = read_heart(path)
    else:
        given = {"label": options.label_column, "client": options.client_column, "split": options.split_column}
        records = read_records(path, given, options.categories, options.drop)
    return replace(records, scale_by=options.scale_by or records.scale_by)


def train(
    options: argparse.Namespace, clients: dict[str, ClientData], model: LogisticRegression, **settings: Any
) -> FederatedTrainer:
    work = {"local_steps": options.local_steps, "batch_size": options.batch_size, "enable_progress_bar": False}
    trainer = FederatedTrainer(options.rounds, **work, **scripts.hardware(options), **settings)
    trainer.fit(model, clients, resume=options.resume and "out" in settings)
    return trainer


def study(options: argparse.Namespace, records: Records, method: Any, name: str, out: Path) -> list[dict[str, Any]]:
    """A row for each seed and client."""

    def new_model(lr: float, seed: int) -> LogisticRegression:
        torch.manual_seed(seed)
        return LogisticRegression(records.features.shape[1], len(records.classes), lr)

    def held_out_loss(lr: float) -> float:
        clients, model = records.by_client(tuning=True), new_model(lr, options.seed)
        trainer = train(options, clients, model, methods=[method()], seed=options.seed, eval_every=options.rounds)
        return trainer.history[-1].get("clients/test/loss", math.inf)

    lr, rows = min(options.lr, key=held_out_loss) if len(options.lr) > 1 else options.lr[0], []
    is_at_edge = len(options.lr) > 1 and lr in (min(options.lr), max(options.lr))
    for seed in range(options.seed, options.seed + options.repeats):
        config = {"name": name, "dataset": Path(options.data or "heart").stem, "lr": lr}
        tracked = scripts.tracked(options, out / name.lower() / f"seed{seed}", seed, config)
        trainer = train(options, records.by_client(), new_model(lr, seed), methods=[method()], **tracked)
        rows += [
            {"method": name, "lr": lr, "seed": seed, "client": c} | own for c, own in trainer.client_metrics.items()
        ]
    if trainer.is_global_zero:
        print(f"{name}: learning rate {lr:g}{', at the edge of --lr' * is_at_edge}.", flush=True)
    return rows if trainer.is_global_zero else []


def table(rows: list[dict[str, Any]], metric: str) -> str:
    """Means over the seeds. The last column is the mean over the clients that have a value, with its deviation."""
    clients, seeds = (list(dict.fromkeys(row[key] for row in rows)) for key in ("client", "seed"))
    lines = []
    for method in dict.fromkeys(row["method"] for row in rows):
        values = [row.get(metric, math.nan) for row in rows if row["method"] == method]
        by_seed = np.ma.masked_invalid(values).reshape(len(seeds), len(clients))
        cells = ["-" if math.isnan(value) else f"{value:.3f}" for value in by_seed.mean(0).filled(math.nan)]
        means = by_seed.mean(1).filled(math.nan)
        lines.append([method, *cells, f"{means.mean():.3f}" + (f" ± {means.std(ddof=1):.3f}" if seeds[1:] else "")])
    return tabulate(lines, [METRICS[metric], *clients, "Mean"], disable_numparse=True)


def main() -> None:
    options = parse()
    records, out, personal = read(options), scripts.results_folder(options, "hospitals"), PERSONAL[options.personal]
    if not is_follower():
        check_replaceable(out, ["results.csv"])
    methods = {"LocalOnly": LocalOnly, "FedAvg": FedAvg, personal.__name__: personal, "Pooled": Centralised}
    if rows := [row for name, method in methods.items() for row in study(options, records, method, name, out)]:
        with staged(out) as staging, (staging / "results.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["method", "lr", "seed", "client", *METRICS, "test/loss"])
            writer.writeheader()
            writer.writerows(row | {"client": as_text(row["client"])} for row in rows)
        print(*(f"\n{table(rows, metric)}" for metric in METRICS), f"\nThe runs and results.csv are in {out}", sep="\n")


if __name__ == "__main__":
    with plain_errors(), scripts.saying_each_thing_once():
        main()
