"""The clients' own models after a run: for each, a file of the tensors that are not the global model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from fl_common.errors import UserError
from fl_common.files import read_json, save_tensors, write_json
from fl_lightning.data.client_data import position_of
from fl_lightning.run import private_folder

FOLDER = "client_models"


@dataclass(frozen=True)
class ClientModels:
    folder: Path
    names: Sequence[str]
    with_files: bool  # false if every client has the global model
    has_global_model: bool

    def save_index(self) -> None:
        index = {"names": list(self.names), "with_files": self.with_files, "has_global_model": self.has_global_model}
        write_json(self.folder / "index.json", index, indent=None)

    @classmethod
    def of_run(cls, run: Path) -> "ClientModels | None":
        index = run / FOLDER / "index.json"
        if not index.exists() and (private := private_folder.find(run)):
            index = private / FOLDER / "index.json"
        return cls(index.parent, **read_json(index)) if index.exists() else None

    def save(self, client: int, tensors: Mapping[str, Tensor], module: nn.Module) -> None:
        prefix = getattr(module, "export_prefix", "")
        save_tensors(self._file(client), {name.removeprefix(prefix): tensors[name] for name in tensors}, format="pt")

    def _file(self, position: int) -> Path:
        return self.folder / f"{position}.safetensors"

    def tensors_of(self, client: str | int) -> dict[str, Tensor]:
        file = self._file(position_of(client, self.names))
        if self.with_files and not file.exists():
            raise UserError(
                f"There is no {file}. The clients' models are written when a run ends: on rank 0's machine in a "
                "simulation, and at each site in a deployment."
            )
        return load_file(file) if self.with_files else {}


def load_some(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Load tensors that are named as in a run's files. Returns the keys of the module that are not among them."""
    prefix = getattr(module, "export_prefix", "")
    keys = {key.removeprefix(prefix): key for key in module.state_dict()}
    if strays := [name for name in state if name not in keys]:
        raise UserError(f"{type(module).__name__} is not the run's model: it has no {strays[0]}.")
    try:
        module.load_state_dict({keys[name]: value for name, value in state.items()}, strict=False)
    except RuntimeError as error:
        raise UserError(f"{type(module).__name__} is not the run's model: {' '.join(str(error).split())}") from error
    return [key for name, key in keys.items() if name not in state]
