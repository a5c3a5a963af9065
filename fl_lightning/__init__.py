"""Federated learning on PyTorch Lightning and Fabric."""

from typing import TYPE_CHECKING

from fl_common.lazy import importing_lazily

if TYPE_CHECKING:
    from fl_common.errors import UserError
    from fl_lightning.core.clock import Clock
    from fl_lightning.data import partition
    from fl_lightning.data.client_data import ClientData
    from fl_lightning.experiment.stored import load_model
    from fl_lightning.trainer import FederatedTrainer
    from fl_lightning.trimming import trim_convolutions

__all__ = ["ClientData", "Clock", "FederatedTrainer", "UserError", "load_model", "partition", "trim_convolutions"]

_HOMES = {
    "ClientData": "fl_lightning.data.client_data",
    "Clock": "fl_lightning.core.clock",
    "FederatedTrainer": "fl_lightning.trainer",
    "UserError": "fl_common.errors",
    "load_model": "fl_lightning.experiment.stored",
    "partition": "fl_lightning.data",
    "trim_convolutions": "fl_lightning.trimming",
}
__getattr__ = importing_lazily(__name__, _HOMES)
