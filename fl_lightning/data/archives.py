"""Downloading and unpacking, without trusting the files."""

import hashlib
import shutil
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import atomic

TIMEOUT_SECONDS = 5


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
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".unpacking-", dir=destination.parent))
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                _check_members(archive, staging, [(m.filename, m.file_size, True) for m in zipped.infolist()])
                zipped.extractall(staging)
        else:
            with tarfile.open(archive) as tar:
                _check_members(archive, staging, [(m.name, m.size, m.isfile() or m.isdir()) for m in tar.getmembers()])
                tar.extractall(staging, filter="data")
        staging.rename(destination)
    except (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot unpack {archive}: {error}. If it is truncated or damaged, fetch it again.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _check_members(archive: Path, staging: Path, members: list[tuple[str, int, bool]]) -> None:
    for name, _, is_plain in members:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or not is_plain:
            raise UserError(f"{archive} is refused: its member {name!r} is a link or points outside the archive.")
    if (size := sum(size for _, size, _ in members)) > shutil.disk_usage(staging).free:
        raise UserError(f"{archive} unpacks to {size / 1e9:.1f} GB, more than {staging.parent} has free.")
