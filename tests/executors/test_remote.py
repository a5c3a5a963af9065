"""Each site in a process of its own, which only bytes reach. The server's process never has a client's data."""

import multiprocessing
import os
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Subset

from fl_lightning import ClientData, UserError, testing
from fl_lightning.executors.remote import wire
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.executors.remote.site_process import OWN_MODEL, serve_site
from fl_lightning.methods import AFL, DP, Centralised, Faults, FedEGG, FedFTG, FedProx, Scaffold, built_in
from quick_methods import maker
from support import Net, blobs, fit, flat

SIZES = {"north": 20, "south": 33, "east": 7, "west": 40, "centre": 24}


def data_of(name):
    seed = list(SIZES).index(name)
    return ClientData(blobs(SIZES[name], seed), test=blobs(9, 10 + seed))


class Recorded:
    """The server's end of a pipe, which keeps what has arrived."""

    def __init__(self, pipe):
        self.send_bytes, self._pipe, self.arrived = pipe.send_bytes, pipe, []

    def recv_bytes(self):
        assert self._pipe.poll(100), "the site does not answer"
        self.arrived.append(self._pipe.recv_bytes())
        return self.arrived[-1]


@contextmanager
def sites(make_module, make_methods, make_data=data_of):
    """The data is made after the fork, and each site's module has other initial weights than the server's."""
    pipes, children = {}, []
    for name in SIZES:
        pipes[name], theirs = multiprocessing.Pipe()
        if not (child := os.fork()):
            try:
                for pipe in pipes.values():
                    pipe.close()
                module = make_module()
                for parameter in module.parameters():
                    if not torch.nn.parameter.is_lazy(parameter):
                        parameter.data.mul_(0.9)
                serve_site(theirs, module, make_data(name), Path(name), make_methods(), accelerator="cpu")
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        children.append(child)
    try:
        yield {name: Recorded(pipe) for name, pipe in pipes.items()}
    finally:
        for pipe in pipes.values():
            pipe.close()
        for child in children:
            os.waitpid(child, 0)


def outcome(trainer):
    """Only a simulation knows the clients' labels, from which two columns are estimated."""
    simulated = ("time/", "clients/accuracy_")
    rows = [{name: repr(row[name]) for name in row if not name.startswith(simulated)} for row in trainer.history]
    return trainer.summary["weights_sha256"], rows, trainer.client_metrics


def assert_same_bits(make_module, make_methods, make_data=data_of, test=None, **options):
    test = blobs(30, 99) if test is None else test
    with sites(make_module, make_methods, make_data) as links:
        remote = fit(make_module(), RemoteSites(links), test, methods=make_methods(), **options)
    local = fit(make_module(), {name: make_data(name) for name in SIZES}, test, methods=make_methods(), **options)
    assert outcome(remote) == outcome(local)
    return local, links


def dropping_out():
    return Net(norm=True, dropout=0.2, momentum=0.5)


@pytest.mark.parametrize("name", sorted(built_in().keys() - {"centralised", "dp", "fedftg", "fedexlora"}))
def test_every_method_ends_in_the_bits_of_the_simulation(name):
    def methods():
        return [FedEGG(blobs(40, 7), tau=50, client_samples=8) if name == "fedegg" else maker(name)()]

    cohort = 5 if name in ("krum", "nnm", "trimmedmean") else 4
    local, _ = assert_same_bits(dropping_out, methods, clients_per_round=cohort)
    if Path("north", OWN_MODEL).exists():
        own, simulated = load_file(Path("north", OWN_MODEL)), local.client_model("north").state_dict()
        assert own and all(torch.equal(value, simulated[key]) for key, value in own.items())


def test_a_method_that_needs_the_shape_of_the_inputs():
    def digits(name):
        return Subset(testing._digits().train, range(SIZES[name]))

    testing._network()  # trained once, before the forks
    assert_same_bits(testing._network, lambda: [FedFTG(iterations=1)], digits, digits("west"), rounds=2)


