"""ByzFL's MNIST figures: the accuracy of clipping, NNM and the trimmed mean under the worst of three faults."""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from fl_lightning import FederatedTrainer
from fl_lightning.core.messages import Upload
from fl_lightning.data import catalog
from fl_lightning.data.images import ImageSet
from fl_lightning.experiment.models import Classifier
from fl_lightning.methods import NNM, Client, Method, Server, TrimmedMean, roles
from fl_lightning.methods.robust.rule import changes_of, trimmed_mean
from fl_lightning.report.metric import mean_and_deviation

HONEST, ROUNDS, BATCH_SIZE, TRAINING_SAMPLES = 10, 800, 25, 48_000
LR, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 1e-4
CLIP = 2 * LR  # 2 on a gradient, and an update is the learning rate times one
FAULTS = ("sign-flip", "ipm", "alie")
STRENGTHS = np.geomspace(0.25, 32, 22).tolist()
SEARCHED_COORDINATES = 2048


def network() -> nn.Sequential:
    layers = [nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)]
    return nn.Sequential(*layers, *head)


class ClientMomentum(Method):
    """Clients send a moving average of their steps, and the server decays the weights."""

    def transform_upload(self, client: Client, upload: Upload) -> None:
        if upload.change and client.id < HONEST:
            average = MOMENTUM * client.state.get("average", 0) + (1 - MOMENTUM) * upload.change.update
            upload.change.update = client.state["average"] = average

    def aggregate(self, server: Server) -> None:
        server.update.sub_(server.weights(), alpha=LR * WEIGHT_DECAY)


class Clipping(Method):
    order = roles.FAULTS + 1

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        for change in changes_of(uploads):
            change.update = change.update * (CLIP / change.update.norm()).clamp(max=1)


@dataclass
class SearchedFault(Method):
    """The faulty clients all send the honest mean plus a multiple of a direction. Under "ipm" and "alie" they take,
    in each round, the multiple that moves the aggregate furthest from that mean."""

    order = roles.FAULTS

    kind: str
    faulty: int
    strengths: list[float]

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        changes = changes_of(uploads)
        honest = torch.stack([change.update for change in changes[:HONEST]])
        mean = honest.mean(0)
        if self.kind == "alie":  # minus, since an update points against its gradient
            start, direction = 1.0, -((honest - mean).square().sum(0) / (HONEST - 1)).sqrt()
        else:
            start, direction = 0.0, -mean
        strength = 1.0 if self.kind == "sign-flip" else self._strongest(torch.cat([honest, direction[None]]), start)
        for change in changes[HONEST:]:
            change.update = start * mean + strength * direction

    def _strongest(self, basis: Tensor, start: float) -> float:
        """Every update is a combination of the rows of `basis`, so lengths and distances follow from their products.
        Only the trimmed mean needs coordinates, and gets a sample."""
        products = (basis @ basis.T).double()
        sample = basis[:, torch.randint(basis.shape[1], (SEARCHED_COORDINATES,))].double()

        def shift(strength: float) -> float:
            made_up = torch.tensor([[start / HONEST] * HONEST + [strength]] * self.faulty)
            shares = torch.cat([torch.eye(HONEST, HONEST + 1), made_up]).double()
            shares *= (CLIP / (shares @ products @ shares.T).diag().sqrt()).clamp(max=1)[:, None]
            gaps = shares[:, None] - shares
            nearest = (gaps @ products * gaps).sum(2).argsort()[:, :HONEST]
            aggregate = trimmed_mean(shares[nearest].mean(1) @ sample, self.faulty)
            return float((aggregate - sample[:HONEST].mean(0)).norm())

        return float(max(self.strengths, key=shift))


def split(labels: np.ndarray, kept: np.ndarray, similarity: float) -> list[np.ndarray]:
    """The share `similarity` of the samples is dealt out at random, and the rest in the order of their labels."""
    dealt, rest = np.split(kept, [int(similarity * len(kept))])
    parts = (np.array_split(part, HONEST) for part in (dealt, rest[np.argsort(labels[rest], kind="stable")]))
    return [np.concatenate(own) for own in zip(*parts, strict=True)]


def accuracies(train: ImageSet, test: ImageSet, similarity: float, fault: SearchedFault, seed: int) -> dict[str, float]:
    kept, held_out = np.split(np.random.default_rng(0).permutation(len(train)), [TRAINING_SAMPLES])
    honest = [Subset(train, part.tolist()) for part in split(train.targets, kept, similarity)]
    faulty = [Subset(train, [0])] * fault.faulty  # what they compute is replaced
    methods = [ClientMomentum(), fault, Clipping(), NNM(fault.faulty), TrimmedMean(fault.faulty)]
    torch.manual_seed(seed)
    trainer = FederatedTrainer(
        ROUNDS,
        local_steps=1,
        batch_size=BATCH_SIZE,
        methods=methods,
        eval_every=50,
        devices=1,
        seed=seed,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(network(), LR), honest + faulty, test, val=Subset(train, held_out.tolist()))
    best = max(trainer.history, key=lambda row: row.get("val/accuracy", 0))
    return {"at the end": trainer.history[-1]["test/accuracy"], "at the best validation": best["test/accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="where MNIST is, or is downloaded to")
    parser.add_argument("--similarity", type=float, default=0.33, help="1 is IID")
    parser.add_argument("--faulty", type=int, default=4, choices=range(1, HONEST))
    parser.add_argument("--kinds", nargs="+", default=FAULTS, choices=FAULTS)
    parser.add_argument("--strengths", nargs="+", type=float, default=STRENGTHS, help="that ipm and alie search")
    options = parser.parse_args()
    mnist = catalog.load("mnist", options.data)
    assert mnist.test is not None
    train, test = (images.with_options(mean=[0.1307], std=[0.3081]) for images in (mnist.train, mnist.test))
    for kind in options.kinds:
        fault = SearchedFault(kind, options.faulty, options.strengths)
        runs = [accuracies(train, test, options.similarity, fault, seed) for seed in range(3)]
        for when in runs[0]:
            scores = [run[when] for run in runs]
            print(f"{kind}, {when}: {mean_and_deviation(scores, 1, '.3f')}", flush=True)


if __name__ == "__main__":
    main()
