"""Datasets and partitions."""

from fl_lightning.data import partition
from fl_lightning.data.catalog import Splits, load
from fl_lightning.data.images import ImageSet

__all__ = ["ImageSet", "Splits", "load", "partition"]
