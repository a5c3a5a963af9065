import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision.transforms import v2

from fl_lightning import FederatedTrainer, UserError
from fl_lightning.core.messages import MODEL
from fl_lightning.executors.local.local_executor import place
from fl_lightning.executors.sums import Sums
from fl_lightning.methods import AFL, FedAdam, FedCL, FedEGG, Method, Reply, Scaffold
from support import Net, blobs, federation, fit, flat, rows, summary, weights_after


@pytest.mark.parametrize("weighting", ["size", "uniform"])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_fedavg_equals_a_plain_loop(weighting, momentum):
    clients, expected = federation(), Net(norm=True)
    shares = [len(client) if weighting == "size" else 1 for client in clients]
    for number in (1, 2, 3):
        states = []
        for client in clients:
            local = copy.deepcopy(expected)
            optimizer = torch.optim.SGD(local.parameters(), 0.1 / number, momentum=momentum)
            for _ in range(2):
                optimizer.zero_grad()
                F.cross_entropy(local(client.tensors[0]), client.tensors[1]).backward()
                optimizer.step()
            states.append(local.state_dict())
        for name, value in expected.state_dict().items():
            if value.is_floating_point():
                value.copy_(sum(share * state[name] for share, state in zip(shares, states, strict=True)) / sum(shares))
    module = Net(norm=True, momentum=momentum)
    fit(module, clients, local_epochs=2, batch_size=64, weighting=weighting, lr_schedule=lambda number: 1 / number)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())


