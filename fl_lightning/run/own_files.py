"""Writing results into a folder that may hold the user's files, of which none is ever replaced."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fl_common.errors import UserError
from fl_common.files import atomic, read_json, write_json

RECORD = ".fl-lightning.json"  # for each file that was written here, the hashes that it may have


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _recorded(folder: Path) -> dict[str, list[str]]:
    return dict(read_json(folder / RECORD).get("files", {})) if (folder / RECORD).exists() else {}


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """A file that has been edited since it was written is the user's."""
    recorded = _recorded(folder)
    present = [folder / name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    foreign = [file.name for file in present if not file.is_file() or _hash(file) not in recorded.get(file.name, ())]
    if foreign:
        raise UserError(
            f"This would replace {', '.join(foreign)} in {folder}, which fl-lightning did not write, or which has "
            "been edited since. Nothing was changed. Choose another --out, or move what you want to keep and delete "
            "the rest."
        )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write into. Afterwards its files go to `folder`: all of them, or none."""
    with tempfile.TemporaryDirectory(prefix="fl_lightning-") as staging:
        yield Path(staging)
        files = sorted(Path(staging).iterdir())
        check_replaceable(folder, [file.name for file in files])
        recorded = _recorded(folder)
        for file in files:  # the present hash too, in case the copying is cut short
            present = [_hash(folder / file.name)] if (folder / file.name).exists() else []
            recorded[file.name] = [_hash(file), *present]
        write_json(folder / RECORD, {"files": recorded})
        for file in files:
            with atomic(folder / file.name) as partial:
                shutil.copyfile(file, partial)
