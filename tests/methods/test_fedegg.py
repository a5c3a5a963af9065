import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from fl_callbacks.maths.guidance import Gate, log_similarity
from fl_common.training_data import spread
from fl_lightning import UserError
from fl_lightning.methods import FedEGG
from fl_lightning.run.migration import migrate
from support import Net, blobs, federation, fit, flat, weights_after


def test_threshold_by_hand():
    module = Net()
    module.body, module.head = nn.Linear(2, 2, bias=False), nn.Linear(2, 3)
    module.body.weight.data = torch.eye(2)

    def data(*points):
        return TensorDataset(torch.tensor(points), torch.arange(len(points)))

    # The guiding mean is (1, 0). The clients' means are at 0 and 60 degrees: log2 cos is 0 and -1.
    clients = [data([3.0, 1.0], [3.0, -1.0]), data([1.0, math.sqrt(3)])]
    history = fit(module, clients, rounds=1, methods=[FedEGG(data([1.0, 1.0], [1.0, -1.0]))]).history
    assert history[0]["fedegg/tau"] == pytest.approx(2 * (0 - 1) / 2 - 0.5)


def test_opposite_features_give_a_finite_threshold():
    assert log_similarity(torch.ones(2), -torch.ones(2)) == pytest.approx(math.log2(1e-6))


def test_gate_by_hand():
    gate, ratios = Gate(tau=-1, guiding_loss=4.0), []
    for loss in (4.0, 2.0, 0.0):
        gate.observe(loss, beta=0.5)
        ratios.append(gate.ratio)
    assert ratios == pytest.approx([0, math.log2(3 / 4), math.log2(1.5 / 4)])


def trained_loss(module, client):
    local = copy.deepcopy(module)
    optimizer = local.configure_optimizers()
    optimizer.zero_grad()
    local.training_step(client.tensors, 0).backward()
    optimizer.step()
    return local.training_step(client.tensors, 0).item()


@pytest.mark.parametrize(("client_loss", "tau"), [("trained", -0.3), ("running", 0.3)])
def test_rounds_equal_a_plain_loop(client_loss, tau):
    clients, guiding, expected, options = (
        federation(),
        blobs(40, 9, classes=(3, 5)),
        Net(lr=0.5),
        {"batch_size": 64, "weighting": "uniform"},
    )
    fit(Net(), clients, rounds=0, methods=[fresh := FedEGG(guiding)])
    head, labels = fresh.state["guide"].head, (guiding.tensors[1] == 5).long()

    def guiding_loss():
        return F.cross_entropy(head(expected.body(guiding.tensors[0])), labels)

    lg, lc, opened = guiding_loss().item(), None, []
    for _ in range(12):
        # With one step, the running loss is that of the model as received.
        losses = (
            trained_loss(expected, client)
            if client_loss == "trained"
            else expected.training_step(client.tensors, 0).item()
            for client in clients
        )
        loss = sum(losses) / 4
        fit(expected, clients, rounds=1, **options)
        lc = loss if lc is None else 0.5 * lc + 0.5 * loss
        opened.append(math.log2(lc / lg) < tau)
        if opened[-1]:
            optimizer = torch.optim.SGD([*expected.body.parameters(), *head.parameters()], 0.5)
            optimizer.zero_grad()
            guiding_loss().backward()
            optimizer.step()
            lg = guiding_loss().item()
    method = FedEGG(guiding, tau=tau, beta=0.5, client_loss=client_loss)
    history = fit(module := Net(lr=0.5), clients, rounds=12, methods=[method], **options).history
    assert history[-1]["fedegg/task_loss"] == pytest.approx(lc, rel=1e-4)
    assert [bool(row["fedegg/guided"]) for row in history] == opened and 0 < sum(opened) < 12
    torch.testing.assert_close(flat(module), flat(expected))


class Counting(Net):
    """Its step logs and keeps a count, and a hook sends it to Lightning's Trainer."""

    def training_step(self, batch, batch_idx):
        self.log("size", float(len(batch[1])), reduce_fx="sum", on_epoch=True, on_step=False)
        return super().training_step(batch, batch_idx)

    def on_train_start(self):
        pass


