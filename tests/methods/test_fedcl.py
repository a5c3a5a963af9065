import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import lambertw
from sklearn.mixture import GaussianMixture

from fl_callbacks import curriculum_loss
from fl_callbacks.maths.curriculum import fit_mixture, lambert_w, sample_mixture
from fl_lightning.methods import FedCL, Method, fedcl
from support import Net, blobs, federation, fit, flat, weights_after


def test_lambert_agrees_with_scipy():
    x = np.concatenate(
        [-1 / np.e + np.logspace(-15, 0, 200), np.linspace(-0.36, 3, 200), np.logspace(-30, 30, 100), [0]]
    )
    np.testing.assert_allclose(lambert_w(torch.from_numpy(x)), lambertw(x).real, rtol=1e-9, atol=1e-8)
    assert lambert_w(torch.tensor([-1 / math.e, -5], dtype=torch.float64)).tolist() == pytest.approx([-1, -1], abs=1e-7)


@pytest.mark.parametrize(("classes", "lam"), [(10, 1.0), (100, 0.25)])
def test_loss_and_gradient_follow_the_equations(classes, lam):
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(200, classes, generator=generator, dtype=torch.float64)).requires_grad_()
    labels = torch.cat([logits[:50].argmax(1), torch.randint(classes, (150,), generator=generator)])
    plain = F.cross_entropy(logits, labels, reduction="none")
    excess = plain.detach().numpy() - math.log(classes)
    clipped = excess / lam <= -2 / np.e
    sigma = np.where(clipped, np.e, np.exp(-lambertw(excess / lam / 2).real))
    loss = curriculum_loss(logits, labels)
    assert clipped.any() and loss.item() == pytest.approx((excess * sigma + lam * np.log(sigma) ** 2).mean())
    torch.testing.assert_close(
        *(torch.autograd.grad(v, logits)[0] for v in (loss, (torch.from_numpy(sigma) * plain).mean()))
    )


def test_mixture_fits_as_well_as_scikit_learns():
    torch.manual_seed(0)
    truth = torch.tensor([[0.5, 0.3, 0.2], [-5, -1, 2], [0.1, 0.3, 0.2]], dtype=torch.float64)
    scores = sample_mixture(truth, 5000)
    reference = GaussianMixture(3, random_state=0).fit(scores.view(-1, 1))
    torch.testing.assert_close(fit_mixture(scores), truth, atol=0.05, rtol=0)
    np.testing.assert_allclose(fit_mixture(scores)[1], np.sort(reference.means_.ravel()), atol=0.01)


@pytest.mark.parametrize(("scores", "components"), [([1.0], 1), ([2.0] * 9, 1), ([1.0, 2, 3], 1), ([1.0, 2, 8, 9], 2)])
def test_few_distinct_scores_get_fewer_components(scores, components):
    mixture = fit_mixture(torch.tensor(scores))
    assert mixture.shape == (3, components) and (mixture[2] >= 1e-4).all()


class Spy(Method):
    """Keeps each client's latest model, and checks the mean against them."""

    order = 99

    def reply(self, client):
        return fedcl.Reply(individual={"weights": client.weights()})

    def refine(self, server):
        latest = self.state.setdefault("latest", {})
        latest |= {visit.client: visit.sent["weights"] for visit in server.visits}
        self.state.setdefault("cohorts", []).append([visit.client for visit in server.visits])
        torch.testing.assert_close(
            server.weights(), sum(server.sizes[c] * w for c, w in latest.items()) / sum(server.sizes)
        )


