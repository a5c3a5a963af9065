"""A party's folder, with its key and certificate, and how these are made."""

import io
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from unittest import mock

from fl_common.errors import UserError, check_range
from fl_common.files import read_json, write_json

PORT = 8002
COORDINATOR = "coordinator"
SUBMITTER = "jobs@coordinator.invalid"  # NVFlare takes jobs from a user, whose name must look like an address
PROJECT = "federation"
KIT_FILE = "kit.json"
SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Kit:
    folder: Path
    name: str  # of the site, as its certificate has it; or COORDINATOR
    host: str
    port: int
    sites: list[str]  # only the coordinator's kit lists them

    @classmethod
    def read(cls, folder: str | Path, *, of_coordinator: bool) -> "Kit":
        folder = Path(folder).expanduser().absolute()
        if not (folder / KIT_FILE).is_file():
            raise UserError(
                f"{folder} holds no kit. Make one with `fl-lightning deploy init`, or finish a site's with "
                "`fl-lightning deploy accept`."
            )
        kit = cls(folder, **read_json(folder / KIT_FILE))
        if (kit.name == COORDINATOR) != of_coordinator:
            whose = "a site's kit" if of_coordinator else "the coordinator's kit"
            needed = "the coordinator's" if of_coordinator else "a site's"
            raise UserError(f"{folder} is {whose}, but this command needs {needed}.")
        return kit

    def write(self) -> None:
        write_json(self.folder / KIT_FILE, {name: value for name, value in vars(self).items() if name != "folder"})

    @property
    def startup(self) -> Path:
        return self.folder / "startup"

    @property
    def private_key(self) -> Path:
        return self.startup / ("server.key" if self.name == COORDINATOR else "client.key")

    @property
    def certificate(self) -> Path:
        return self.private_key.with_suffix(".crt")

    @property
    def root_certificate(self) -> Path:
        return self.startup / "rootCA.pem"

    @property
    def peers(self) -> Path:
        """A site's, with the other sites' certificates. Only secure aggregation needs them."""
        return self.folder / "peers"

    @property
    def authority(self) -> Path:
        """The coordinator's, with the key that signs certificates."""
        return self.folder / "authority"

    @property
    def submitter(self) -> Path:
        return self.folder / "submitter"

    @property
    def fingerprint(self) -> str:
        """Of the root certificate. A site that makes its own key must get it by another way than its certificate."""
        return str(json.loads((self.authority / "ca.json").read_text())["rootCA_fingerprint"])


def check_site_names(sites: Sequence[str]) -> None:
    for name in sites:
        if not SITE_NAME.fullmatch(name) or name.lower() in (COORDINATOR, "server"):
            raise UserError(
                f"A site cannot be called {name!r}. Use letters, digits, - and _, and neither server nor {COORDINATOR}."
            )
    if len({name.lower() for name in sites}) < len(sites):
        raise UserError("Two sites have the same name.")


def make_coordinator(folder: Path, host: str, port: int, sites: Sequence[str]) -> Kit:
    check_site_names(sites)
    check_range("port", port, 1, 65535)
    kit = Kit(_new_folder(folder), COORDINATOR, host, port, list(sites))
    try:
        with tempfile.TemporaryDirectory(dir=kit.folder) as scratch:
            _nvflare("cert", "init", "--profile", _profile(kit, Path(scratch)), "-o", kit.authority)
            for party, place in (
                ({"name": host, "type": "server"}, kit.folder),
                ({"name": SUBMITTER, "type": "admin", "role": "lead"}, kit.submitter),
            ):
                keys = Path(scratch, party["type"])
                signed = _approve(kit, _request(party | {"org": COORDINATOR}, keys), keys.with_suffix(".signed.zip"))
                _package(signed, keys, kit.fingerprint, place)
    except BaseException:
        shutil.rmtree(kit.folder)
        raise
    kit.write()
    return kit


def make_sites(coordinator: Kit, study: Path) -> list[Kit]:
    """All the steps at once, for one who may know every key."""
    sites = [_make_site(coordinator, study / name) for name in coordinator.sites]
    for site, peer in permutations(sites, 2):
        shutil.copy(peer.certificate, site.peers / f"{peer.name}.crt")
    return sites


