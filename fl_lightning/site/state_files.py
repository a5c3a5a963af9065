"""A client's state on its own disk, so that memory does not grow with the number of clients."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_common.files import load_tree, save_tree

States = dict[str, dict[str, Any]]  # by method, and under the keys below
LOCAL = "local tensors"
FIT = "the paused fit"
DATASETS = "what hooks changed in the datasets"
TRAINED = "what training left for evaluation"
VALIDATED = "what the last reported validation left"
EXPORTED = "own tensors"


@dataclass(frozen=True)
class StateFiles:
    """Each job writes a new version, since a resumed run may ask for an earlier one."""

    folder: Path
    durable: bool = False  # else whoever writes the checkpoint flushes them

    def path(self, client: int, version: str) -> Path:
        return self.folder / f"client-{client}.{version}.safetensors"

    def load(self, client: int, version: str | None) -> States:
        return {} if version is None else dict(load_tree(self.path(client, version)))

    def save(self, client: int, version: str, states: States) -> None:
        save_tree(self.path(client, version), states, durable=self.durable)


def version_after(job_id: int) -> str:
    return f"job{job_id}"


def version_in(file_name: str) -> str:
    return file_name.split(".")[1]
