"""Clients as people have them, and the figures of each."""

import csv
import itertools
import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.classification import MulticlassAUROC

from fl_lightning import ClientData, UserError, load_model
from fl_lightning.experiment.datasets import load_data
from fl_lightning.experiment.settings import Settings
from fl_lightning.methods import AFL, Centralised, FedPer, FineTune
from oracle import stock_trainer
from support import Net, blobs, class_folders, federation, fit, flat, rows, summary, train, weights_after


class Hooked(Net):
    def on_train_start(self):
        pass


def client_rows(folder):
    with Path(folder, "clients.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def doubled(samples):
    inputs, labels = data.default_collate(samples)
    return 2 * inputs, labels


@pytest.mark.parametrize("kind", [Net, Hooked])
def test_loaders_train_as_in_a_stock_trainer(kind):
    pool = blobs(60)
    loaders = {
        "drops": DataLoader(blobs(23, 1), 5, drop_last=True, collate_fn=doubled),
        "samples": DataLoader(pool, 7, sampler=range(10, 40)),
        "batches": DataLoader(Subset(pool, range(40, 60)), batch_sampler=[[0, 1, 2], [3], [9, 4]]),
    }
    trained = []
    for loader in loaders.values():
        stock_trainer(module := kind(), max_epochs=2).fit(module, loader)
        trained.append(flat(module))
    expected = (23 * trained[0] + 30 * trained[1] + 6 * trained[2]) / 59
    torch.testing.assert_close(weights_after(kind(), loaders, rounds=1, local_epochs=2), expected)


class Counting(data.Sampler):
    """It shuffles its own list with its own generator, so its order depends on how often it has been used."""

    def __init__(self, indices):
        self.indices, self.generator = list(indices), random.Random(0)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter(self.indices)


class Jittered(data.Dataset):
    def __init__(self):
        self.inner = blobs(12)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        assert data.get_worker_info() or not torch.is_grad_enabled() or index in (0, 6, 11)  # trials read those
        return self.inner[index][0] + np.random.rand() + torch.rand(6), self.inner[index][1]


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        inputs, labels = data.default_collate(samples)
        return inputs + torch.rand(inputs.shape, generator=self.generator), labels


@pytest.mark.parametrize("kind", [Net, Hooked])
def test_random_loaders_give_the_same_bits_on_any_number_of_devices(kind):
    def loaders():
        pool, shared = blobs(40), torch.Generator().manual_seed(1)
        return [
            DataLoader(pool, 4, shuffle=True, generator=shared, collate_fn=Noisy()),
            DataLoader(pool, 4, sampler=data.WeightedRandomSampler([0] * 30 + [1] * 10, 9, generator=shared)),
            DataLoader(pool, 4, sampler=Counting(range(15)), collate_fn=partial(Noisy.__call__, Noisy())),
            DataLoader(pool, 40, collate_fn=Noisy().__call__),
            DataLoader(Jittered(), 6, num_workers=1, persistent_workers=True),
        ]

    one, two = (weights_after(kind(), loaders(), clients_per_round=3, devices=devices) for devices in (1, 2))
    assert torch.equal(one, two)


def test_each_epoch_of_each_round_has_another_order():
    seen = []

    class Records(Net):
        def training_step(self, batch, batch_idx):
            seen.extend([tuple(batch[0][:, 0].tolist())] * self.training)
            return super().training_step(batch, batch_idx)

    pool = blobs(12)
    for sampler in (Counting(range(12)), data.DistributedSampler(pool, 1, 0)):
        seen.clear()
        fit(Records(), [DataLoader(pool, 12, sampler=sampler)], rounds=2, local_epochs=2)
        assert len(set(seen)) == len(seen) == 4


def test_a_clients_samples_are_those_that_its_sampler_gives():
    pool, parts = blobs(60), [range(20), range(20, 45)]
    loaders = [DataLoader(pool, 8, sampler=data.SubsetRandomSampler(part), drop_last=True) for part in parts]
    heads = [
        weights_after(clients=own, rounds=0, methods=[AFL()]) for own in (loaders, [Subset(pool, p) for p in parts])
    ]
    assert torch.equal(*heads)


class Site(LightningDataModule):
    def prepare_data(self):
        Path("downloaded").touch()

    def setup(self, stage):
        assert Path("downloaded").exists()
        if stage == "fit":
            self.train, self.val = data.random_split(blobs(30), [20, 10])
        else:
            self.test = blobs(9, 5)

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(self.val, 4)]

    def test_dataloader(self):
        return DataLoader(self.test, 4, drop_last=True)


