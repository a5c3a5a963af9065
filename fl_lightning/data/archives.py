"""Downloading and unpacking, without trusting the files."""

import hashlib
import lzma
import shutil
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path, PureWindowsPath

from tqdm import tqdm

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import atomic

TIMEOUT_SECONDS = 5
SUFFIXES = tuple(suffix for _, suffixes, _ in shutil.get_unpack_formats() for suffix in suffixes)
DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def download(url: str, md5: str, path: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    try:
        response = urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS)
    except (OSError, HTTPException) as error:
        raise ConnectionError(f"{url}: {getattr(error, 'reason', error)}") from error
    with response, atomic(path) as partial, partial.open("wb") as file:
        hidden = not sys.stderr.isatty()
        with tqdm(desc=path.name, total=response.length, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
            try:
                while chunk := response.read(1 << 20):
                    file.write(chunk)
                    digest.update(chunk)
                    bar.update(len(chunk))
            except (ConnectionError, TimeoutError, HTTPException) as error:
                raise UserError(f"The download of {url} broke off: {error}. Try again, or use --data.") from error
        if digest.hexdigest() != md5:
            raise UserError(f"The download of {url} is damaged: its checksum is wrong. Try again, or use --data.")


def unpack(archive: Path, destination: Path) -> None:
    """Unpack into a new folder, which appears only once it is whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=destination.parent) as staging:
            if archive.suffix.lower() == ".zip":  # shutil.unpack_archive would drop a name such as a..png unsaid
                with zipfile.ZipFile(archive) as zipped:
                    for member in zipped.infolist():
                        member.filename = member.filename.replace("\\", "/")  # as some Windows tools write it
                    _check_members(archive, staging, [(m.filename, m.file_size, True) for m in zipped.infolist()])
                    zipped.extractall(staging, zipped.infolist())
            else:
                with tarfile.open(archive) as tar:
                    _check_members(archive, staging, ((m.name, m.size, m.isfile() or m.isdir()) for m in tar))
                    tar.extractall(staging, filter="data")
            Path(staging).rename(destination)
    except DAMAGE as error:
        raise UserError(f"Cannot unpack {archive}: {error}. If it is truncated or damaged, fetch it again.") from error


def _check_members(archive: Path, staging: str, members: Iterable[tuple[str, int, bool]]) -> None:
    total, free = 0, shutil.disk_usage(staging).free
    for name, size, is_plain in members:
        if name.startswith("/") or ".." in PureWindowsPath(name).parts or not is_plain:
            raise UserError(f"{archive} is refused: its member {name!r} is a link or points outside the archive.")
        if (total := total + size) > free:
            raise UserError(f"{archive} unpacks to more than the {free / 1e9:.1f} GB that the cache's disk has free.")