def test_private_runs_differ_from_the_simulation_only_by_their_noise():
    """The noise is drawn from the key and the data's fingerprints, which the sites take one by one."""
    assert_same_bits(Net, lambda: [DP(clip=0.05, noise_multiplier=0)])


def test_the_wide_head_sends_no_samples_features():
    _, links = assert_same_bits(Net, lambda: [AFL(width=16)], rounds=0)
    uploads = [wire._from_tree(wire.tree_from_bytes(content)) for content in links["west"].arrived]
    (gram,) = (own.replies["afl"].summed["wide_gram"] for own in uploads if getattr(own, "replies", None))
    assert not len(gram.rows) and gram.product.shape == (16 + 8 + 3,) * 2


def test_a_frozen_backbone_is_skipped_at_the_sites_too(caplog):
    def head_only():
        (module := Net()).body.requires_grad_(False)
        return module

    assert_same_bits(head_only, list)
    assert caplog.text.count("Only the head trains") == 2


class Hospital(LightningDataModule):
    def __init__(self, name):
        super().__init__()
        self.data = data_of(name)

    def train_dataloader(self):
        return DataLoader(self.data.train, 8, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.data.test, 8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] / len(self.data.train) ** 0.2, batch[1]]


class SetUpBySite(Net):
    def setup(self, stage):
        self.register_buffer("centre", self.trainer.datamodule.data.train.tensors[0].mean(0))
        self.body[0] = torch.nn.LazyLinear(8)

    def forward(self, x):
        return super().forward(x - self.centre)


@pytest.mark.parametrize("methods", [list, lambda: [AFL()]])
def test_sites_with_datamodules_their_own_setup_and_kept_state(methods):
    """The server sets its module up on its own DataModule, as the simulation does on the largest client's."""
    options = {"local_state": "keep", "local_steps": 2}
    assert_same_bits(lambda: SetUpBySite(momentum=0.9), methods, Hospital, Hospital("west"), **options)


def test_a_server_that_cannot_set_the_module_up_says_what_it_needs():
    with (
        sites(SetUpBySite, list, Hospital) as links,
        pytest.raises(UserError, match="LightningDataModule of public data as val="),
    ):
        fit(SetUpBySite(), RemoteSites(links))


def test_no_sample_reaches_the_server():
    def loaders(name):
        return DataLoader(data_of(name).train, 4, shuffle=True)

    _, links = assert_same_bits(dropping_out, lambda: [Scaffold()], loaders)
    arrived = b"".join(links["west"].arrived)
    assert not any(row.numpy().tobytes() in arrived for row in data_of("west").train.tensors[0])


def test_sites_keep_their_states_and_go_on_from_the_checkpoint():
    options = {"methods": [Scaffold()], "clients_per_round": 3, "out": "run", "resume": True}
    for rounds in (2, 5):
        with sites(Net, lambda: [Scaffold()]) as links:
            fit(resumed := Net(), RemoteSites(links), rounds=rounds, **options)
    fit(whole := Net(), {name: data_of(name) for name in SIZES}, rounds=5, **options | {"out": "whole"})
    assert torch.equal(flat(resumed), flat(whole))
    assert not list(Path("run").rglob("client-*")) and 1 <= len(list(Path("west").iterdir())) <= 3


@pytest.mark.parametrize("method", [Centralised(), Faults("label-flip")], ids=lambda method: method.name)
def test_what_only_a_simulation_can_do_is_refused(method):
    with sites(Net, lambda: [method]) as links, pytest.raises(UserError, match="only a simulation"):
        fit(Net(), RemoteSites(links), methods=[method])


def test_a_site_with_other_methods_is_refused():
    with sites(Net, lambda: [FedProx(0.5)]) as links, pytest.raises(UserError, match="Site west has the methods"):
        fit(Net(), RemoteSites(links), methods=[FedProx(0.1)])
