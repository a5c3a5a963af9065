"""The coordinator and a site, each from its kit and its own file of the experiment."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

from fl_common.errors import UserError, check_count, check_range
from fl_lightning.deploy.kits import Kit
from fl_lightning.deploy.reachability import explain_until_reached
from fl_lightning.deploy.relay_jobs import reaching_sites
from fl_lightning.deploy.supervision import claimed, in_a_thread, running_nvflare
from fl_lightning.executors.local.interrupts import handling
from fl_lightning.executors.remote.disclosure import MIN_SAMPLES
from fl_lightning.executors.remote.links import Links
from fl_lightning.executors.remote.masking_keys import Identity
from fl_lightning.executors.remote.remote_sites import DEADLINE_SECONDS, RemoteSites
from fl_lightning.executors.remote.site_process import serve_site
from fl_lightning.executors.remote.wire import MAX_MESSAGE_MB, Link
from fl_lightning.experiment.apart import load_own_data, site_names
from fl_lightning.experiment.models import build_module
from fl_lightning.experiment.resolve import build_methods
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.training import run_experiment, trainer_for
from fl_lightning.run.folder import check_free
from fl_lightning.trainer import FederatedTrainer

log = logging.getLogger("fl_lightning")
LEAVING_SECONDS = 15  # for a site's last answer


@dataclass(frozen=True)
class Limits:
    """Each party's own. They are no part of the experiment, and so no settings."""

    deadline: float = DEADLINE_SECONDS
    quorum: int | None = None
    min_samples: int = MIN_SAMPLES
    max_message_mb: float = MAX_MESSAGE_MB

    def __post_init__(self) -> None:
        check_count("--min-samples", self.min_samples)
        check_range("--max-message-mb", self.max_message_mb, 0, 4000, exclusive=True)


def as_one_process(settings: Settings) -> Settings:
    """The file may be a simulation's, on many devices. Their number changes no bit."""
    return replace(settings, devices=1, workers_per_device=1, num_nodes=1)


@contextmanager
def ending_on_sigterm() -> Iterator[None]:
    with handling(lambda *_: sys.exit(128 + signal.SIGTERM), signal.SIGTERM):
        yield


def serve(kit: Kit, settings: Settings, limits: Limits, links: Links | None = None) -> FederatedTrainer:
    names, links = site_names(settings), links or Links(limits.max_message_mb)
    if strangers := [name for name in names if name not in kit.sites]:
        raise UserError(
            f"The experiment has the site {strangers[0]}, but the kit in {kit.folder} knows only "
            f"{', '.join(kit.sites)}."
        )
    sites = RemoteSites(names, links, deadline=limits.deadline, quorum=limits.quorum)
    if settings.out:
        check_free(Path(settings.out).expanduser(), settings.resume)
    with ending_on_sigterm(), claimed(kit), reaching_sites(replace(kit, sites=names), links):
        log.info(f"Waiting at {kit.host}:{kit.port} for {', '.join(names)}.")
        return run_experiment(as_one_process(settings), sites)


def join(kit: Kit, settings: Settings, limits: Limits, folder: Path | None = None) -> None:
    """The site's states and its log go into `folder`, which is by default its kit's."""
    with ending_on_sigterm(), claimed(kit), Door(kit) as door:
        take_part(door.opened, kit.name, settings, limits, folder or kit.folder, Identity(kit.private_key, kit.peers))


def take_part(
    connect: Callable[[], Link],
    name: str,
    settings: Settings,
    limits: Limits,
    folder: Path,
    identity: Identity | None = None,
) -> None:
    data, methods = load_own_data(as_one_process(settings), name), build_methods(settings)
    # Every weight comes from the coordinator.
    module = build_module(replace(data.settings, pretrained=False, weights=None), data.inputs)
    agreement = trainer_for(data.settings, module, methods).agreement(module, site_names(settings))
    serve_site(
        connect, name, module, data.clients[name], agreement, folder, inputs=data.inputs.stored(), identity=identity,
        min_samples=limits.min_samples, max_message_mb=limits.max_message_mb, accelerator=settings.accelerator,
    )  # fmt: skip


class Door:
    """A site's link to its NVFlare, which starts when the door is first opened. Each request is a new connection."""

    def __init__(self, kit: Kit) -> None:
        self._kit, self._stack = kit, ExitStack()
        self._listener: Listener | None = None
        self._connection: Any = None

    def __enter__(self) -> "Door":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        with self._stack, suppress(OSError):
            if self._connection and kind in (None, UserError):
                self._connection.poll(LEAVING_SECONDS)  # the relay hangs up once it has passed the answer on
            self._hang_up()

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def opened(self) -> "Door":
        self._hang_up()
        if self._listener is None:
            self._listener = self._stack.enter_context(running_nvflare(self._kit))
            log.info(f"Waiting for the coordinator at {self._kit.host}:{self._kit.port}.")
            self._stack.enter_context(in_a_thread(partial(explain_until_reached, self._kit)))
        return self

    @property
    def readable(self) -> bool:
        return self._connection is None or bool(self._connection.readable)

    def recv_bytes(self, most_bytes: int, /) -> bytes:
        assert self._listener is not None
        self._hang_up()
        self._connection = self._listener.accept()
        return bytes(self._connection.recv_bytes(most_bytes))

    def send_bytes(self, content: bytes, /) -> None:
        self._connection.send_bytes(content)
