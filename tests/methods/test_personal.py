"""The personal methods, FedSAM and FedLC, against plain loops and exact identities."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import TensorDataset

from fl_callbacks import LossLandscape
from fl_lightning import ClientData, UserError, load_model
from fl_lightning import methods as m
from fl_lightning.methods.fedlc import offsets
from support import Net, blobs, federation, fit, flat, rows, weights_after

SIZES = (8, 12, 20)
WHOLE = {"batch_size": 20}  # a client's data is one batch, so that its order does not matter


class Hooked(Net):
    def on_train_start(self):
        self.unfreeze()


def step(module, client, parameters=None, pull=None):
    parameters = list(module.parameters() if parameters is None else parameters)
    loss = module.training_step(client.tensors, 0) + (pull(module) if pull else 0)
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.data -= module.lr * gradient


def plain_loop(train, is_local, rounds=3, **options):
    """Each client's model after averaging all that is not local."""
    clients, models = federation(SIZES), [Net(**options) for _ in SIZES]
    for _ in range(rounds):
        for model, client in zip(models, clients, strict=True):
            train(model, client)
        states = [model.state_dict() for model in models]
        for name in (name for name in states[0] if not is_local(name) and "num_batches" not in name):
            mean = sum(size * state[name] for size, state in zip(SIZES, states, strict=True)) / sum(SIZES)
            for state in states:
                state[name].copy_(mean)
    return models


def assert_models(trainer, expected):
    for client, model in enumerate(expected):
        torch.testing.assert_close(trainer.client_model(client).state_dict(), model.state_dict())


def head_then_body(model, client):
    for _ in range(2):
        step(model, client, model.head.parameters())
    step(model, client, model.body.parameters())