def test_a_datamodule_is_set_up_and_scored():
    trainer = fit(module := Net(), {"site": (site := Site()), "plain": blobs(8)})
    inputs, labels = site.test[:8]
    assert trainer.client_metrics["site"]["test/loss"] == pytest.approx(F.cross_entropy(module(inputs), labels).item())
    assert set(trainer.client_metrics) == {"site"} and "clients/val/accuracy" in trainer.history[-1]
    assert torch.equal(flat(module), weights_after(clients={"site": Site(), "plain": blobs(8)}, devices=2))


class Repoints(Site):
    def setup(self, stage):
        self.train = self.val = self.test = getattr(self, "train", blobs(9))
        self.train.tensors = blobs(9, len(stage)).tensors


class Endless(data.Sampler):
    def __iter__(self):
        return itertools.repeat(0)


def test_a_module_and_its_datamodule_find_each_other_and_both_stages_split_alike():
    class Splits(Site):
        classes = 3

        def setup(self, *, stage):
            self.train, self.val, self.test = data.random_split(blobs(30 * self.trainer.world_size), [20, 5, 5])
            parts.append(self.train.indices)

    class Asks(Net):
        def setup(self, stage):
            assert self.trainer.datamodule.classes == 3

        def test_step(self, batch, batch_idx):
            self.log("accuracy", self.trainer.datamodule.classes / 10)

    parts = []
    assert fit(Asks(), [Splits()]).history[-1]["clients/test/accuracy"] == pytest.approx(0.3)
    assert len(parts) == 2 and parts[0] == parts[1]


def test_a_sampler_that_keeps_its_place_goes_on_in_the_next_round():
    class Cursor:
        place = 0

        def __iter__(self):
            self.place = (self.place + 2) % 12
            return iter([[self.place, self.place + 1]])

    class Records(Net):
        def training_step(self, batch, batch_idx):
            seen.update(batch[0][:, 0].tolist() * self.training)
            return super().training_step(batch, batch_idx)

    seen = set()
    fit(Records(), [DataLoader(blobs(12), batch_sampler=Cursor())], rounds=7)
    assert len(seen) == 12


class Prefetching(DataLoader):
    def __iter__(self):
        return iter([])


