"""Faults and compression reach every route by which an update leaves a client, or the stack is refused."""

import pytest
import torch
from torch.utils.data import TensorDataset

from fl_lightning import Clock, UserError, testing
from fl_lightning.methods import QSGD, Faults, FedBuff, FedDC, FedDyn, FedGen, Method, Reply, Scaffold, TopK
from quick_methods import maker
from support import Net, blobs, fit, flat, weights_after


class ThroughItsReply(Method):
    def reply(self, client):
        return Reply(individual=client.by_name(client.update))


class OwnMean(Method):
    def combine_uploads(self, server, uploads):
        return torch.stack([upload.change.update for upload in uploads]).mean(0)


@pytest.mark.parametrize("transform", [Faults("ipm", 2, 100.0), Faults("sign-flip", 2), TopK(0.1)])
def test_faults_and_compression_reach_a_users_rule_or_refuse_it(transform):
    expected = weights_after(Net(norm=True), methods=[transform], weighting="uniform", rounds=1)
    torch.testing.assert_close(weights_after(Net(norm=True), methods=[transform, OwnMean()], rounds=1), expected)
    with pytest.raises(UserError, match="would bypass"):
        fit(Net(), methods=[transform, ThroughItsReply()])


class KeepsNothing(Method):
    order = -50

    def compress(self, vector, memory, generator):
        return vector.zero_(), 3


@pytest.mark.parametrize("name", ["feddyn", "feddc", "scaffold"])
def test_nothing_gets_past_a_compressor_that_sends_nothing(name):
    trainer = fit(module := Net(), methods=[KeepsNothing(), maker(name)()])
    assert torch.equal(flat(module), flat(Net()))
    assert trainer.history[-1]["comm/bytes_up"] == 4 * (3 if name == "feddyn" else 6)


@pytest.mark.parametrize("transform", [KeepsNothing(), Faults("sign-flip", 5)])
@pytest.mark.parametrize("name", ["fedcl", "fedftg", "fedgen"])
def test_the_server_reads_clients_models_off_what_was_sent(name, transform):
    class Compares(type(maker(name)())):
        def revise_uploads(self, server, uploads):
            for upload, visit in zip(uploads, server.visits, strict=True):
                weights = server.weights() + upload.change.update
                parts = server.by_name(weights)
                head = torch.cat([parts["head.weight"], parts["head.bias"][:, None]], 1)
                expected = {"weights": weights, "head": head}
                compared.extend(visit.sent[key].equal(expected[key]) for key in visit.sent.keys() & expected.keys())

    compared = []
    trainer, _ = testing._fit([transform, Compares(**maker(name).keywords)], rounds=1)
    assert len(compared) >= 5 and all(compared)
    assert not {key.partition("/")[2] for key in trainer.summary["upload_bytes"]} & {"weights", "head"}


@pytest.mark.parametrize("method", [FedGen(), FedDyn(), Scaffold()])
def test_an_attack_that_cannot_reach_a_reply_is_refused(method):
    with pytest.raises(UserError, match=f"Faults and {type(method).__name__} cannot be stacked"):
        fit(Net(), methods=[Faults("ipm"), method])


def test_a_users_exact_entry_from_the_model_is_counted_in_full():
    class Exact(Method):
        def reply(self, client):
            return Reply(summed={"update": client.update}, from_model=("update",))

        def aggregate(self, server):
            assert server.summed["update"].any()

    assert fit(Net(), [blobs(8)], methods=[KeepsNothing(), Exact()]).history[-1]["comm/bytes_up"] == 3 + 4 * 83


class Bowl(Net):
    """Each sample has a curvature and an optimum for each weight."""

    def __init__(self):
        super().__init__()
        self.body = self.head = None
        self.weight = torch.nn.Parameter(torch.zeros(10))

    def training_step(self, batch, batch_idx):
        return (batch[0] * (self.weight - batch[1]).square()).sum() / 2


@pytest.mark.parametrize(
    ("method", "compressor"), [(Scaffold(), QSGD(2)), (FedDyn(0.5), QSGD(2)), (FedDC(0.5), TopK(0.3))]
)
def test_drift_is_still_corrected_under_compression(method, compressor):
    generator = torch.Generator().manual_seed(0)
    curvature, optima = 0.2 + torch.rand(4, 1, 10, generator=generator), torch.randn(4, 1, 10, generator=generator)
    clients, best = list(map(TensorDataset, curvature, optima)), (curvature * optima).sum(0)[0] / curvature.sum(0)[0]
    found = weights_after(Bowl(), clients, rounds=50, local_steps=4, methods=[method, compressor])
    assert (found - best).norm() < 0.005  # FedAvg's fixed point is at a distance of 0.04


def test_the_clock_knows_the_size_of_a_users_compressor():
    trainer = fit(Net(), rounds=1, local_steps=1, methods=[KeepsNothing(), FedBuff()], clock=Clock(bytes_per_second=1))
    assert trainer.history[0]["clock/seconds"] == 1 + 4 * 83 + 3


def test_a_compressors_mistakes_are_named():
    class Forgets(Method):
        def compress(self, vector, memory, generator):
            return vector

    class Halves(Method):
        order = -50

        def transform_upload(self, client, upload):
            upload.change.update /= 2

    with pytest.raises(UserError, match="and its size in bytes"):
        fit(Net(), methods=[Forgets()])
    with pytest.raises(UserError, match="have the same order"):
        fit(Net(), methods=[Halves(), TopK()])