class Noisy(Dataset):
    """Draws from all three global generators."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return v2.RandomHorizontalFlip()(x.view(1, 2, 3)).flatten() + random.random() * np.random.rand(), y


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_same_bits_on_any_number_of_workers(precision):
    clients, outcomes = [Noisy(client) for client in federation((20, 33, 7, 40, 1, 9))], []
    for devices, sharing in ((1, 1), (2, 1), (3, 1), (4, 1), (2, 2)) if precision == "32-true" else ((1, 1), (3, 1)):
        trainer = fit(
            Net(norm=True, dropout=0.3), clients, Noisy(blobs(700)),
            clients_per_round=3, devices=devices, workers_per_device=sharing, precision=precision,
        )  # fmt: skip
        outcomes.append(
            (trainer.summary["weights_sha256"], [(r["test/loss"], r["train/loss"]) for r in trainer.history])
        )
    assert all(outcome == outcomes[0] for outcome in outcomes)


def test_seed_and_precision_change_the_result():
    results = [weights_after(**options) for options in ({}, {"seed": 1}, {"precision": "bf16-mixed"})]
    assert len({tuple(result.tolist()) for result in results}) == 3


@pytest.mark.renders
def test_the_run_folder_holds_what_is_promised(tmp_path):
    module, test = Net(), blobs(300)
    fit(module, test=test, out="run")
    plain = Net(seed=9)
    plain.load_state_dict(load_file("run/model.safetensors"))
    logits, labels = plain(test.tensors[0]).detach(), test.tensors[1]
    last = rows("run")[-1]
    assert [row["round"] for row in rows("run")] == ["1", "2", "3"]
    assert (
        summary("run")["test_accuracy"] == float(last["test/accuracy"]) == int((logits.argmax(1) == labels).sum()) / 300
    )
    assert float(last["test/loss"]) == pytest.approx(float(F.cross_entropy(logits, labels)), rel=1e-5)
    assert int(last["comm/bytes_up"]) == int(last["comm/bytes_down"]) == 4 * (6 * 8 + 8 + 8 * 3 + 3) * 4
    assert {path.name for path in (tmp_path / "run/figures").iterdir()} == {"curves.png", "partition.png"}


def test_spread_over_clients_follows_their_label_mix():
    module, test = Net(), blobs(300)
    last = fit(module, [blobs(10, classes=(0,)), blobs(10, classes=(2,))], test, rounds=1).history[-1]
    hits = (module(test.tensors[0]).argmax(1) == test.tensors[1]).float()
    first, second = (float(hits[test.tensors[1] == label].mean()) for label in (0, 2))
    assert last["clients/accuracy_std"] == pytest.approx(abs(first - second) / 2)


def test_fit_leaves_the_callers_randomness_and_threads_alone():
    module, clients, state = Net(dropout=0.5), federation(), (torch.get_rng_state(), random.getstate())
    fit(module, clients, devices=2)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]
    assert module._trainer is None and "log" not in vars(module)


class Steps(Method):
    def reply(self, client):
        return Reply(individual={"steps": torch.tensor(client.steps)})

    def aggregate(self, server):
        self.state.setdefault("seen", []).append({visit.client: int(visit.sent["steps"]) for visit in server.visits})


@pytest.mark.parametrize(("work", "expected"), [({"local_epochs": 2}, [2, 2, 4]), ({"local_steps": 5}, [5, 5, 5])])
def test_tiny_clients_take_their_real_steps(work, expected):
    module = Net(norm=True)
    fit(module, federation((0, 1, 7, 9)), rounds=1, methods=[steps := Steps()], **work)
    assert steps.state["seen"] == [dict(zip((1, 2, 3), expected, strict=True))]
    assert flat(module).isfinite().all()


@pytest.mark.parametrize(("policy", "mean"), [("average", 0.1 * 7.5), ("frozen", 0.0)])
def test_running_mean_is_the_weighted_one(policy, mean):
    module = Net(lr=0)
    module.body.insert(0, torch.nn.BatchNorm1d(6))
    clients = [
        TensorDataset(torch.full((size, 6), value), torch.zeros(size).long()) for size, value in ((2, 0.0), (6, 10.0))
    ]
    fit(module, clients, rounds=1, batchnorm=policy)
    assert module.body[0].running_mean.tolist() == pytest.approx([mean] * 6)


def test_a_large_server_rate_keeps_variances_positive():
    module = Net(norm=True)
    fit(module, methods=[FedAdam(server_lr=50)])
    assert (module.body[1].running_var > 0).all()


@pytest.mark.parametrize("cohort", [1, 7, None])
@pytest.mark.parametrize("methods", [[], [Scaffold()]])
def test_rate_zero_moves_nothing(cohort, methods):
    result = weights_after(Net(lr=0), federation(range(5, 15)), clients_per_round=cohort, methods=methods)
    assert torch.equal(result, flat(Net()))


def poisoned(size=10):
    return TensorDataset(torch.full((size, 6), torch.nan), torch.zeros(size).long())


def test_a_client_with_nan_is_named_and_left_out(caplog, tmp_path):
    with_it = weights_after(clients=[*federation(), poisoned()], devices=2)
    torch.testing.assert_close(with_it, weights_after())
    assert "left out client 4" in caplog.text
    fit(Net(), [*federation(), poisoned()], methods=[Scaffold()], out="run")
    assert {path.name.split(".")[0] for path in (tmp_path / "run/checkpoint/clients").iterdir()} == {
        f"client-{c}" for c in range(4)
    }


def test_a_client_with_nan_is_left_out_of_surveys_too(caplog):
    def first_rows(clients):
        history = fit(Net(), clients, blobs(50), rounds=1, methods=[AFL(), FedEGG(blobs(20))]).history
        return history[0]["test/loss"], history[1]["fedegg/tau"]

    assert first_rows([*federation(), poisoned()]) == pytest.approx(first_rows(federation()))
    assert "fedegg's survey: left out client 4" in caplog.text


def test_when_all_clients_diverge_the_checkpoint_stands():
    with pytest.raises(UserError, match="round 3 every client"):
        fit(Net(), out="run", lr_schedule=lambda number: 1e30 if number == 3 else 1)
    assert torch.equal(weights_after(out="run", resume=True), weights_after())


def test_dropout_of_clients_is_repeatable_and_counted():
    first, second = (fit(Net(), rounds=8, client_dropout=0.6, devices=devices) for devices in (1, 2))
    assert first.summary["weights_sha256"] == second.summary["weights_sha256"]
    trained = [row["clients/trained"] for row in first.history]
    assert 0 < sum(trained) < 24
    assert [4 * row["comm/bytes_up"] / row["comm/bytes_down"] for row in first.history] == trained


def test_cohorts_do_not_depend_on_the_method():
    seen = []
    for extra in ([], [Scaffold()]):
        fit(Net(), rounds=6, clients_per_round=2, methods=[steps := Steps(), *extra])
        seen.append(steps.state["seen"])
    assert seen[0] == seen[1] and len({tuple(cohort) for cohort in seen[0]}) > 1


def test_client_hooks_cannot_reach_the_servers_state():
    class Peeks(Method):
        def prepare(self, client):
            self.state["secret"]

    with pytest.raises(RuntimeError, match="belongs to the server"):
        fit(Net(), methods=[Peeks()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": -1}, "rounds"),
        ({"local_epochs": 1, "local_steps": 1}, "not both"),
        ({"precision": "16-mixed"}, "precision"),
        ({"weighting": "sizes"}, "Did you mean 'size'"),
        ({"methods": [Scaffold]}, "instances"),
        ({"devices": 0}, "devices"),
        ({"devices": 5000}, "over the limit"),
        ({"num_nodes": 2}, "act as rank 0"),
        ({"clients_per_round": 9}, "only 4 clients"),
        ({"clients": blobs(5)}, "one dataset for each client"),
        ({"clients": [iter(blobs(5))]}, "map-style"),
        ({"clients": [Subset(blobs(5), [7])]}, "outside"),
        ({"clients": [blobs(0)]}, "No client"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        fit(Net(), **options)


def test_a_launch_with_separate_rank_zeros_is_refused(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="--devices 1 --num-nodes 2"):
        FederatedTrainer(1, devices=1)


@given(
    st.lists(st.floats(-1e3, 1e3, width=32), min_size=1, max_size=9),
    st.randoms(),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_sums_do_not_depend_on_order(values, rng, dtype):
    totals, x = [], ("method", "x")
    for order in (values, rng.sample(values, len(values))):
        sums = Sums(len(values), torch.device("cpu"))
        assert all(sums.add({x: (torch.tensor([value], dtype=dtype), 0.25)}) for value in order)
        assert not sums.add({x: (torch.ones(1, dtype=dtype), 1), (MODEL, "y"): (torch.tensor([1e30], dtype=dtype), 1)})
        totals.append(float(sums.reduce(SimpleNamespace(size=1, rank=0), sums.forms)[x]))
    assert totals[0] == totals[1] == pytest.approx(sum(values) / 4, rel=1e-6, abs=1e-10)


class Linear(Net):
    def __init__(self, lr):
        super().__init__(lr)
        self.body, self.head = torch.nn.Identity(), torch.nn.Linear(6, 1)
        self.head.weight.data.zero_(), self.head.bias.data.zero_()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, 0], batch[1])


@pytest.mark.parametrize(("clients", "lr", "target", "methods"), [(300, 1e-8, 0.01, []), (30, 1e-3, 1e7, [Scaffold()])])
def test_tiny_updates_and_huge_replies_are_summed_as_in_float64(clients, lr, target, methods):
    inputs = [blobs(2, seed).tensors[0] for seed in range(clients)]
    data = [TensorDataset(x, target * (1 + x[:, 0])) for x in inputs]
    one, two = (weights_after(Linear(lr), data, rounds=1, methods=methods, devices=devices) for devices in (1, 2))
    x, y = (torch.cat(column).double() for column in zip(*(client.tensors for client in data), strict=True))
    expected = 2 * lr * torch.cat([x.T @ y, y.sum()[None]]) / len(y)
    assert torch.equal(one, two) and (one - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("options", [{"methods": [FedCL(generator=False)]}, {"client_dropout": 0.7}], ids=str)
@pytest.mark.parametrize("cohort", [2, 5])
def test_a_client_with_nan_does_not_end_the_run_when_it_is_alone(options, cohort):
    trainer = fit(Net(), [*federation(), poisoned(50)], blobs(100), rounds=25, clients_per_round=cohort, **options)
    assert trainer.summary["test_accuracy"] > 0.7 and sum(row["clients/trained"] for row in trainer.history[-5:]) > 0


def test_longest_jobs_are_placed_first():
    assert place({0: 3, 1: 10, 2: 4, 3: 4}, 2) == [[1], [2, 3, 0]]


def test_a_server_step_that_diverges_is_not_checkpointed():
    class Diverges(Method):
        def aggregate(self, server):
            server.update.mul_(torch.nan if server.round == 2 else 1)

    with pytest.raises(UserError, match="round 2 the server"):
        fit(Net(), methods=[Diverges()], out="run")
    assert torch.equal(weights_after(methods=[Diverges()], out="run", resume=True, rounds=1), weights_after(rounds=1))
