"""Datasets and partitions."""

from fl_lightning.data import partition
from fl_lightning.data.built_in import Images, Tables, Texts
from fl_lightning.data.catalog import load
from fl_lightning.data.images import ImageSet, Splits
from fl_lightning.data.instructions import Instructions

__all__ = ["ImageSet", "Images", "Instructions", "Splits", "Tables", "Texts", "load", "partition"]
