"""An experiment's data, once it is read."""

from dataclasses import dataclass, field
from typing import Any

from fl_lightning.data.client_data import ClientData
from fl_lightning.experiment.models import Inputs
from fl_lightning.experiment.saved_partition import SavedPartition
from fl_lightning.experiment.settings import Settings


@dataclass
class Data:
    settings: Settings  # completed by what the data says
    inputs: Inputs
    clients: dict[str, ClientData]
    test: Any
    partition: SavedPartition | None  # None where each site has data of its own
    val: Any = None
    fingerprints: dict[str, str] = field(default_factory=dict)  # that are the same for every seed
