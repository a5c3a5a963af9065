"""Unpacking, without trusting the files."""

import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from fl_common.errors import UserError

SUFFIXES = tuple(suffix for _, suffixes, _ in shutil.get_unpack_formats() for suffix in suffixes)
UTF8_FLAG = 0x800
DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def unpack(archive: Path, destination: Path) -> None:
    """Unpack into a new folder, which appears only once it is whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=destination.parent) as staging:
            if archive.suffix.lower() == ".zip":  # shutil.unpack_archive would drop a name such as a..png unsaid
                with zipfile.ZipFile(archive) as zipped:
                    for member in zipped.infolist():
                        member.filename = member.filename.replace("\\", "/")  # as some Windows tools write it
                        if not member.flag_bits & UTF8_FLAG:  # macOS writes UTF-8 without saying so
                            with suppress(UnicodeError):
                                member.filename = member.filename.encode("cp437").decode()
                    _check_members(archive, staging, [(m.filename, m.file_size, True) for m in zipped.infolist()])
                    zipped.extractall(staging, zipped.infolist())
            else:
                with tarfile.open(archive) as tar:
                    _check_members(archive, staging, ((m.name, m.size, m.isfile() or m.isdir()) for m in tar))
                    for entry in tar:  # as the filter "data" does, which Python has only from 3.11.4
                        entry.mode = 0o755 if entry.isdir() else 0o644
                    tar.extraction_filter = getattr(tarfile, "data_filter", None)  # type: ignore[assignment]
                    tar.extractall(staging)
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