@pytest.mark.parametrize("kind", [Net, Counting])
@pytest.mark.parametrize("samples", [None, 11])
def test_the_clients_loss_is_the_trained_models_in_eval_mode(kind, samples):
    client, module = blobs(30), kind(norm=True, dropout=0.5)
    method = FedEGG(blobs(20), tau=-50, client_samples=samples)
    (row,) = fit(module, [client], rounds=1, local_epochs=3, methods=[method]).history
    x, y = client[spread(30, samples)]
    assert row["fedegg/task_loss"] == pytest.approx(F.cross_entropy(module.eval()(x), y).item(), rel=1e-5)
    (plain,) = fit(kind(norm=True, dropout=0.5), [client], rounds=1, local_epochs=3).history
    assert row.get("train/size") == plain.get("train/size") and row["train/loss"] == plain["train/loss"]


def test_under_manual_optimisation_the_gate_must_be_told_to_read_the_running_loss():
    class Halves(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward((loss := super().training_step(batch, batch_idx)) / 2)
            self.optimizers().step()
            return loss

    with pytest.raises(UserError, match=r'fedegg\.client_loss to "running"'):
        fit(Halves(), [blobs(30)], rounds=1, methods=[FedEGG(blobs(20))])
    (row,) = fit(Halves(), [blobs(30)], rounds=1, methods=[FedEGG(blobs(20), client_loss="running")]).history
    assert row["fedegg/task_loss"] == pytest.approx(row["train/loss"])

    saved = {"identity": {"fedegg.client_loss": "trained"}, "jobs_issued": 1, "columns_name_their_split": True}
    inputs = SimpleNamespace(plan=SimpleNamespace(server_sets={"test": 1}))
    for module, made_with in ((Halves(), "running"), (Net(), "trained")):
        assert migrate(saved, module, inputs)["identity"]["fedegg.client_loss"] == made_with


def test_measuring_steps_no_scheduler():
    class StepsItself(Net):
        def training_step(self, batch, batch_idx):
            self.lr_schedulers().step()
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
            return [optimizer], [{"scheduler": scheduler, "frequency": 99}]

    options = {"clients": [blobs(32)], "test": blobs(9), "rounds": 8}
    guided = weights_after(StepsItself(), methods=[FedEGG(blobs(20), tau=-50)], **options)
    assert torch.equal(guided, weights_after(StepsItself(), **options))


def test_the_workers_share_a_fixed_sample_of_the_guiding_data():
    guiding, histories = blobs(300, 9), []
    for devices in (1, 3):
        method, module = FedEGG(guiding, tau=50, guiding_samples=100), Net(norm=True, dropout=0.5)
        histories.append([row["fedegg/guiding_loss"] for row in fit(module, methods=[method], devices=devices).history])
    x, y = guiding[spread(300, 100)]
    expected = F.cross_entropy(method.state["guide"].head(module.eval().body(x)), y).item()
    assert histories[0] == histories[1] and histories[0][-1] == pytest.approx(expected, rel=1e-5)


def test_the_serial_share_by_count():
    method = FedEGG(blobs(100), tau=50, steps=3, guiding_samples=40)
    # In a round the clients train on two batches of 8, but the smallest on its 7 samples twice.
    workers, alone = 3 * 16 + 2 * 7 + 40, 64 + 36 + 64
    assert fit(Net(), local_steps=2, methods=[method]).summary["serial_share"] == alone / (alone + workers)


@pytest.mark.parametrize("closed", [{"tau": -50}, {"tau": 50, "steps": 0}, {"iota": -50}])
def test_a_closed_gate_is_the_base_method(closed):
    assert torch.equal(
        weights_after(Net(dropout=0.2), methods=[FedEGG(blobs(20), **closed)]), weights_after(Net(dropout=0.2))
    )


def test_guiding_spares_the_clients_head_and_statistics():
    plain, guided = Net(norm=True), Net(norm=True)
    fit(plain, rounds=1)
    fit(guided, rounds=1, methods=[FedEGG(blobs(20), tau=50)])
    changed = {name for name, value in guided.state_dict().items() if not torch.equal(value, plain.state_dict()[name])}
    assert changed == {"body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"}


def test_offline_guides_before_the_first_round_only():
    fit(start := Net(), rounds=0, methods=[FedEGG(blobs(20), offline=True, epochs=3)])
    assert not torch.equal(flat(start), flat(Net()))
    assert torch.equal(
        weights_after(methods=[FedEGG(blobs(20), offline=True, epochs=3)]), weights_after(copy.deepcopy(start))
    )


def test_guiding_that_cannot_work_is_refused():
    frozen = Net()
    frozen.body.requires_grad_(False)
    for module, data, message in ((frozen, blobs(9), "Unfreeze"), (Net(), blobs(9, classes=(1,)), "two classes")):
        with pytest.raises(UserError, match=message):
            fit(module, methods=[FedEGG(data)], devices=2)
