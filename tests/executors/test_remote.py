"""Each site in a process of its own, which only bytes reach. The server's process never has a client's data."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import Subset

from fl_lightning import UserError, testing
from fl_lightning.core.messages import Upload
from fl_lightning.executors.remote.site_work import OWN_MODEL
from fl_lightning.methods import AFL, DP, Centralised, Faults, FedEGG, FedFTG, Scaffold, built_in
from quick_methods import maker
from remote_sites import SIZES, Federation, Hospital, SetUpBySite, assert_same_bits, simulated
from support import Net, blobs, flat

NEED_THREE = ("faults", "fedbuff", "geometricmedian", "median")


def dropping_out():
    return Net(norm=True, dropout=0.2, momentum=0.5)


@pytest.mark.parametrize(
    "name", sorted(built_in().keys() - {"secureaggregation", "centralised", "dp", "fedftg", "fedexlora"})
)
def test_every_method_ends_in_the_bits_of_the_simulation(name):
    def methods():
        return [FedEGG(blobs(40, 7), tau=50, client_samples=8) if name == "fedegg" else maker(name)()]

    count, cohort = (5, 5) if name in ("krum", "nnm", "trimmedmean") else (4, 3) if name in NEED_THREE else (3, 2)
    local, _ = assert_same_bits(dropping_out, methods, names=list(SIZES)[:count], clients_per_round=cohort)
    for file in Path("north").glob(f"run-*/{OWN_MODEL}"):
        own, expected = load_file(file), local.client_model("north").state_dict()
        assert own and all(torch.equal(value, expected[key]) for key, value in own.items())


def test_a_method_that_needs_the_shape_of_the_inputs():
    def digits(name):
        return Subset(testing._digits().train, range(SIZES[name]))

    testing._network()  # trained once, before the forks
    assert_same_bits(testing._network, lambda: [FedFTG(iterations=1)], digits, digits("west"), rounds=2)


def test_private_runs_differ_from_the_simulation_only_by_their_noise():
    """The noise is drawn from the key and the data's fingerprints, which the sites take one by one."""
    _, sites = assert_same_bits(Net, lambda: [DP(clip=0.05, noise_multiplier=0)])
    uploads = [own for own in sites.answers("west") if hasattr(own, "loss")]
    assert len(uploads) == 3 and all(math.isnan(own.loss) and not (own.drift or own.logged) for own in uploads)


def test_the_wide_head_sends_no_samples_features():
    _, sites = assert_same_bits(Net, lambda: [AFL(width=16)], rounds=0)
    (gram,) = (own.replies["afl"].summed["wide_gram"] for own in sites.answers("west") if getattr(own, "replies", None))
    assert not len(gram.rows) and gram.product.shape == (16 + 8 + 3,) * 2


def test_a_frozen_backbone_is_skipped_at_the_sites_too(caplog):
    def head_only():
        (module := Net()).body.requires_grad_(False)
        return module

    assert_same_bits(head_only, list)
    assert caplog.text.count("Only the head trains") == 2


def test_what_setup_computes_from_a_sites_data_does_not_leave_without_masks():
    with Federation(SetUpBySite, list, Hospital) as sites, pytest.raises(UserError, match="setup fills centre"):
        sites.fit(test=Hospital("west"))


def test_a_cycled_momentum_may_differ_between_sites():
    class Cycles(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    assert_same_bits(Cycles, list, local_state="reset", batch_size=8)


def test_a_server_that_cannot_set_the_module_up_says_what_it_needs():
    with (
        Federation(SetUpBySite, list, Hospital) as sites,
        pytest.raises(UserError, match="LightningDataModule of public data as val="),
    ):
        sites.fit()


def test_local_work_and_rates_that_change_by_site_and_round():
    def steps(site, number):
        return len(site) + number

    assert_same_bits(Net, list, local_steps=steps, lr_schedule=lambda number: 0.5**number, eval_train_fraction=0.5)


def test_sites_keep_their_states_and_go_on_from_the_checkpoint():
    options = {"clients_per_round": 3, "out": "run"}
    for rounds in (2, 5):
        with Federation(Net, lambda: [Scaffold()], rounds=rounds, **options) as sites:
            sites.fit(resumed := Net(), resume=True)
    simulated(whole := Net(), [Scaffold()], rounds=5, clients_per_round=3)
    assert torch.equal(flat(resumed), flat(whole))
    assert not list(Path("run").rglob("client-*")) and 1 <= len(list(Path("west").glob("run-*/*"))) <= 3
    with pytest.raises(UserError, match="as a simulation, since the clients' states are at its sites"):
        simulated(Net(), [Scaffold()], rounds=6, resume=True, allow_changes=True, **options)


@pytest.mark.parametrize("method", [Centralised(), Faults("label-flip")], ids=lambda method: method.name)
def test_what_only_a_simulation_can_do_is_refused(method):
    with pytest.raises(UserError, match="only a simulation"):
        Federation(Net, lambda: [method]).fit()


def test_a_queue_of_features_does_not_leave_a_site():
    class Remembers(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(2, 6))

        def training_step(self, batch, batch_idx):
            self.queue[0] = batch[0][0]
            return super().training_step(batch, batch_idx)

    with Federation(Remembers, list) as sites:
        with pytest.raises(UserError, match="raised an error"):
            sites.fit()
        assert not any(isinstance(answer, Upload) for answer in sites.answers("north"))
