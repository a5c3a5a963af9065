"""The coordinator keeps an NVFlare job running for each site. It is a connection: when it fails, another is made."""

import json
import logging
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.flare_api import new_secure_session
from nvflare.fuel.hci.client import api
from nvflare.fuel.hci.proto import MetaStatusValue

from fl_common.errors import UserError
from fl_common.isolation import do_nothing, patched
from fl_lightning.deploy.kits import SUBMITTER, Kit
from fl_lightning.deploy.supervision import DAEMON_LOG, in_a_thread, running_nvflare
from fl_lightning.deploy.workspace import write_job
from fl_lightning.executors.remote.links import Line, Links

log = logging.getLogger("fl_lightning")
GLANCE_SECONDS = 0.5
CHECK_SECONDS = 5  # between the questions to a site whether it still runs its job
START_SECONDS = 90  # for a job, and for NVFlare's server


@contextmanager
def reaching_sites(kit: Kit, links: Links) -> Iterator[None]:
    """Within the block, every site that dials in is attached to `links`."""
    _check_port_is_free(kit.port)
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # it reports each attempt to reach its server
    with ExitStack() as stack:
        listener = stack.enter_context(running_nvflare(kit))
        jobs = _RelayJobs(kit, links, Path(listener.address).parent)
        threading.Thread(target=jobs.accept_hubs, args=(listener,), daemon=True).start()
        stack.enter_context(in_a_thread(jobs.keep_running))
        yield


def _check_port_is_free(port: int) -> None:
    patience = time.monotonic() + 3  # the server of a coordinator that was killed takes a moment to go
    while True:
        try:
            socket.create_server(("", port)).close()
            return
        except OSError as error:
            if time.monotonic() > patience:
                raise UserError(f"Cannot listen on port {port}, which the sites' kits name: {error}") from error
            time.sleep(0.2)


@contextmanager
def session_with_server(kit: Kit, scratch: Path) -> Iterator[Any]:
    """Over loopback, since the name that the sites dial need not lead here from this machine."""
    socket.create_connection(("127.0.0.1", kit.port)).close()  # fails at once, where NVFlare would wait
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        shutil.copytree(kit.submitter / "startup", Path(folder, "startup"))
        for name in ("local", "transfer"):
            Path(folder, name).mkdir()
        settings = json.loads((file := Path(folder, "startup/fed_admin.json")).read_text())
        settings["admin"]["host"] = "127.0.0.1"
        file.write_text(json.dumps(settings))
        with patched(api, _print_hci_message=do_nothing):
            session = new_secure_session(SUBMITTER, folder)
        with closing(session.api):  # its threads would keep this process from ending
            yield session


@dataclass
class _Job:
    id: str
    submitted: float = field(default_factory=time.monotonic)
    checked: float = field(default_factory=time.monotonic)
    doubts: int = 0  # how often in a row the site has not listed it


class _RelayJobs:
    def __init__(self, kit: Kit, links: Links, scratch: Path) -> None:
        self._kit, self._links, self._scratch = kit, links, scratch
        self._jobs: dict[str, _Job] = {}  # by site
        self._lines: dict[str, Line] = {}  # by job

    def accept_hubs(self, listener: Listener) -> None:
        while True:
            try:
                connection: Any = listener.accept()
            except OSError:
                return
            with suppress(EOFError, OSError):
                site, job = connection.recv_bytes().decode().split()
                self._lines[job] = self._links.attach(site, connection)

    def keep_running(self, stop: threading.Event) -> None:
        worked = time.monotonic()
        while not stop.wait(GLANCE_SECONDS):
            try:
                with session_with_server(self._kit, self._scratch) as session:
                    while not stop.wait(GLANCE_SECONDS):
                        dialled_in = {client.name for client in session.get_connected_client_list()}
                        for site in self._kit.sites:
                            self._look_after(site, site in dialled_in, session)
                        worked = time.monotonic()
            except Exception as error:  # the server is starting, or starting again
                if time.monotonic() - worked > START_SECONDS:
                    cause = f"NVFlare's server does not work ({error}). See {self._kit.folder / DAEMON_LOG}."
                    self._links.give_up(UserError(cause))
                    return

    def _look_after(self, site: str, has_dialled_in: bool, session: Any) -> None:
        if (job := self._jobs.get(site)) and not (has_dialled_in and self._is_alive(site, job, session)):
            del self._jobs[site]
            if line := self._lines.pop(job.id, None):
                line.close()  # its Hub then ends it
            else:
                with suppress(Exception):  # it may have ended, or be unknown to a server that has started again
                    session.abort_job(job.id)
        if has_dialled_in and site not in self._jobs:
            self._jobs[site] = _Job(session.submit_job(str(write_job(self._scratch / site / "relay", site))))

    def _is_alive(self, site: str, job: _Job, session: Any) -> bool:
        line, now = self._lines.get(job.id), time.monotonic()
        if line and not line.is_open:
            return False
        if now - job.checked < CHECK_SECONDS:
            return True
        job.checked = now
        if line is None:
            listed = [own["status"] for own in session.list_jobs(id_prefix=job.id)]
            if listed and not listed[0].startswith("FINISHED") and now - job.submitted < START_SECONDS:
                return True
            log.warning(f"{site} has connected, but its relay did not start ({''.join(listed)}). Trying again.")
            return False
        # A site that was restarted counts as connected, but has no job. One that does not answer may have a bad link.
        rows = session.get_client_job_status([site]) or []
        if any(row.get("job_id") == job.id for row in rows):
            job.doubts = 0
        elif any(row["status"] not in (MetaStatusValue.NO_REPLY, MetaStatusValue.ERROR) for row in rows):
            job.doubts += 1
        return job.doubts < 2
