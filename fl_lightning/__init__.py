"""Federated learning on PyTorch Lightning and Fabric."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_callbacks._helpers.errors import UserError
    from fl_lightning.data import partition
    from fl_lightning.experiment.stored import load_model
    from fl_lightning.trainer import FederatedTrainer
    from fl_lightning.trimming import trim_convolutions

__all__ = ["FederatedTrainer", "UserError", "load_model", "partition", "trim_convolutions"]

# Imported on first use, so that `fl-lightning --help` does not wait for torch.
_HOMES = {
    "FederatedTrainer": "fl_lightning.trainer",
    "UserError": "fl_callbacks._helpers.errors",
    "load_model": "fl_lightning.experiment.stored",
    "partition": "fl_lightning.data",
    "trim_convolutions": "fl_lightning.trimming",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
