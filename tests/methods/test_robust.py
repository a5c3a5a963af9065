"""Robust rules, simulated faults and compression, on updates that are known."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import UserError
from fl_lightning import methods as m
from fl_lightning.methods.compression.qsgd import quantised
from fl_lightning.methods.compression.topk import largest
from fl_lightning.methods.robust import krum, nnm
from fl_lightning.methods.robust.faults import alie_strength
from support import Net, blobs, federation, fit, flat, weights_after

X = [[0.0], [1.0], [3.0], [7.0], [100.0]]
RULES = [m.Median(1), m.TrimmedMean(1), m.Krum(1), m.Krum(1, None), m.GeometricMedian(1)]


class Sends(Net):
    """A client's update is its one sample, and the change of its buffer the second part of that."""

    def __init__(self, size):
        super().__init__(lr=1)
        del self.body, self.head
        self.point = nn.Parameter(torch.zeros(size, dtype=torch.float64))
        self.register_buffer("statistic", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.statistic += batch[1][0]
        return -((self.point - self.point.detach()) * batch[0][0]).sum()


def combined(updates, *methods, buffers=None, **options):
    clients = [
        TensorDataset(
            torch.tensor(update, dtype=torch.float64).expand(1 + index, -1), torch.full((1 + index,), float(buffer))
        )
        for index, (update, buffer) in enumerate(zip(updates, buffers or [0] * len(updates), strict=True))
    ]
    fit(module := Sends(len(updates[0])), clients, methods=methods, **{"rounds": 1, "local_steps": 1} | options)
    return module.point.tolist() if buffers is None else module.statistic.item()


@pytest.mark.parametrize(("rule", "expected"), list(zip(RULES, [3, 11 / 3, 1, 2.75, 3], strict=True)), ids=repr)
def test_a_rule(rule, expected):
    assert combined(X, rule) + combined(X[::-1], rule) == pytest.approx([expected] * 2)
    assert combined([[2.0, -1.0]] * 5, rule) == pytest.approx([2, -1])
    assert 0 <= combined([*X[:4], [1e30]], rule)[0] <= 7
    # The client with the best update lies about its buffer.
    assert 1 <= combined(X, rule, buffers=[1, 1e30, 2, 3, 4]) <= 4


def test_scores_and_mixing_worked_by_hand():
    updates = list(torch.tensor(X))
    assert krum.scores(updates, 1).tolist() == [10, 5, 13, 52, 18058]
    nnm.mix(updates, 1)
    assert torch.cat(updates).tolist() == [2.75] * 4 + [27.75]
    assert combined(X, m.NNM(1), m.Median()) == [2.75] and combined(X, m.NNM(0)) == pytest.approx([22.2])
    assert combined([[1.0], [2.0], [3.0], [4.0]], m.Median()) == [2.5]
    assert combined([[1.0], [-1.0], [50.0]], m.Krum(0)) == [1]  # of two alike, the lower id


def test_against_scipy_in_several_blocks(monkeypatch):
    monkeypatch.setattr("fl_lightning.methods.robust.rule.BLOCK_VALUES", 20)
    updates = np.random.default_rng(0).normal(size=(8, 5))
    assert combined(updates, m.TrimmedMean(2)) == pytest.approx(stats.trim_mean(updates, 0.25))
    best = optimize.minimize(lambda point: np.linalg.norm(updates - point, axis=1).sum(), np.zeros(5)).x
    assert combined(updates, m.GeometricMedian()) == pytest.approx(best, abs=1e-4)


def test_a_client_that_returns_nan_counts_as_one_of_the_faulty():
    assert combined([*X[:4], [math.nan]], m.Krum(1)) == [1] and combined([*X[:2], [math.inf]], m.TrimmedMean(1)) == [
        0.5
    ]


def test_a_cohort_that_is_too_small(caplog):
    for rule, least in ((m.Krum(1), 5), (m.TrimmedMean(2), 5), (m.Median(2), 5), (m.NNM(3), 7)):
        with pytest.raises(UserError, match=f"{type(rule).__name__} with faulty=. needs a cohort of at least {least}"):
            fit(Net(), methods=[rule])
    assert combined(X, m.Krum(1), client_dropout=0.5) == [0] and "too few for krum" in caplog.text
    assert "the server holds 5 whole updates" in caplog.text


@pytest.mark.parametrize(
    "pair",
    [
        (m.Median(), m.Krum()), (m.Median(), m.Scaffold()), (m.NNM(), m.FedNova()), (m.Krum(), m.FedDisco()),
        (m.TrimmedMean(), m.FedCL()), (m.TopK(), m.QSGD()), (m.Faults("alie"), m.TopK()),
    ],
    ids=lambda pair: "+".join(method.name for method in pair),
)  # fmt: skip
def test_pairs_that_cannot_work(pair):
    with pytest.raises(UserError, match=" and ".join(type(method).__name__ for method in pair)):
        fit(Net(), methods=pair)


def test_what_faulty_clients_send():
    updates, uniform = np.random.default_rng(0).normal(size=(6, 3)), {"weighting": "uniform"}
    flipped = np.array(combined(updates, faults := m.Faults("sign-flip", 2), **uniform))
    faulty, honest = updates[sorted(faults._faulty)], np.delete(updates, list(faults._faulty), 0)
    assert len(faulty) == 2 and flipped == pytest.approx((honest.sum(0) - faulty.sum(0)) / 6)
    assert combined(updates, m.Faults("ipm", 2), **uniform) == pytest.approx(honest.mean(0) * (6 - 2 - 2 * 0.1) / 6)
    assert combined(updates, m.Faults("ipm", 2, strength=2), **uniform) == pytest.approx([0, 0, 0])
    assert alie_strength(50, 24) == pytest.approx(1.426, abs=1e-3)
    sent = honest.mean(0) - 1.5 * honest.std(0, ddof=1)
    assert combined(updates, m.Faults("alie", 2, 1.5), m.Median()) == pytest.approx(np.median([*honest, sent, sent], 0))


@pytest.mark.parametrize(("kind", "cohort"), [("ipm", 1), ("alie", 5)])
def test_a_fault_that_cannot_be_computed_stops_the_run(kind, cohort):
    """Otherwise the faulty clients would send honest updates, in a run that is reported as attacked."""
    with pytest.raises(UserError, match=r"honest updates, but round 1 has [01]\. Lower faults\.clients"):
        combined(X, m.Faults(kind, 4), clients_per_round=cohort)


@pytest.mark.parametrize("form", [lambda own: own, lambda own: DataLoader(own, 8)], ids=["dataset", "loader"])
@pytest.mark.parametrize("methods", [[], [m.AFL()]], ids=["fedavg", "afl"])
def test_a_label_flip_is_training_on_flipped_labels(form, methods):
    found = weights_after(
        clients=list(map(form, federation())), methods=[faults := m.Faults("label-flip", 2), *methods]
    )
    clients = [
        TensorDataset(own.tensors[0], 2 - own.tensors[1]) if client in faults._faulty else own
        for client, own in enumerate(federation())
    ]
    assert torch.equal(found, weights_after(clients=list(map(form, clients)), methods=methods))
    twice = weights_after(clients=list(map(form, clients)), methods=[faults, *methods])
    assert torch.equal(twice, weights_after(clients=list(map(form, federation())), methods=methods))


def test_topk_with_error_feedback_worked_by_hand():
    sent = [combined([[3.0, -1.0, 2.0]], m.TopK(1 / 3), rounds=rounds) for rounds in (1, 2, 3)]
    assert sent == [[3, 0, 0], [3, 0, 4], [9, 0, 4]]  # the third shows the (3, -2, 0) that was left
    assert largest(torch.tensor([1.0, -2, 2, 2]), 2).tolist() == [0, -2, 2, 0]
    assert torch.equal(weights_after(methods=[m.TopK(1)]), weights_after())


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=20), st.data())
def test_topk_keeps_at_least_its_share(values, data):
    vector, count = torch.tensor(values).double(), data.draw(st.integers(1, len(values)))
    kept = largest(vector, count)
    assert kept.count_nonzero() == min(count, vector.count_nonzero())
    assert (vector - kept).square().sum() <= (1 - count / len(values)) * vector.square().sum() + 1e-9


