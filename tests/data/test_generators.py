"""Generators in datasets and transforms draw anew in each epoch, and alike on any number of workers."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from fl_common.files import load_tree, save_tree
from fl_lightning import ClientData, UserError
from fl_lightning.data.generators import generators_in
from support import Net, blobs, fit, rows, summary

GLOBAL = np.random.default_rng()


class Augmented(Dataset):
    def __init__(self, seed, transform):
        self.data, self.transform = blobs(16, seed), transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(self.data[index][0]), self.data[index][1]


class OnTheClass:
    """As MONAI's transforms have it."""

    R = np.random.RandomState()

    def __call__(self, x):
        return x + self.R.normal()


class OnTheObject(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()
        self.generator.seed()

    def forward(self, x):
        return x + torch.randn(6, generator=self.generator)


def in_a_global(x):
    return x + GLOBAL.normal()


def in_a_closure():
    generator = random.Random()
    return lambda x: x + generator.random()


def given(x, generator):
    return x + generator.random()


TRANSFORMS = {
    "class": OnTheClass,
    "object": lambda: torch.nn.Sequential(OnTheObject()),
    "global": lambda: in_a_global,
    "closure": in_a_closure,
    "partial": lambda: partial(given, generator=np.random.default_rng()),
}
FORMS = {
    "dataset": lambda data: data,
    "loader": lambda data: DataLoader(data, 16),
    "workers": lambda data: DataLoader(data, 16, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize(
    ("transform", "form"), [*((name, "dataset") for name in TRANSFORMS), ("class", "loader"), ("global", "workers")]
)
def test_the_same_bits_on_two_workers_and_after_a_resume(transform, form):
    def run(**options):
        shared, as_given = TRANSFORMS[transform](), FORMS[form]
        clients = [ClientData(as_given(Augmented(seed, shared)), Augmented(9, shared)) for seed in range(3)]
        fit(Net(), clients, Augmented(8, shared), resume=True, **options)

    run(out="whole", rounds=2)
    run(out="parts", rounds=1, devices=2)
    run(out="parts", rounds=2, devices=2)
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert rows("parts", timed=False) == rows("whole", timed=False)


@pytest.mark.parametrize("local_state", ["reset", "keep"])
@pytest.mark.parametrize("form", FORMS)
def test_each_epoch_and_client_draws_anew(form, local_state):
    sums = []

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            sums.append(round(float(batch[0].sum()), 3))
            return super().training_step(batch, batch_idx)

    clients = [FORMS[form](Augmented(0, OnTheClass())) for _ in range(2)]
    fit(Watching(), clients, rounds=2, local_epochs=2, batch_size=16, local_state=local_state)
    assert len(set(sums)) == len(sums) == 8


def test_the_search_passes_over_global_streams_and_finds_late_members():
    transform = partial(given, generator=random.choice)
    assert generators_in(Augmented(0, transform), torch.default_generator) == []
    parts = [*(blobs(1) for _ in range(150)), Augmented(0, last := OnTheObject())]
    assert generators_in(ConcatDataset(parts)) == [last.generator]


def test_a_run_from_before_generators_were_seeded_goes_on_only_with_allow_changes(caplog):
    clients = [Augmented(0, OnTheClass())]
    fit(Net(), clients, rounds=1, out="run")
    saved = load_tree(file := Path("run/checkpoint/state.safetensors"))
    del saved["jobs_issued"]
    saved["identity"] |= {"the clients' data": "as read then", "the training samples": "as read then"}
    save_tree(file, saved)
    with pytest.raises(UserError, match=r"how the data is read.*allow_changes"):
        fit(Net(), clients, rounds=2, out="run", resume=True)
    assert len(fit(Net(), clients, rounds=2, out="run", resume=True, allow_changes=True).history) == 2
    assert "cannot be checked for changes" in caplog.text
