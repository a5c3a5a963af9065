"""What must not travel with a run lies in the user's own state folder. The run's folder holds only its name."""

import os
import re
import secrets
import shutil
from pathlib import Path

from platformdirs import user_state_dir

from fl_common.errors import UserError
from fl_common.files import read_json, write_json

POINTER = "checkpoint/private.json"
OWNER = "run.json"


def _root() -> Path:
    return Path(os.environ.get("FL_LIGHTNING_STATE") or user_state_dir("fl_lightning")).expanduser().absolute() / "runs"


def find(run: Path) -> Path | None:
    """None if the run has no private folder. On another machine, the one that it names does not exist."""
    if not (run / POINTER).exists():
        return None
    name = read_json(run / POINTER).get("name")
    if not re.fullmatch("[0-9a-f]{32}", str(name)):
        raise UserError(f"{run / POINTER} is damaged: it names no private folder.")
    return _root() / str(name)


def require(run: Path) -> Path:
    folder = find(run)
    if folder is None or not folder.is_dir():
        raise UserError(
            f"The run in {run} is private, and this needs its private folder, {folder or _root()}, which is missing. "
            "Copy it from the machine that made the run, or point FL_LIGHTNING_STATE at where it is kept."
        )
    return folder


def claim(run: Path) -> Path:
    """The run's private folder, which is made if need be. A copy of a run gets a copy, and leaves the first alone."""
    earlier, owner = find(run), {"run": str(run.resolve())}
    if earlier and (earlier / OWNER).exists() and read_json(earlier / OWNER) == owner:
        return earlier
    folder = _root() / secrets.token_hex(16)
    if folder.resolve().is_relative_to(run.resolve()):
        raise UserError(f"The run's key would lie inside {run}. Choose another --out, or set FL_LIGHTNING_STATE.")
    try:
        folder.mkdir(mode=0o700, parents=True)
        if earlier and earlier.is_dir():
            shutil.copytree(earlier, folder, dirs_exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Set FL_LIGHTNING_STATE to a folder of yours.") from error
    write_json(folder / OWNER, owner, durable=True)
    write_json(run / POINTER, {"name": folder.name}, durable=True)
    return folder
