"""Each baseline against an identity or numbers worked by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch.utils.data import TensorDataset

from fl_lightning import UserError, testing
from fl_lightning import methods as m
from fl_lightning.methods import fedftg, fedntd, generators, moon
from support import Net, blobs, federation, fit, flat, weights_after

A, E, SIZES, STEPS = (1, 2, 4, 0.5), (0, 1, -2, 5), (10, 20, 30, 40), (2, 5, 3, 8)


class Quadratic(LightningModule):
    """Client i has the loss A_i (w - E_i)^2 / 2, and stops after its own number of steps."""

    taken = 0

    def __init__(self, lr=0.05, momentum=0.0):
        super().__init__()
        self.w, self.lr, self.momentum = torch.nn.Parameter(torch.zeros((), dtype=torch.float64)), lr, momentum

    def training_step(self, batch, batch_idx):
        self.taken += 1
        return batch[0][0, 0] * (self.w - batch[0][0, 1]) ** 2 / 2 if self.taken <= batch[0][0, 2] else None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=self.momentum)


class StoppedByAHook(Quadratic):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.global_step >= batch[0][0, 2] else None


def solve(methods, rounds, curvatures=A, sizes=SIZES, module=None, **options):
    module = module or Quadratic()
    clients = [
        TensorDataset(torch.tensor([row[:3]] * row[3], dtype=torch.float64))
        for row in zip(curvatures, E, STEPS, sizes, strict=True)
    ]
    fit(module, clients, methods=methods, rounds=rounds, local_steps=8, batch_size=40, **options)
    return module.w.item()


@pytest.mark.parametrize("cohort", [4, 2])
@pytest.mark.parametrize(("method", "turns"), [(m.Scaffold(), 75), (m.FedDyn(0.5), 300), (m.FedDC(0.5), 100)])
def test_drift_corrections_reach_the_optimum(method, turns, cohort):
    assert solve([method], turns * 4 // cohort, clients_per_round=cohort) == pytest.approx(-10 / 19, abs=1e-8)


def test_fedavg_stalls_beside_it():
    assert solve([], 100) == pytest.approx(0.5003, abs=1e-4)


def test_scaffold_converges_under_momentum():
    assert solve([m.Scaffold()], 150, module=Quadratic(0.01, 0.9)) == pytest.approx(-10 / 19, abs=1e-6)


@pytest.mark.parametrize("nova", [True, False])
def test_fednovas_limit(nova):
    weights = [n * (1 - 0.95**k) / (k if nova else 1) for n, k in zip(SIZES, STEPS, strict=True)]
    expected = sum(w * e for w, e in zip(weights, E, strict=True)) / sum(weights)
    assert solve([m.FedNova()] * nova, 100, curvatures=(1, 1, 1, 1)) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("kind", [Quadratic, StoppedByAHook])
@pytest.mark.parametrize(("mu", "rho"), [(2.0, 0.0), (0.0, 0.9)])
def test_fednovas_step_counts_under_a_pull_or_momentum(mu, rho, kind):
    mean = effective = 0
    for a, e, n, k in zip(A, E, SIZES, STEPS, strict=True):
        w = velocity = 0
        for _ in range(k):
            velocity = rho * velocity + a * (w - e) + mu * w
            w -= 0.05 * velocity
        count = (1 - (1 - 0.05 * mu) ** k) / (0.05 * mu) if mu else (k - rho * (1 - rho**k) / (1 - rho)) / (1 - rho)
        mean, effective = mean + n / 100 * w / count, effective + n / 100 * (k if mu else count)
    assert solve([m.FedNova(), m.FedProx(mu)], 1, module=kind(momentum=rho)) == pytest.approx(effective * mean)


def test_feddyns_first_round_goes_twice_as_far_as_fedprox():
    equal = {"rounds": 1, "sizes": (10,) * 4}
    assert solve([m.FedDyn(0.5)], **equal) == pytest.approx(2 * solve([m.FedProx(0.5)], **equal))
    assert solve([m.FedDC(0.5)], **equal) == pytest.approx(solve([m.FedDyn(0.5)], **equal))


@pytest.mark.parametrize("method", [m.Scaffold(), m.FedDyn(), m.FedDC()], ids=lambda method: method.name)
def test_the_servers_state_is_the_mean_of_the_clients(method, tmp_path):
    from fl_common.files import load_tree

    fit(Net(), methods=[method], rounds=5, clients_per_round=2, out="run", devices=2)
    states = {
        int(path.name[7]): load_tree(path)[method.name] for path in (tmp_path / "run/checkpoint/clients").iterdir()
    }
    for name, total in method.state.items():
        shares = [0.2, 0.33, 0.07, 0.4] if name == "c" else [0.25] * 4
        torch.testing.assert_close(total, sum(shares[client] * state[name.lower()] for client, state in states.items()))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (m.FedAvg(), {}),
        (m.FedProx(0), {}),
        (m.FedProx(5), {"local_steps": 1}),
        (m.Scaffold(), {"rounds": 1}),
        (m.MOON(0), {}),
        (m.MOON(5), {"rounds": 1}),
        (m.FedNTD(0), {}),
        (m.FedDistill(0), {}),
        (m.FedGen(0, 0, generator_steps=2), {}),
        (m.FedAvgM(0), {}),
        (m.FedCL(False, False, False), {}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_exactly_fedavg_in_the_limit(method, options):
    assert torch.equal(
        weights_after(Net(dropout=0.2), methods=[method], **options), weights_after(Net(dropout=0.2), **options)
    )


@pytest.mark.parametrize("method", [m.FedNova(), m.FedDisco(0, 0)], ids=lambda method: method.name)
def test_fedavg_up_to_rounding(method):
    torch.testing.assert_close(weights_after(methods=[method], local_steps=3), weights_after(local_steps=3))


@pytest.mark.parametrize(
    "name", ["fedprox", "scaffold", "fednova", "moon", "fedntd", "feddisco", "feddistill", "fedgen", "fedavgm"]
)
def test_the_defaults_have_an_effect(name):
    assert (weights_after(methods=[m.built_in()[name]()]) - weights_after()).abs().max() > 1e-5


def test_one_full_batch_step_is_gradient_descent_and_so_is_centralised():
    clients, expected = federation(), Net()
    x, y = (torch.cat(column) for column in zip(*(client.tensors for client in clients), strict=True))
    F.cross_entropy(expected(x), y).backward()
    expected.configure_optimizers().step()
    for methods in ([], [m.Centralised()]):
        torch.testing.assert_close(weights_after(methods=methods, rounds=1, batch_size=100), flat(expected))


@pytest.mark.parametrize(
    "method", [m.FedAvgM(0.9, 0.5), m.FedAdam(0.1), m.FedYogi(0.1)], ids=lambda method: method.name
)
def test_server_optimisers_by_hand(method):
    x, u, v = 0.0, 0.0, 1e-6
    for _ in range(4):
        d = sum(n / 100 * (e - x) * (1 - (1 - 0.05 * a) ** k) for a, e, n, k in zip(A, E, SIZES, STEPS, strict=True))
        u = 0.9 * u + (d if method.name == "fedavgm" else 0.1 * d)
        v = 0.99 * v + 0.01 * d**2 if method.name == "fedadam" else v - 0.01 * d**2 * math.copysign(1, v - d**2)
        x += 0.5 * u if method.name == "fedavgm" else 0.1 * u / (math.sqrt(v) + 1e-3)
    assert solve([method], 4) == pytest.approx(x, abs=1e-12)


class Weights(m.Method):
    def aggregate(self, server):
        self.state["weights"] = [visit.weight for visit in server.visits]


def test_feddiscos_weights_by_hand():
    clients = [TensorDataset(torch.zeros(len(y), 6), torch.tensor(y)) for y in ([0, 1, 2], [0] * 9)]
    fit(Net(), clients, rounds=1, methods=[m.FedDisco(), seen := Weights()])
    # Shares 1/4 and 3/4; all the discrepancy is the second's: 0.25 + 0.1 and 0.75 - 0.5 + 0.1.
    assert seen.state["weights"] == pytest.approx([0.5, 0.5])


def test_moon_says_that_it_is_fedavg_on_a_frozen_backbone(caplog):
    weights_after(methods=[m.MOON()])
    assert "no effect" not in caplog.text
    with_moon, without = Net(), Net()
    for module in (with_moon, without):
        module.body.requires_grad_(False)
    assert torch.equal(weights_after(with_moon, methods=[m.MOON(5)]), weights_after(without))
    assert "has no effect while those are frozen" in caplog.text


def test_moons_term_vanishes_when_both_models_agree():
    features, other = torch.randn(5, 4, requires_grad=True), torch.randn(5, 4)
    (loss := moon.contrast(features, other, other, 0.5)).backward()
    assert loss.item() == pytest.approx(math.log(2)) and features.grad.abs().max() < 1e-7
    assert moon.contrast(other, other, -other, 0.5).item() == pytest.approx(math.log(1 + math.exp(-4)))


def test_fedntd_leaves_the_true_class_out():
    logits = torch.tensor([[0.0, 7.0, 0.0]], requires_grad=True)
    (
        loss := fedntd.not_true_divergence(logits, torch.tensor([[math.log(3), -5.0, 0.0]]), torch.tensor([1]), 1.0)
    ).backward()
    assert loss.item() == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5)) and logits.grad[0, 1] == 0
    assert fedntd.not_true_divergence(torch.randn(4, 2), torch.randn(4, 2), torch.tensor([0, 1, 1, 0]), 2.0) == 0


def test_feddistills_table_by_hand():
    module, data = Net(lr=0), blobs(9, classes=(1,))
    fit(module, [data, blobs(4, classes=(0,))], rounds=1, methods=[method := m.FedDistill()])
    torch.testing.assert_close(method.state["logits"][1], module(data.tensors[0]).sum(0).detach() / 10 / 2)
    assert not method.state["logits"][2].any()  # nobody holds this class, so its target is uniform


def test_generator_losses_by_hand():
    weights = generators.class_weights(torch.tensor([[3, 0], [1, 0]]))
    assert weights.tolist() == [[0.75, 0], [0.25, 0]]
    logits = torch.tensor([[[0.0, 0.0]] * 2, [[math.log(3), 0.0]] * 2])
    expected = (0.75 * math.log(2) + 0.25 * math.log(4 / 3)) / 2
    assert generators.teachers_loss(logits, torch.tensor([0, 1]), weights).item() == pytest.approx(expected)
    outputs, noise = torch.tensor([[0.0, 0.0], [1.0, 3.0]]), torch.tensor([[0.0], [3.0]])
    assert generators.diversity_loss(outputs, noise).item() == pytest.approx(math.exp(-2 * 9 * 2 / 4))
    assert fedftg.disagreement(logits[1], logits[1], torch.ones(2)) == 0


def test_fedgens_generated_labels_train_only_the_head():
    options = {"rounds": 2, "local_steps": 1}
    fit(with_it := Net(), methods=[m.FedGen(10, 0, generator_steps=2)], **options)
    fit(without := Net(), **options)
    assert torch.equal(flat(with_it.body), flat(without.body)) and not torch.equal(
        flat(with_it.head), flat(without.head)
    )


def test_fedftg_changes_weights_but_no_statistics():
    plain, idle, active = (testing._fit(methods, rounds=1)[1] for methods in ([], [m.FedFTG(0)], [m.FedFTG(1)]))
    assert torch.equal(flat(plain), flat(idle)) and not torch.equal(flat(plain), flat(active))
    assert torch.equal(plain.norm.running_mean, active.norm.running_mean)


def test_stacks_do_not_depend_on_the_order_of_listing():
    def stack():
        return [m.FedAdam(), m.FedDyn(), m.FedDisco(), m.FedEGG(blobs(20), tau=9)]

    assert torch.equal(weights_after(methods=stack()), weights_after(methods=stack()[::-1]))


@pytest.mark.parametrize(
    "pair", [(m.Scaffold, m.FedDC), (m.FedAdam, m.FedAvgM), (m.FedNova, m.FedDyn), (m.FedGen, m.FedCL)]
)
def test_pairs_that_cannot_work_are_refused_by_name(pair):
    with pytest.raises(UserError, match=f"{pair[0].__name__} and {pair[1].__name__} cannot be stacked: each"):
        fit(Net(), methods=[kind() for kind in pair])
