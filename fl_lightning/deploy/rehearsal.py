"""A whole deployment on this machine's loopback: real keys, real NVFlare, and a process for each party."""

import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from fl_common.errors import UserError
from fl_lightning.deploy import kits
from fl_lightning.deploy.parties import LEAVING_SECONDS, Limits, ending_on_sigterm, join, serve
from fl_lightning.deploy.supervision import in_a_thread
from fl_lightning.executors.local.children import tied_to
from fl_lightning.executors.remote.links import Links
from fl_lightning.experiment.apart import site_names
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.training import choose_out
from fl_lightning.run.folder import check_free

log = logging.getLogger("fl_lightning")


def rehearse(settings: Settings, limits: Limits) -> None:
    """The keys last as long as the rehearsal. The sites' folders lie beside the run's, since a resume needs them."""
    kits.check_site_names(names := site_names(settings))
    check_free(out := choose_out(settings), settings.resume)
    settings, homes = replace(settings, out=str(out)), out.absolute().with_name(f"{out.absolute().name}-sites")
    with ExitStack() as stack:
        stack.enter_context(ending_on_sigterm())
        study = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fl_lightning-")))
        coordinator = kits.make_coordinator(study / kits.COORDINATOR, "localhost", _free_port(), names)
        sites, links = dict[str, BaseProcess](), Links(limits.max_message_mb)
        for name, kit in zip(names, kits.make_sites(coordinator, study), strict=True):
            arguments = kit, settings, limits, homes / name, os.getpid()
            sites[name] = multiprocessing.get_context("fork").Process(target=_be_site, args=arguments)
            sites[name].start()
            stack.callback(_end, sites[name])
        with in_a_thread(partial(_watch, sites, links)):
            serve(coordinator, settings, limits, links)
        for site in sites.values():
            site.join(LEAVING_SECONDS)
    log.info(f"What each site kept, and the log of what it sent, are in {homes}")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _be_site(kit: kits.Kit, settings: Settings, limits: Limits, folder: Path, starter: int) -> None:
    def with_name(record: logging.LogRecord) -> bool:
        record.msg = f"[{kit.name}] {record.msg}"
        return True

    log.addFilter(with_name)
    try:
        with tied_to(starter):
            join(kit, settings, limits, folder)
    except UserError as error:
        log.error(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _watch(sites: Mapping[str, BaseProcess], links: Links, stop: threading.Event) -> None:
    """Nobody will start a site again, so the coordinator must not wait for it."""
    while not stop.wait(0.5):
        if ended := [name for name, site in sites.items() if site.exitcode]:
            links.give_up(UserError(f"The site {ended[0]} has stopped, so the rehearsal stops too."))
            return


def _end(site: BaseProcess) -> None:
    site.terminate()
    site.join(LEAVING_SECONDS)
    site.kill()
    site.join()
