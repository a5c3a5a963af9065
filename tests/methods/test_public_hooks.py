"""The four methods that show the public hooks, and what those hooks promise a user's own."""

from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from fl_lightning import UserError
from fl_lightning.methods import (
    DP,
    Change,
    DiLoCo,
    Method,
    PowerOfChoice,
    QFedAvg,
    Upload,
)
from support import Net, blobs, federation, fit, flat, weights_after

MODEL_BYTES = 4 * 83


class Watch(Method):
    order = 5

    def __init__(self):
        self.cohorts, self.updates = [], []

    def aggregate(self, server):
        self.cohorts.append([visit.client for visit in server.visits])
        self.updates.append(server.update.clone())


def losses_of(module, clients):
    return [float(F.cross_entropy(module(own.tensors[0]), own.tensors[1]).detach()) for own in clients]


def test_power_of_choice_trains_the_worst_of_its_candidates_and_counts_their_downloads():
    clients = federation([10] * 8)
    ranked = torch.tensor(losses_of(Net(), clients)).argsort(descending=True).tolist()
    for candidates, allowed in ((8, ranked[:2]), (5, ranked[:5])):
        watch = Watch()
        trainer = fit(Net(lr=0), clients, rounds=8, clients_per_round=2, methods=[PowerOfChoice(candidates), watch])
        assert {client for cohort in watch.cohorts for client in cohort} <= set(allowed)
        assert trainer.summary["traffic"]["down"] == 8 * candidates * MODEL_BYTES


def test_with_as_many_candidates_as_the_cohort_it_samples_by_size():
    watch = Watch()
    fit(Net(), federation([2, 18]), rounds=100, local_steps=1, clients_per_round=1, methods=[PowerOfChoice(1), watch])
    assert 82 <= watch.cohorts.count([1]) <= 97


def test_q_fedavg_by_hand():
    visits = [SimpleNamespace(sent={"loss": torch.tensor(loss, dtype=torch.float64)}) for loss in (1.0, 2.0)]
    uploads = [Upload(client, Change(torch.tensor([change]))) for client, change in enumerate((-0.1, 0.1))]
    assert float(QFedAvg(1).combine_uploads(SimpleNamespace(visits=visits, lr=0.1), uploads)) == pytest.approx(1 / 32)
    torch.testing.assert_close(weights_after(methods=[QFedAvg(0)]), weights_after(weighting="uniform"))
    assert weights_after(methods=[QFedAvg(500)]).isfinite().all()


def test_dilocos_outer_step_is_torchs_nesterov():
    module, watch, outer = Net(), Watch(), flat(Net()).requires_grad_()
    fit(module, rounds=4, methods=[DiLoCo(), watch])
    optimizer = torch.optim.SGD([outer], lr=0.7, momentum=0.9, nesterov=True)
    for update in watch.updates:
        outer.grad = -update
        optimizer.step()
    torch.testing.assert_close(flat(module), outer.detach())


def test_dilocos_first_move_is_1_33_times_the_mean_and_leaves_buffers_at_theirs():
    outer, plain, start = Net(norm=True), Net(norm=True), flat(Net(norm=True))
    fit(outer, rounds=1, methods=[DiLoCo()]), fit(plain, rounds=1, local_state="keep")
    torch.testing.assert_close(flat(outer) - start, 1.33 * (flat(plain) - start))
    assert torch.equal(outer.body[1].running_var, plain.body[1].running_var)


def test_one_diloco_worker_without_an_outer_step_is_unbroken_adamw():
    class WithAdamW(Net):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    loader, stock = DataLoader(blobs(24), 8), WithAdamW()
    L.Trainer(max_epochs=3, barebones=True, accelerator="cpu").fit(stock, loader)
    torch.testing.assert_close(weights_after(WithAdamW(), [loader], methods=[DiLoCo(1, 0)]), flat(stock))


def test_each_client_gets_its_own_message_and_pays_for_it():
    class Addressed(Method):
        def broadcast(self, server):
            return lambda client: {"own": torch.full([client + 1], float(client))}

        def reply(self, client):
            assert client.message["own"].tolist() == [client.id] * (client.id + 1)

    trainer = fit(Net(), rounds=1, methods=[Addressed()], devices=2)
    assert trainer.summary["traffic"]["down"] == 4 * MODEL_BYTES + 4 * (1 + 2 + 3 + 4)
    del Addressed.reply
    with pytest.raises(UserError, match="a different message"):
        fit(Net(), methods=[Addressed(), DP(noise_multiplier=1.0)])
