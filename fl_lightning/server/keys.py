"""The keys of a run's secret randomness."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_common.files import load_tree, save_tree
from fl_lightning.core.secret import Secret

KEY_SUFFIX = "-key.safetensors"


class Secrets:
    """The methods' keys. Each is written down before its first use.

    Two releases with the same noise give away their exact difference. So a key that the user gives is mixed with
    `run`, which stands for all that decides the run's results, and only a repeat of that run draws the same noise.
    """

    def __init__(self, private_folder: Callable[[], Path] | None, run: Any, seed: int, *, is_resumed: bool) -> None:
        self._private_folder, self._run, self._seed, self._is_resumed = private_folder, run, seed, is_resumed

    def of(self, method: str, key: int | str | None, noise_multiplier: float) -> Secret:
        given = None if key is None else _sha256(f"{key}/{self._seed}/{method}")
        run = _sha256(repr((self._run, noise_multiplier)))
        new: dict[str, Any] = {"given": given, "run": run, "key": _sha256(f"{given or secrets.token_hex(32)}/{run}")}
        if self._private_folder is None:
            return Secret(bytes.fromhex(new["key"]))
        path = self._private_folder() / f"{method}{KEY_SUFFIX}"
        kept = load_tree(path) if path.exists() else None
        is_another_key = kept is not None and given not in (None, kept["given"])
        if self._is_resumed and kept is None:
            raise UserError(
                f"{path} is missing. Without its key, the run would spend its privacy budget twice on a round. "
                "Restore the file, or start a new run."
            )
        if self._is_resumed and is_another_key:
            raise UserError(
                f"The run began with another {method}.key. Leave out {method}.key to resume with the saved one."
            )
        # A run that was killed before its first checkpoint may have released something, and must repeat it.
        if kept is None or is_another_key or (kept["run"] != run and not self._is_resumed):
            save_tree(path, kept := new, durable=True)
        return Secret(bytes.fromhex(kept["key"]))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
