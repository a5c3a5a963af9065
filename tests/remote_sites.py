"""Sites in forked processes, to which only bytes travel. The coordinator's process never has their data."""

import logging
import os
import signal
import threading
import traceback
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from fl_lightning import ClientData, FederatedTrainer
from fl_lightning.executors.remote import wire
from fl_lightning.executors.remote.links import Links
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.executors.remote.requests import Answer, Request
from fl_lightning.executors.remote.site_process import serve_site
from support import Net, blobs, fit

SIZES = {"north": 20, "south": 33, "east": 7, "west": 40, "centre": 24}
USUAL = {"rounds": 3, "batch_size": 8, "devices": 1, "accelerator": "cpu", "enable_progress_bar": False}


def data_of(name):
    seed = list(SIZES).index(name)
    return ClientData(blobs(SIZES[name], seed), test=blobs(9, 10 + seed))


class Tapped:
    """The coordinator's end of a link. It keeps the bytes that pass, and lets a test change them."""

    def __init__(self, connection, name, sites):
        self._connection, self._name, self._sites = connection, name, sites

    def __getattr__(self, name):
        return getattr(self._connection, name)

    def send_bytes(self, content):
        self._sites.sent[self._name].append(content)
        if (content := self._changed(content, Request, self._sites.on_request)) is not None:
            self._connection.send_bytes(content)

    def recv_bytes(self, most_bytes):
        self._sites.arrived[self._name].append(content := self._connection.recv_bytes(most_bytes))
        return self._changed(content, Answer, self._sites.on_answer)

    def _changed(self, content, kind, change):
        """`change(site, message)` changes it in place, returns other bytes, or returns False to have it lost."""
        if change is None:
            return content
        result = change(self._name, message := wire.decoded(content, kind))
        return None if result is False else result if isinstance(result, bytes) else wire.encoded(message)


class Federation:
    """Each site listens on a socket in the working folder, and writes what it says into NAME.log."""

    def __init__(self, make_module, make_methods=list, make_data=data_of, names=tuple(SIZES), own=None, **options):
        """`own` has, by site, what differs there: options of the trainer, `make_module`, or `site` for `serve_site`."""
        self.make_module, self.make_methods, self.make_data = make_module, make_methods, make_data
        self.names, self.own, self.options = list(names), own or {}, USUAL | options
        self.on_request = self.on_answer = None
        self.sent, self.arrived = ({name: [] for name in names} for _ in range(2))
        self.processes, self.lines = {}, {}

    def __enter__(self):
        for name in self.names:
            self.start(name)
        return self

    def __exit__(self, *_):
        self._hang_up()
        for name in list(self.processes):
            self.kill(name)

    def start(self, name, *, later=False):
        """With `later`, the process waits for `restart`. It is forked now, while the coordinator is not at work."""
        listener = Listener(address := f"{name}{'-again' * later}.socket", "AF_UNIX")
        if not (child := os.fork()):
            try:
                self._be_site(name, listener)
            except BaseException:
                Path(f"{name}.error").write_text(traceback.format_exc())
            finally:
                os._exit(0)
        self.processes[address.removesuffix(".socket")] = child, listener

    def _be_site(self, name, listener):
        """Its module has other initial weights than the coordinator's."""
        logging.getLogger("fl_lightning").addHandler(logging.FileHandler(f"{name}.log"))
        logging.getLogger("fl_lightning").propagate = False
        own = dict(self.own.get(name, {}))
        module, site = own.pop("make_module", self.make_module)(), own.pop("site", {})
        for parameter in module.parameters():
            if not torch.nn.parameter.is_lazy(parameter):
                parameter.data.mul_(0.9)
        trainer = FederatedTrainer(**self.options | {"methods": self.make_methods()} | own)
        agreement, site = trainer.agreement(module, self.names), {"min_samples": 1, "accelerator": "cpu"} | site
        serve_site(listener.accept, name, module, self.make_data(name), agreement, Path(name), **site)

    def kill(self, name):
        child, listener = self.processes.pop(name)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        listener.close()

    def wait_for(self, name):
        os.waitid(os.P_PID, self.processes[name][0], os.WEXITED | os.WNOWAIT)

    def connect(self, name, process=None):
        self.lines[name] = self.links.attach(name, Tapped(Client(f"{process or name}.socket", "AF_UNIX"), name, self))

    def restart(self, name):
        self.kill(name)
        self.connect(name, f"{name}-again")

    def _hang_up(self):
        for line in self.lines.values():
            line.close()

    @contextmanager
    def linked(self, max_message_mb=1):
        self._hang_up()
        self.links = Links(max_message_mb)
        for name in self.names:
            if name in self.processes:
                self.connect(name)
        patience = threading.Timer(100, self.links.give_up, [AssertionError("The sites do not answer.")])
        patience.start()
        try:
            yield self.links
        finally:
            patience.cancel()

    def fit(self, module=None, test=None, *, resume=False, max_message_mb=1, callbacks=None, **waiting):
        trainer = FederatedTrainer(methods=self.make_methods(), callbacks=callbacks, **self.options)
        with self.linked(max_message_mb) as links:
            trainer.fit(module or self.make_module(), RemoteSites(self.names, links, **waiting), test, resume=resume)
        return trainer

    def answers(self, name):
        return [wire.decoded(content, Answer).content for content in self.arrived[name]]


def simulated(module, methods=(), make_data=data_of, test=None, names=tuple(SIZES), **options):
    return fit(module, {name: make_data(name) for name in names}, test, methods=methods, **options)


def outcome(trainer):
    """Only a simulation knows the clients' labels, from which two columns are estimated."""
    others = ("time/", "clients/accuracy_")
    rows = [{name: repr(row[name]) for name in row if not name.startswith(others)} for row in trainer.history]
    return trainer.summary["weights_sha256"], rows, trainer.client_metrics


def assert_same_bits(make_module, make_methods, make_data=data_of, test=None, own=None, **options):
    test = blobs(30, 99) if test is None else test
    with Federation(make_module, make_methods, make_data, own=own, **options) as sites:
        remote = sites.fit(test=test)
    local = simulated(make_module(), make_methods(), make_data, test, **options)
    assert outcome(remote) == outcome(local)
    return local, sites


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
