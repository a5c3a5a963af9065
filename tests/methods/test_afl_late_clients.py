"""A late or withdrawing client's batches are prepared as the run prepared them, or the call is refused."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate

from fl_lightning import UserError
from fl_lightning.methods import AFL
from support import Net, federation, fit


def fitted(kind, clients, out=None, **options):
    fit(module := kind(), clients, rounds=0, methods=[AFL()], out=out, **options)
    return module


def assert_joins_and_leaves(kind, clients, late, **options):
    module = fitted(kind, clients[:-1], "run", **options)
    without = module.head.weight.clone()
    solution = AFL.add_client(module, AFL.load_solution("run"), late)
    torch.testing.assert_close(module.head.weight, fitted(kind, clients, "all", **options).head.weight)
    AFL.remove_client(module, solution, late)
    torch.testing.assert_close(module.head.weight, without)
    AFL.remove_client(module, AFL.load_solution("all"), late)
    torch.testing.assert_close(module.head.weight, without)


def test_the_modules_transfer_hooks_run():
    class Scales(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 3 + 1, batch[1]

    assert_joins_and_leaves(Scales, clients := federation(), clients[-1])


def test_the_trainers_collate_function_is_asked_for():
    def scaled(samples):
        inputs, labels = default_collate(samples)
        return inputs / 3 + 1, labels

    clients = federation()
    assert_joins_and_leaves(Net, clients, DataLoader(clients[-1], collate_fn=scaled), collate_fn=scaled)
    for call in (AFL.add_client, AFL.remove_client):
        with pytest.raises(UserError, match="DataLoader whose collate_fn does the same"):
            call(Net(), AFL.load_solution("run"), clients[0])


class OverPadding(Net):
    """Its features are a mean over time, padding included, so they depend on the longest sample of the batch."""

    def forward(self, inputs):
        return self.head(self.body(inputs).mean(1))


def padded(samples):
    inputs, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(list(inputs), batch_first=True), torch.stack(labels)


def sequences(client):
    return [(row.expand(1 + index * 7 % 23, -1), label) for index, (row, label) in enumerate(client)]


def test_features_that_depend_on_the_batch_are_computed_in_the_runs_batches():
    clients = [DataLoader(sequences(client), 5, collate_fn=padded) for client in federation()]
    assert_joins_and_leaves(OverPadding, clients, clients[-1])


def test_a_client_whose_features_cannot_be_computed_again_is_not_removed():
    pooled = sequences(federation()[0])  # the run's batches mix the two clients
    clients = [DataLoader(Subset(pooled, range(first, len(pooled), 2)), 5, collate_fn=padded) for first in (0, 1)]
    module = fitted(OverPadding, clients, "run")
    with pytest.raises(UserError, match="cannot be computed again"):
        AFL.remove_client(module, AFL.load_solution("run"), clients[0], ridge=0.01)
