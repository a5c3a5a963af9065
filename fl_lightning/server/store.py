"""Values that a checkpoint holds in files of their own, so that memory does not grow with the number of clients."""

from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_common.files import flush_to_disk, load_tree, save_tree


class Store:
    """Files are never rewritten: each round makes new ones, and those of the last checkpoint stay until the next."""

    def __init__(self, folder: Path, index: dict[str, str]) -> None:
        self.folder, self.index = folder, dict(index)
        self._checkpointed, self._checkpointed_index = set(index.values()), dict(index)
        folder.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in folder.iterdir()}
        if missing := sorted(self._checkpointed - present):
            raise UserError(f"The checkpoint is incomplete: {folder / missing[0]} is missing.")
        for name in present - self._checkpointed:
            (folder / name).unlink()

    def get(self, key: str) -> Any:
        return load_tree(self.folder / self.index[key])

    def get_checkpointed(self, key: str) -> Any:
        """The value that a resumed run would find, or None."""
        name = self._checkpointed_index.get(key)
        return name and load_tree(self.folder / name)

    def _new_file(self, key: str, round_number: int) -> str:
        """A key may be written twice in one round."""
        name, again = f"{key}.{round_number}.safetensors", 0
        while name == self.index.get(key) or name in self._checkpointed:
            again += 1
            name = f"{key}.{round_number}-{again}.safetensors"
        return name

    def put(self, key: str, round_number: int, value: Any) -> None:
        name = self._new_file(key, round_number)
        save_tree(self.folder / name, value)
        self.commit(key, name)

    def commit(self, key: str, name: str | None) -> None:
        """Adopt a file that is already written, or with None forget the key."""
        old = self.index.pop(key, None)
        if name:
            self.index[key] = name
        if old and old not in self._checkpointed:
            (self.folder / old).unlink()

    def flush(self) -> None:
        for name in set(self.index.values()) - self._checkpointed:
            flush_to_disk(self.folder / name)
        flush_to_disk(self.folder)

    def checkpointed(self) -> None:
        current, self._checkpointed_index = set(self.index.values()), dict(self.index)
        superseded, self._checkpointed = self._checkpointed - current, current
        for name in superseded:
            (self.folder / name).unlink(missing_ok=True)