def test_what_is_sent_and_what_is_left_add_up_to_the_updates():
    class Adds(m.Method):
        def reply(self, client):
            return m.Reply(summed={"update": client.update}, from_model=("update",))

        def aggregate(self, server):
            self.state["all"] = self.state.get("all", 0) + server.summed["update"]

    class Shows(m.TopK):
        def compress(self, vector, memory, generator):
            result = super().compress(vector, memory, generator)
            errors.append(memory["error"])
            return result

    errors = []
    moved = weights_after(clients=[blobs(20)], methods=[adds := Adds(), Shows(0.1)]) - flat(Net())
    torch.testing.assert_close(moved + errors[-1], adds.state["all"])


def test_qsgd_worked_by_hand():
    vector = torch.tensor([3.0, 4.0]).repeat(20_000)
    draws = quantised(vector, 2, 2, torch.Generator().manual_seed(0)).view(-1, 2)
    assert draws.unique().tolist() == [2.5, 5] and (draws == 5).double().mean(0).tolist() == pytest.approx(
        [0.2, 0.6], abs=0.01
    )
    assert (draws - vector.view(-1, 2)).square().sum(1).mean() == pytest.approx(2.5, abs=0.05)
    assert quantised(torch.tensor([0.0, 0, -7]), 1, 2, torch.Generator()).tolist() == [0, 0, -7]


def test_the_bytes_that_would_really_be_sent():
    def sent(*methods):
        return fit(Net(norm=True), [blobs(8)], methods=methods, rounds=1).history[0]["comm/bytes_up"] - 16 * 4

    assert (sent(), sent(m.TopK(0.1)), sent(m.TopK(0.9))) == (99 * 4, 10 * 8, 99 * 4)
    assert sent(m.QSGD(4, bucket=32)) == 50 + 4 * 4
    assert sent(m.TopK(0.1), m.FedDyn()) == 10 * 8
    assert sent(m.TopK(0.1), m.Scaffold()) == sent(m.TopK(0.1), m.FedDC()) == 2 * 10 * 8  # and the control variate


@pytest.mark.parametrize("rules", [lambda: [m.Median(faulty=1)], lambda: [m.NNM(faulty=1), m.Median()]])
def test_a_round_with_too_few_updates_does_not_move_the_model(rules):
    class LosesTwo(m.Method):
        order = -1000

        def revise_uploads(self, server, uploads):
            if server.round > 1:
                del uploads[2:]

    first, third = (weights_after(methods=[LosesTwo(), *rules(), m.FedAvgM()], rounds=rounds) for rounds in (1, 3))
    assert torch.equal(first, third)
