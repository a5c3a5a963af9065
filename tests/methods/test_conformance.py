"""Every built-in method passes the suite that users can import."""

import pytest
import torch

from fl_lightning import testing
from fl_lightning.methods import Method, built_in
from quick_methods import maker

WEIGHTS, CLASSES, FEATURES = 3574, 10, 32
UPLOADS = {
    "afl": {"gram": 8 * FEATURES * (FEATURES + 1) // 2, "cross": 8 * FEATURES * CLASSES, "losses": 8 * 81},
    "fedcl": {"mixture": 8 * 3 * 3, "label_counts": 8 * CLASSES},
    "feddc": {"c_change": 4 * WEIGHTS},
    "feddisco": {"discrepancy": 8},
    "feddistill": {"logits": 4 * CLASSES**2},
    "fedegg": {"log_similarity": 8, "loss": 8},
    "fedftg": {"label_counts": 8 * CLASSES},
    "fedgen": {"label_counts": 8 * CLASSES},
    "fednova": {"steps": 8},
    "powerofchoice": {"loss": 8},
    "qfedavg": {"loss": 8},
    "refit": {"gram": 8 * FEATURES * (FEATURES + 1) // 2, "cross": 8 * FEATURES * CLASSES},
    "scaffold": {"c_change": 4 * WEIGHTS},
}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    for name in ("draw_curves", "draw_partition", "draw_clients"):
        monkeypatch.setattr(f"fl_lightning.run.run_plots.{name}", lambda *_, **__: None)


@pytest.mark.parametrize("check", [check for check in testing.CHECKS if check is not testing.check_uploads])
@pytest.mark.parametrize("name", built_in())
def test_method(name, check):
    check(maker(name))


@pytest.mark.parametrize("name", built_in())
def test_uploads_are_pinned(name):
    testing.check_uploads(maker(name), {f"{name}/{entry}": size for entry, size in UPLOADS.get(name, {}).items()})


class RemembersOnSelf(Method):
    visits = 0

    def adjust_gradients(self, client):
        self.visits += 1
        client.pull_to_start(1 / self.visits)


class ForgetsOnRestart(Method):
    rounds = 0

    def aggregate(self, server):
        self.rounds += 1
        server.update.div_(self.rounds)


class Stands(Method):
    def aggregate(self, server):
        server.update.zero_()


class Decays(Method):
    def aggregate(self, server):
        server.update.sub_(0.01 * torch.ones_like(server.update))


@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (RemembersOnSelf, testing.check_same_bits_on_two_devices),
        (ForgetsOnRestart, testing.check_resumes),
        (Stands, testing.check_learns),
        (Decays, testing.check_awkward_model_and_tiny_clients),
    ],
)
def test_the_suite_catches_faults(faulty, check):
    with pytest.raises(AssertionError):
        check(faulty)
