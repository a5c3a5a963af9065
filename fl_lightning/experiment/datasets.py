"""An experiment's data: the clients' parts, and the server's sets."""

from fl_lightning.experiment.datamodule_data import load_datamodules
from fl_lightning.experiment.image_data import load_images
from fl_lightning.experiment.loaded import Data
from fl_lightning.experiment.settings import Settings


def load_data(settings: Settings) -> Data:
    return load_datamodules(settings) if "data" in settings.arguments else load_images(settings)