@pytest.mark.parametrize(
    ("client", "message"),
    [
        (DataLoader(blobs(5), 8, drop_last=True), "Client a would never train"),
        (DataLoader(blobs(5), None), "batch_size=None"),
        (Prefetching(blobs(5)), "overrides how a DataLoader iterates"),
        (DataLoader(blobs(8), sampler=data.DistributedSampler(blobs(8), 2, 0)), "different samples in each epoch"),
        (ClientData(blobs(5), test=DataLoader(blobs(5), 8, drop_last=True)), "test data makes no batch"),
        ((blobs(5), blobs(5)), "ClientData"),
        ([(torch.ones(size), 0) for size in (5, 6)], "collate_fn"),
        (Repoints(), "changes its training data"),
        (DataLoader(blobs(5), sampler=Endless()), "does not end"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, message):
    with pytest.raises(UserError, match=message):
        fit(Net(), {"a": client})


def test_pooling_needs_one_way_of_collating():
    alike = [DataLoader(blobs(8, seed), 16, collate_fn=lambda samples: doubled(samples)) for seed in (1, 2)]
    torch.testing.assert_close(weights_after(clients=alike, methods=[Centralised()]), weights_after(clients=alike))
    with pytest.raises(UserError, match="collate functions differ"):
        fit(Net(), [alike[0], blobs(8)], methods=[Centralised()])


def test_texts_of_varying_length_and_the_size_of_evaluation_batches():
    sizes = set()

    class Bag(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.EmbeddingBag(4, 8, padding_idx=0)

        def forward(self, tokens):
            sizes.update([len(tokens)] * (not self.training))
            return super().forward(tokens)

    def pad(samples):
        texts, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)

    texts = [(torch.full((1 + index % 5,), 1 + index % 3), index % 3) for index in range(30)]
    trainer = fit(Bag(), [texts[:13], texts[13:]], texts, collate_fn=pad, eval_batch_size=11, rounds=12)
    assert trainer.summary["test_accuracy"] == 1 and sizes == {2, 11, 8}


class Scored(Net):
    def __init__(self):
        super().__init__()
        self.auc = MulticlassAUROC(3)

    def validation_step(self, batch, batch_idx):
        self.auc.update(self(batch[0]), batch[1])
        self.log("val/auc", self.auc)
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


def hospitals():
    names, sizes = ("north", "=south", "east", "new"), (20, 33, 40, 0)
    return {
        name: ClientData(blobs(size, seed), blobs(25, seed + 10), blobs(20 + 5 * seed, seed + 20))
        for seed, (name, size) in enumerate(zip(names, sizes, strict=True))
    }


@pytest.mark.renders
def test_each_client_is_scored_on_its_own_data_with_its_own_model():
    trainer = fit(
        Scored(), clients := hospitals(), methods=[FedPer()], eval_every=2, eval_batch_size=8, devices=2, out="run"
    )
    scores = []
    for name, client in clients.items():
        inputs, labels = client.test.tensors
        scores.append(roc_auc_score(labels, trainer.client_model(name)(inputs).softmax(1).detach(), multi_class="ovr"))
    last, table = trainer.history[-1], client_rows("run")
    assert [float(row["test/auc"]) for row in table[4:]] == pytest.approx(scores)
    assert [(row["round"], row["client"]) for row in table[3:6]] == [("2", "new"), ("3", "north"), ("3", "'=south")]
    assert list(table[0])[:3] == ["round", "client", "val/accuracy"] and Path("run/figures/clients.png").exists()
    spread = [np.mean(scores), np.average(scores, weights=[20, 25, 30, 35]), min(scores), np.quantile(scores, 0.1)]
    assert [last[f"clients/test/auc{end}"] for end in ("", "_weighted", "_min", "_p10")] == pytest.approx(spread)


def test_a_client_without_a_value_is_named_and_left_out_of_the_mean(caplog):
    class Partial(Net):
        def test_step(self, batch, batch_idx):
            self.log("size", float("nan") if len(batch[1]) == 20 else float(len(batch[1])))

    trainer = fit(Partial(), hospitals(), rounds=1)
    assert trainer.history[-1]["clients/test/size"] == 30 and "no value: north" in caplog.text


def test_the_pooled_model_is_scored_by_each_client():
    trainer = fit(module := Net(), clients := hospitals(), methods=[Centralised()])
    inputs, labels = clients["east"].val.tensors
    assert trainer.client_metrics["east"]["val/loss"] == pytest.approx(F.cross_entropy(module(inputs), labels).item())


@pytest.mark.parametrize("where", ["server", "clients"])
@pytest.mark.parametrize("kind", [Net, Scored])
def test_callbacks_choose_by_validation_and_never_by_the_test_set(kind, where):
    inputs, labels = blobs(30, 8).tensors
    val = TensorDataset(inputs, (labels + 1) % 3)  # its loss rises as that of the test set falls
    clients = [ClientData(client, val=val if where == "clients" else None) for client in federation()]
    callbacks = [best := ModelCheckpoint("best", monitor="val_loss"), EarlyStopping("val_loss", patience=2)]
    trainer = fit(kind(), clients, blobs(30, 9), val if where == "server" else None, rounds=9, callbacks=callbacks)
    losses = [row["val/loss" if where == "server" else "clients/val/loss"] for row in trainer.history]
    assert len(losses) == 3 and float(best.best_model_score) == pytest.approx(losses[0])
    assert trainer.history[-1]["test/loss"] < trainer.history[0]["test/loss"] < losses[0]


def test_the_clients_table_reaches_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    trainer = fit(Net(), hospitals(), rounds=1, logger=WandbLogger(save_dir="logs"))
    (file,) = Path("logs").rglob("*.table.json")
    table = json.loads(file.read_text())
    east = dict(zip(table["columns"], table["data"][2], strict=True))
    assert east == {"client": "east"} | trainer.client_metrics["east"]


def test_a_resume_notices_other_clients():
    fit(Net(), clients := hospitals(), rounds=1, out="run")
    for changed, message in (
        (dict(zip("abcd", clients.values(), strict=True)), "clients' names"),
        (clients | {"new": ClientData(blobs(0, 3), blobs(25, 99), clients["new"].test)}, "held-out"),
        (clients | {"north": ClientData(DataLoader(blobs(20), 2), blobs(25, 10), blobs(20, 20))}, "loaders"),
    ):
        with pytest.raises(UserError, match=message):
            fit(Net(), changed, rounds=2, out="run", resume=True)


def test_clients_are_found_by_name_or_position():
    trainer = fit(Net(), dict(zip((1, 2, 7), federation(), strict=False)), methods=[FineTune()], rounds=1)
    assert torch.equal(flat(trainer.client_model(1)), flat(trainer.client_model("1")))
    with pytest.raises(UserError, match=r"no client 0\. The 3 clients are 1, 2, 7"):
        trainer.client_model(0)
    trainer = fit(Net(), hospitals(), methods=[FineTune()], rounds=1)
    assert torch.equal(flat(trainer.client_model(2)), flat(trainer.client_model("east")))


def test_client_holdout_sets_a_share_of_each_client_aside_and_tuning_never_sees_it():
    def parts(**changes):
        settings = Settings(dataset="digits", model="mlp", clients=4, alpha=1, client_holdout=0.25, **changes)
        clients = load_data(settings).clients.values()
        return [(set(client.train.indices), set(client.test.indices)) for client in clients]

    final, tuning = parts(), parts(holdout=0.1)
    assert all(not own & test and len(test) == round(0.25 * len(own | test)) for own, test in final)
    tests, seen = set().union(*(test for _, test in final)), set().union(*(a | b for a, b in tuning))
    assert len(tests & seen) < 0.1 * len(tests)  # the partitions differ, and so do the edges of the shares


@pytest.mark.parametrize("seed", [0, 1])
def test_tuning_is_scored_on_no_clients_test_samples(seed):
    settings = Settings(dataset="digits", model="mlp", clients=8, alpha=0.5, client_holdout=0.2)
    final, trial = load_data(replace(settings, seed=seed)), load_data(replace(settings, holdout=0.1))
    tests = {row for client in final.clients.values() for row in client.test.indices}
    scored = {row for own in (trial, *trial.clients.values()) if own.test for row in own.test.indices}
    trained = {row for client in trial.clients.values() for row in client.train.indices}
    assert len(scored) > len(tests) > 250 and not scored & (tests | trained)


def test_client_folders_on_the_command_line():
    for name, count in (("north", 3), ("south", 2)):
        class_folders(f"sites/{name}/train", count=8)
        class_folders(f"sites/{name}/test", count=count)
    train(
        "--method",
        "fedper",
        "--client-holdout",
        0.25,
        "--out",
        "run",
        base="--dataset sites --partition client --model mlp --image-size 8 --rounds 2",
    )
    assert [row["client"] for row in client_rows("run")] == ["north", "south"] * 2 and "val/loss" in client_rows("run")[
        0
    ]
    assert summary("run")["test_accuracy"] is None and rows("run")[-1]["clients/test/accuracy_min"]
    north, south = (load_model("run", client=name) for name in ("north", "south"))
    assert torch.equal(north[1].weight, south[1].weight) and not torch.equal(north[-1].weight, south[-1].weight)