@pytest.mark.parametrize("kind", [Net, Hooked])
@pytest.mark.parametrize(
    ("method", "train", "local", "shared_values"),
    [
        (m.FedBN(), step, "body.1", 56 + 27),
        (m.FedPer(), step, "head", 56),
        (m.FedRep(head_epochs=2), head_then_body, "head", 56),
        (m.LocalOnly(), step, "", 0),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_local_tensors_against_a_plain_loop(kind, method, train, local, shared_values):
    norm = local != "head"
    trainer = fit(kind(norm=norm), federation(SIZES), blobs(9), methods=[method], **WHOLE)
    assert_models(trainer, plain_loop(train, lambda name: name.startswith(local), norm=norm))
    last = trainer.history[-1]
    assert last["comm/bytes_up"] == last["comm/bytes_down"] == 3 * 4 * shared_values and "test/accuracy" not in last


def test_the_empty_cases_are_fedavg_and_local_only(caplog):
    for method in (m.FedBN(), m.FedPer(()), m.FineTune(0), m.FedSAM(0), m.FedLC(0)):
        trainer = fit(Net(dropout=0.2), methods=[method])
        assert torch.equal(flat(trainer.client_model(1)), weights_after(Net(dropout=0.2))), method
    assert "FedBN is FedAvg" in caplog.text
    everything, alone = (fit(Net(), methods=[method]) for method in (m.FedPer(("body", "head")), m.LocalOnly()))
    assert torch.equal(flat(everything.client_model(3)), flat(alone.client_model(3)))
    torch.testing.assert_close(flat(alone.client_model(0)), weights_after(clients=federation()[:1]))


def test_in_fedrep_the_frozen_part_keeps_its_bits_under_momentum_and_weight_decay():
    seen = []

    class Decays(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.1)

        def on_train_start(self):
            self.unfreeze()
            seen.append(copy.deepcopy(self.state_dict()))

    trainer = fit(Decays(norm=True), [blobs(20)], methods=[m.FedRep(head_epochs=2)], rounds=1)
    first, between, last = *seen[-2:], trainer.client_model(0).state_dict()
    for name in (name for name in first if "num_batches" not in name):
        kept = torch.equal(first[name], between[name]), torch.equal(between[name], last[name])
        assert kept == ((False, True) if name.startswith("head") else (True, False)), name


@pytest.mark.parametrize("kind", [Net, Hooked])
def test_ditto_leaves_fedavg_alone_and_without_its_term_is_local_only(kind):
    options = {"clients_per_round": 2, "rounds": 4}
    trainers = [
        fit(module := kind(norm=True, dropout=0.2), methods=[own], **options) for own in (m.LocalOnly(), m.Ditto(0))
    ]
    assert torch.equal(flat(module), weights_after(kind(norm=True, dropout=0.2), **options))
    for client in range(4):
        torch.testing.assert_close(*(trainer.client_model(client).state_dict() for trainer in trainers), atol=0, rtol=0)


class Quadratic(Net):
    """Half the squared distance to the client's point."""

    def __init__(self, start=(0.0,)):
        super().__init__()
        del self.body, self.head
        self.point = nn.Parameter(torch.tensor(start))

    def training_step(self, batch, batch_idx):
        return (self.point - batch[0][0]).square().sum() / 2


def test_dittos_model_settles_between_its_own_optimum_and_the_global_one():
    clients = [TensorDataset(torch.tensor([[own]])) for own in (1.0, 5.0)]
    trainer = fit(Quadratic(), clients, methods=[m.Ditto(2)], local_steps=20, rounds=10)
    assert [trainer.client_model(c).point.item() for c in (0, 1)] == pytest.approx([(1 + 2 * 3) / 3, (5 + 2 * 3) / 3])


def test_fine_tuning_trains_a_copy_of_the_global_model():
    clients = [ClientData(client, test=blobs(9)) for client in federation(SIZES)]
    trainer = fit(module := Net(), clients, methods=[m.FineTune(2, lr_factor=0.5)], **WHOLE)
    assert torch.equal(flat(module), weights_after(clients=clients, **WHOLE))
    (expected := copy.deepcopy(module)).lr = 0.05
    for _ in range(2):
        step(expected, clients[1].train)
    torch.testing.assert_close(flat(trainer.client_model(1)), flat(expected))
    assert trainer.client_metrics["1"]["test/loss"] == pytest.approx(expected.training_step(blobs(9).tensors, 0).item())


def test_extra_training_shows_its_steps_to_a_schedule():
    class Scheduled(Net):
        def on_train_start(self):
            seen.append(self.trainer.max_steps)

    seen = []
    fit(Scheduled(), [blobs(20)], methods=[m.FineTune(2)], rounds=1, local_steps=4)
    assert seen[-2:] == [4, 6]


def test_a_teacher_has_the_clients_own_tensors():
    class Asks(m.Method):
        def prepare(self, client):
            assert torch.equal(client.frozen_model().head.weight, client.head.weight)
            assert torch.equal(client.head.weight, Net().head.weight) == (client.round == 1)

    fit(Net(), methods=[m.FedPer(), Asks()])


@pytest.mark.parametrize("personal", [m.FedBN, m.FedPer, m.Ditto, m.FineTune])
def test_stacks_with_fedcl(personal):
    fedcl = m.FedCL(generator=personal is not m.FedPer, generator_steps=2)
    trainer = fit(Net(norm=True), [ClientData(own, test=own) for own in federation()], methods=[personal(), fedcl])
    assert trainer.history[-1]["clients/test/accuracy"] > 0.7 and "fedcl/phase" in trainer.history[-1]


@pytest.mark.parametrize(
    "pair",
    [
        (m.FedPer(), m.FedCL()), (m.FedRep(), m.Refit()), (m.FedPer(), m.FedGen()), (m.FedBN(), m.FedFTG()),
        (m.LocalOnly(), m.FedEGG(blobs(9))), (m.LocalOnly(), m.FedCL()), (m.LocalOnly(), m.FedProx()),
        (m.LocalOnly(), m.Ditto()), (m.LocalOnly(), m.FedAdam()), (m.FedPer(), m.FedRep()),
        (m.FineTune(), m.Centralised()), (m.FedLC(), m.FedNTD()),
    ],
    ids=lambda pair: "+".join(method.name for method in pair),
)  # fmt: skip
def test_a_stack_without_a_meaning_is_refused_by_name(pair):
    with pytest.raises(UserError) as refusal:
        fit(Net(norm=True), methods=pair)
    assert all(type(method).__name__ in str(refusal.value) for method in pair)


def test_there_is_no_landscape_of_half_a_model():
    with pytest.raises(UserError, match="needs a global model"):
        fit(Net(), methods=[m.FedPer()], callbacks=[LossLandscape()])


def test_a_killed_personal_run_resumes_to_the_same_bits():
    class Kills(Callback):
        def on_validation_end(self, trainer, module):
            if trainer.current_epoch == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    def run(out, **options):
        clients = [ClientData(own, test=blobs(9)) for own in federation()]
        methods = [m.FedBN(), m.Ditto(), m.FineTune()]
        fit(Net(norm=True, dropout=0.2), clients, methods=methods, rounds=6, clients_per_round=2, out=out, **options)

    if not (child := os.fork()):
        try:
            run("killed", callbacks=[Kills()], devices=2)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    with pytest.raises(UserError, match="has not finished"):
        load_model("killed", client=0, module=Net(norm=True))
    run("killed", resume=True)
    run("whole")
    assert Path("killed/clients.csv").read_text() == Path("whole/clients.csv").read_text()
    for client in range(4):
        states = (load_model(out, client=client, module=Net(norm=True)).state_dict() for out in ("killed", "whole"))
        torch.testing.assert_close(*states, atol=0, rtol=0)
    assert rows("killed", timed=False) == rows("whole", timed=False)


def test_a_scripts_run_loads_with_or_without_its_module(caplog):
    trainer = fit(Net(norm=False), {"north": blobs(9), "south": blobs(9, 1)}, methods=[m.FedPer()], out="run")
    assert torch.equal(flat(load_model("run", client="south")), flat(trainer.client_model("south")))
    load_model("run")
    assert "has no global model" in caplog.text
    trainer = fit(Net(dropout=0.5), methods=[m.FedPer()], out="other")  # the module does not keep that argument
    with pytest.raises(UserError, match=r"is not the module of the run .* module="):
        load_model("other", client=1)
    assert torch.equal(flat(load_model("other", client=1, module=Net())), flat(trainer.client_model(1)))
    with pytest.raises(UserError, match=r"has no body\.1"):
        load_model("other", module=Net(norm=True))


def test_a_module_that_runs_a_closure_is_not_given_out_as_a_copy():
    module = Net()
    module.forward = lambda inputs: module.head(module.body(inputs))
    with pytest.raises(UserError, match="closure"):
        fit(module, methods=[m.FedPer()]).client_model(0)


def test_fedsam_takes_the_step_worked_by_hand():
    fit(module := Quadratic((3.0, 4.0)), [TensorDataset(torch.zeros(1, 2))], methods=[m.FedSAM(0.1)], rounds=1)
    assert module.point.tolist() == pytest.approx([2.694, 3.592])
    fit(module := Quadratic((0.0, 0.0)), [TensorDataset(torch.zeros(1, 2))], methods=[m.FedSAM(0.1)], rounds=1)
    assert module.point.tolist() == [0, 0]


def test_fedsam_updates_local_statistics_once():
    models = [
        fit(Net(norm=True), [blobs(8)], methods=[m.FedBN(), *own], rounds=1).client_model(0)
        for own in ([], [m.FedSAM()])
    ]
    torch.testing.assert_close(*(list(model.buffers()) for model in models), atol=0, rtol=0)


def test_fedlc_calibrates_by_each_clients_own_counts():
    assert offsets(torch.tensor([16, 81, 0]), 1).tolist() == pytest.approx([1 / 2 - 1 / 3, 0, 100 - 1 / 3])
    balanced = [TensorDataset(blobs(9).tensors[0], torch.arange(9) % 3)]
    assert torch.equal(weights_after(clients=balanced, methods=[m.FedLC()]), weights_after(clients=balanced))
    clients, trained = [blobs(20, 1, classes=(0, 0, 0, 1)), blobs(20, 2)], []
    for inputs, labels in (client.tensors for client in clients):
        model, counts = Net(), labels.bincount(minlength=3).clamp(min=1e-8)
        F.cross_entropy(model(inputs) - 2 * counts**-0.25, labels).backward()
        model.configure_optimizers().step()
        trained.append(flat(model))
    torch.testing.assert_close(
        weights_after(clients=clients, methods=[m.FedLC(2)], rounds=1, **WHOLE), sum(trained) / 2
    )
