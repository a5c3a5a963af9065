"""Per-client state on disk, so that memory does not grow with the number of clients."""

from pathlib import Path
from typing import Any

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import flush_to_disk, load_tree, save_tree


def file_name(key: str, round_number: int) -> str:
    return f"{key}.{round_number}.safetensors"


class Store:
    """Files are never rewritten: each round makes new ones, and those of the last checkpoint stay until the next."""

    def __init__(self, folder: Path, index: dict[str, str]) -> None:
        self.folder, self.index = folder, dict(index)
        self._checkpointed = set(index.values())
        folder.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in folder.iterdir()}
        if missing := sorted(self._checkpointed - present):
            raise UserError(f"The checkpoint is incomplete: {folder / missing[0]} is missing.")
        for name in present - self._checkpointed:
            (folder / name).unlink()

    def get(self, key: str) -> Any:
        return load_tree(self.folder / self.index[key])

    def put(self, key: str, round_number: int, value: Any) -> None:
        save_tree(self.folder / file_name(key, round_number), value)
        self.commit(key, round_number)

    def commit(self, key: str, round_number: int) -> None:
        """Adopt a file that is already written."""
        old, self.index[key] = self.index.get(key), file_name(key, round_number)
        if old and old != self.index[key] and old not in self._checkpointed:
            (self.folder / old).unlink()

    def flush(self) -> None:
        for name in set(self.index.values()) - self._checkpointed:
            flush_to_disk(self.folder / name)
        flush_to_disk(self.folder)

    def checkpointed(self) -> None:
        current = set(self.index.values())
        superseded, self._checkpointed = self._checkpointed - current, current
        for name in superseded:
            (self.folder / name).unlink(missing_ok=True)
