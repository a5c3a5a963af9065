"""Downloads from loopback servers that misbehave as real ones do."""

import hashlib
import io
import logging
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants, file_download

from fl_lightning import UserError
from fl_lightning.data import archives, catalog, downloads, load
from support import picture
from test_data import cifar_archive, content

ARCHIVE = cifar_archive()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(downloads, "CHUNK_BYTES", 16)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))


@contextmanager
def host(monkeypatch, files, faults=(), checksum_of=ARCHIVE, hub=""):
    """Serves `files` by the end of their paths, as publisher and as hub. Each download takes the next fault."""
    faults, starts = list(faults), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = next((name for name in files if self.path.endswith(name)), None)
            fault = faults.pop(0) if faults and self.command == "GET" else None
            if name is None or fault == "gone" or ("Mozilla" not in self.headers["User-Agent"] and "tar" in name):
                return self.send_error(403)
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            body = files[name][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Range", f"bytes {start}-{len(files[name]) - 1}/{len(files[name])}")
            self.send_header("ETag", hashlib.sha256(files[name]).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            if self.command == "GET":
                starts.append(start)
                self.wfile.write(body[:64] if fault else body)
                time.sleep(2 if fault == "stall" else 0)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, checksums = f"http://127.0.0.1:{server.server_port}", hashlib.md5(checksum_of).hexdigest()
        known = catalog.Known(("cifar100",), f"{url}/", (("cifar-100-python.tar.gz", checksums),), hub)
        monkeypatch.setitem(catalog.KNOWN, "cifar100", known)
        monkeypatch.setenv("HF_ENDPOINT", url)
        try:
            yield starts
        finally:
            server.shutdown()


def test_cifar_is_downloaded_once_though_two_ask_at_once(monkeypatch, caplog):
    with host(monkeypatch, {".tar.gz": ARCHIVE}) as starts, ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda name: load(name, "data").train, ["cifar100", "CIFAR-100"])
    assert first.pixels[1, 5, 5].tolist() == [120, 160, 200] and content(first)[1:] == ([1, 0], ["apple", "bee"])
    assert starts == [0] and content(second) == content(first) == content(load("cifar100", "data").train)
    assert "Downloading http" in caplog.text and "Downloaded" in caplog.text


def test_a_stall_and_a_cut_lose_nothing(monkeypatch):
    with host(monkeypatch, {".tar.gz": ARCHIVE}, ["stall", "cut"]) as starts:
        assert len(load("cifar100", "data").train) == 2
    assert starts == [0, 64, 128]


def test_the_next_run_goes_on_from_a_download_that_failed(monkeypatch, refused):
    with host(monkeypatch, {".tar.gz": ARCHIVE}, ["cut", "gone", "gone"]) as starts:
        error = refused("train", "--dataset", "cifar100", "--data", "data")
    assert "403" in error and "--data" in error and "fl-lightning demo" in error
    with host(monkeypatch, {".tar.gz": ARCHIVE}) as later:
        assert len(load("cifar100", "data").train) == 2
    assert (starts, later) == ([0], [64])


def test_a_wrong_checksum_leaves_nothing_behind(monkeypatch):
    with host(monkeypatch, {".tar.gz": ARCHIVE}, checksum_of=b"another"), pytest.raises(UserError, match="checksum"):
        load("cifar100", "data")
    assert not list(Path("data").rglob("*tar*"))


def parquet_of(labels):
    images = [{"bytes": picture(f"{label}.png", (90 * label, 0, 0)).read_bytes(), "path": None} for label in labels]
    pq.write_table(
        pa.table({"img": images, "fine_label": labels, "coarse_label": [0] * len(labels)}), file := io.BytesIO()
    )
    return file.getvalue()


@pytest.mark.parametrize("why", ["the publisher fails", "it sends a page instead", "it is asked for"])
def test_the_hubs_copy(monkeypatch, caplog, why):
    splits = {"train": [1, 0, 1], "test": [0]}
    files = {f"cifar100/{split}-00000-of-00001.parquet": parquet_of(labels) for split, labels in splits.items()}
    if why == "it is asked for":
        monkeypatch.setenv("FL_LIGHTNING_DOWNLOAD_FROM", "hub")
        files[".tar.gz"] = ARCHIVE
    if why == "it sends a page instead":
        files[".tar.gz"] = b"<html>Blocked</html>"
    with host(monkeypatch, files, hub="uoft-cs/cifar100/cifar100"):
        load("cifar100", "data")
    again = load("cifar100", "data")
    assert (again.train.targets.tolist(), again.test.targets.tolist()) == tuple(splits.values())
    assert any(record.levelno == logging.WARNING and "another order" in record.message for record in caplog.records)


def test_a_tar_under_a_python_without_extraction_filters(monkeypatch):
    """As in 3.11.2, which Debian 12 has."""
    extract = tarfile.TarFile.extractall
    monkeypatch.delattr(tarfile, "data_filter", raising=False)
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extract(self, path))
    with tarfile.open("data.tar", "w") as tar:
        (member := tarfile.TarInfo("tool")).mode = 0o4777
        tar.addfile(member)
    archives.unpack(Path("data.tar").absolute(), Path("out").absolute())
    assert Path("out/tool").stat().st_mode & 0o7777 == 0o644
