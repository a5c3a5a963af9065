"""FedGen's and FedCL's MNIST figures, in the setting as FedGen's code runs it or as it is described."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from fl_lightning import ClientData, FederatedTrainer, partition
from fl_lightning.data import catalog
from fl_lightning.data.images import ImageSet
from fl_lightning.experiment.models import Classifier
from fl_lightning.experiment.networks import cnn
from fl_lightning.methods import FedCL, FedGen, Method
from fl_lightning.report.metric import mean_and_deviation

CLIENTS, ROUNDS, BATCH_SIZE, LR = 20, 200, 32, 0.01
BEST_ROUNDS = 5
METHODS: dict[str, Callable[[], list[Method]]] = {
    "fedavg": list,
    "fedgen": lambda: [FedGen()],
    "fedcl": lambda: [FedCL(kl=10, freezing=False)],  # as its authors' code has it
}


class OwnStatistics(Method):
    """The authors' code sends parameters alone, so each client keeps BatchNorm's running statistics."""

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> list[str]:
        return [name for name, _ in model.named_buffers()]


def split(train: ImageSet, per_class: int, alpha: float, seed: int) -> list[np.ndarray]:
    draw = np.random.default_rng(seed)
    kept = np.concatenate([draw.permutation(np.flatnonzero(train.targets == digit))[:per_class] for digit in range(10)])
    parts = partition.dirichlet(train.targets[kept], CLIENTS, alpha, seed, min_size=2 * BATCH_SIZE)
    return [kept[part] for part in parts]


def own_test_rows(test: ImageSet, digits_of_clients: list[np.ndarray]) -> list[np.ndarray]:
    """Each client takes the next twentieth of each digit that it has, so the end of the test set is left out."""
    twentieths = []
    for digit in range(10):
        rows = np.flatnonzero(test.targets == digit)
        twentieths.append(iter(rows[: len(rows) - len(rows) % CLIENTS].reshape(CLIENTS, -1)))
    return [np.concatenate([next(twentieths[digit]) for digit in digits]) for digits in digits_of_clients]


def fit(clients: list[Any], test: ImageSet | None, seed: int, **settings: Any) -> list[dict[str, Any]]:
    torch.manual_seed(seed)
    trainer = FederatedTrainer(
        ROUNDS,
        clients_per_round=10,
        local_steps=20,
        batch_size=BATCH_SIZE,
        devices=1,
        seed=seed,
        enable_progress_bar=False,
        **settings,
    )
    trainer.fit(Classifier(cnn(1, 28, 10), LR), clients, test)
    return trainer.history


def as_described(train: ImageSet, test: ImageSet, methods: list[Method], alpha: float, seed: int) -> float:
    clients = [Subset(train, part.tolist()) for part in split(train, 3000, alpha, seed)]
    return float(fit(clients, test, seed, methods=methods, eval_every=ROUNDS)[-1]["test/accuracy"])


def as_coded(train: ImageSet, test: ImageSet, methods: list[Method], alpha: float, seed: int) -> float:
    parts = split(train, 1500, alpha, seed)
    test_parts = own_test_rows(test, [np.unique(train.targets[part]) for part in parts])
    clients = [
        ClientData(
            DataLoader(Subset(train, part.tolist()), BATCH_SIZE, shuffle=True, drop_last=True),
            test=Subset(test, test_part.tolist()),
        )
        for part, test_part in zip(parts, test_parts, strict=True)
    ]
    history = fit(clients, None, seed, methods=[*methods, OwnStatistics()], lr_schedule=lambda r: 0.99 ** (r - 1))
    return float(statistics.mean(sorted(row["clients/test/accuracy_weighted"] for row in history)[-BEST_ROUNDS:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="where MNIST is, or is downloaded to")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--alphas", nargs="+", type=float, default=[0.05, 0.1, 1, 10])
    parser.add_argument("--as-described", action="store_true", help="follow FedGen's paper, and not its code")
    options = parser.parse_args()
    mnist = catalog.load("mnist", options.data)
    assert mnist.test is not None
    train, test = (images.with_options(mean=[0.5], std=[0.5]) for images in (mnist.train, mnist.test))
    setting = as_described if options.as_described else as_coded
    for alpha in options.alphas:
        for name in options.methods:
            scores = [100 * setting(train, test, METHODS[name](), alpha, seed) for seed in range(3)]
            by_seed = ", ".join(f"{score:.2f}" for score in scores)
            print(f"{name}, Dir({alpha:g}): {mean_and_deviation(scores, 1, '.2f')} ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