def _make_site(coordinator: Kit, folder: Path) -> Kit:
    signed = sign(coordinator, asked := request(folder))
    kit = accept(folder, signed, coordinator.fingerprint)
    asked.unlink()
    signed.unlink()
    return kit


def request(folder: Path) -> Path:
    """At a site, which the folder is named after: make its key. Returns the file to send, which does not hold that."""
    check_site_names([name := folder.absolute().name])
    folder = _new_folder(folder)
    asked = _request({"name": name, "type": "client", "org": "site"}, folder / "request")
    return Path(shutil.copy(asked, folder))


def sign(coordinator: Kit, asked: Path) -> Path:
    """Returns the file to send back. Only the study's sites get a certificate, and only a site's."""
    try:
        with zipfile.ZipFile(asked) as archive, archive.open("request.json") as file:
            party = json.loads(file.read(10_000))
        name, kind = party["name"], party["cert_type"]
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{asked} is not a request from `fl-lightning deploy request`: {error}") from error
    if kind != "client" or name not in coordinator.sites:
        raise UserError(
            f"{asked} asks for the certificate of the {kind!r} {name!r}. The sites are {', '.join(coordinator.sites)}."
        )
    return _approve(coordinator, asked, asked.with_name(f"{name}.signed.zip"))


def accept(folder: Path, signed: Path, fingerprint: str) -> Kit:
    folder = folder.absolute()
    if not (folder / "request").is_dir():
        raise UserError(
            f"{folder} has no open request for a certificate. Run `fl-lightning deploy request` first. A request can "
            "be accepted only once."
        )
    _package(signed, folder / "request", fingerprint, folder)
    settings = json.loads((folder / "startup/fed_client.json").read_text())
    host, _, port = settings["servers"][0]["service"]["target"].rpartition(":")
    kit = Kit(folder, settings["client"]["fqsn"], host, int(port), [])
    if settings["client"]["connection_security"] != "mtls":
        shutil.rmtree(kit.startup)
        raise UserError(f"{signed} is for a connection without mutual TLS, and is refused.")
    kit.write()
    kit.peers.mkdir()
    shutil.rmtree(folder / "request")
    return kit


def _new_folder(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Keys are never overwritten.") from error
    return folder.absolute()


def _profile(coordinator: Kit, scratch: Path) -> Path:
    server = {"host": coordinator.host, "fed_learn_port": coordinator.port}
    profile = {"name": PROJECT, "scheme": "http", "connection_security": "mtls", "server": server}
    (file := scratch / "profile.yml").write_text(json.dumps(profile))
    return file


def _request(party: dict[str, str], keys: Path) -> Path:
    (file := keys.with_suffix(".yml")).write_text(json.dumps({"name": PROJECT, "participants": [party]}))
    _nvflare("cert", "request", "-p", file, "--out", keys)
    file.unlink()
    return keys / f"{party['name']}.request.zip"


def _approve(coordinator: Kit, asked: Path, signed: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        profile = _profile(coordinator, Path(scratch))
        _nvflare("cert", "approve", asked, "-c", coordinator.authority, "--profile", profile, "--out", signed)
    return signed


def _package(signed: Path, keys: Path, fingerprint: str, place: Path) -> None:
    """Of NVFlare's kit we keep the keys and addresses. Its scripts would start it with its own defaults."""
    with tempfile.TemporaryDirectory(dir=keys.parent) as scratch:
        _nvflare("package", signed, "--request-dir", keys, "--fingerprint", fingerprint, "-w", scratch)
        (startup,) = Path(scratch).glob("*/prod_*/*/startup")
        shutil.copytree(startup, place / "startup", ignore=shutil.ignore_patterns("*.sh", "*.txt", "*.ipynb"))


def _nvflare(*arguments: str | Path) -> None:
    """Its command line, in this process. It would leave records in the home folder."""
    from nvflare import cli

    output = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, HOME=home),
        mock.patch.multiple(sys, argv=["nvflare", *map(str, arguments)], path=list(sys.path)),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            if stop.code:
                raise UserError(f"NVFlare refuses: {' '.join(output.getvalue().split())}") from None