def test_a_scripted_federation_freezes_thaws_and_changes_phase(monkeypatch):
    # Three clients, told apart by size, and the one difficulty that each reports on its successive visits.
    script = {10: [1, 1, 9, 9], 11: [5, 0.5, 5, 5, 5, 5, 5], 12: [9, 9, 0.1, 3, 3, 3, 3]}
    monkeypatch.setattr(
        fedcl, "fit_mixture", lambda scores, _: torch.tensor([[1.0], [script[len(scores)].pop(0)], [0.0]])
    )
    method = FedCL(generator=False, thresholds=(0.3, 0.2), phase_rounds=3)
    history = fit(Net(), federation((10, 11, 12)), rounds=7, methods=[method, spy := Spy()]).history
    # The threshold is the 10th, then the 7th, of 33 values: always the easiest client's.
    assert [row.get("fedcl/threshold") for row in history] == pytest.approx([1, 0.5, 0.1, 1, 1, 1, None])
    assert spy.state["cohorts"] == [[0, 1, 2], [1, 2], [2], [0, 1, 2], [1, 2], [1, 2], [0, 1, 2]]
    assert [row["fedcl/frozen"] for row in history] == [1, 2, 3, 1, 1, 1, 0]
    assert [row["fedcl/phase"] for row in history] == [1, 1, 1, 2, 2, 2, 3]
    assert [[row["round"] for row in history if row.get(f"fedcl/ended_by_{why}")] for why in ("share", "cap")] == [
        [3],
        [6],
    ]


def test_it_can_stop_after_the_last_phase_and_draws_its_figures(tmp_path):
    method = FedCL(thresholds=(0.2,), phase_rounds=2, stop_after_phases=True, generator_steps=2)
    assert fit(Net(), rounds=9, methods=[method], out="run").summary["rounds"] == 2
    assert {"fedcl_difficulty.png", "fedcl_frozen.png"} <= {path.name for path in (tmp_path / "run/figures").iterdir()}


def test_the_curriculum_replaces_the_modules_loss():
    data, expected = blobs(20), Net()
    curriculum_loss(expected(data.tensors[0]), data.tensors[1]).backward()
    expected.configure_optimizers().step()
    torch.testing.assert_close(
        weights_after(clients=[data], rounds=1, batch_size=20, methods=[FedCL(generator=False)]), flat(expected)
    )


def test_the_generator_learns_and_is_used_from_round_two():
    def run(rounds, generator):
        module = Net()
        return fit(module, rounds=rounds, methods=[FedCL(False, generator, False, generator_lr=0.003)]).history, flat(
            module
        )

    assert torch.equal(run(1, True)[1], run(1, False)[1])
    history, weights = run(3, True)
    assert not torch.equal(weights, run(3, False)[1]) and history[-1]["fedcl/generator_loss"] < math.log(3)


def test_nothing_that_a_client_sends_grows_with_its_samples():
    class Records(FedCL):
        def refine(self, server):
            self.sent = [{name: tuple(value.shape) for name, value in visit.sent.items()} for visit in server.visits]

    fit(Net(), federation((30, 300)), rounds=1, methods=[method := Records()])
    assert (
        method.sent
        == [{"mixture": (3, 3), "label_counts": (3,), "head": (3, 9), "weights": (83,), "statistics": (0,)}] * 2
    )


def test_the_kl_term_is_fedgens():
    """The generator here ignores its noise and the difficulty, and gives each label's own unit vector."""
    head, labels = torch.nn.Linear(3, 3), torch.tensor([2, 0, 0, 1])
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    message = {"hidden_weight": F.pad(torch.eye(3), (2, 1)), "output_weight": torch.eye(3), "prior": torch.ones(3)}
    message |= {"hidden_bias": torch.zeros(3), "output_bias": torch.zeros(3), "pool": torch.arange(5.0)}
    client = SimpleNamespace(message=message, head=head, round=3, generator=torch.Generator())
    step = SimpleNamespace(batch=[None, labels], logits=logits)
    term = FedCL(curriculum=False, alpha=0, kl=10, decay=0.5).loss(client, step)
    target = head(torch.eye(3)[labels]).softmax(1)
    torch.testing.assert_close(term, 10 * 0.25 * (target * (target.log() - logits.log_softmax(1))).sum(1).mean())
