"""NumPy's .npz files of images and labels, as MedMNIST and Keras write them."""

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fl_common.errors import UserError
from fl_lightning.data.listing import Found
from fl_lightning.data.names import splits_in, words

KINDS = {"images": "images", "x": "images", "labels": "labels", "y": "labels"}


def list_npz(path: Path) -> Found:
    """Each image of the listing is an array (height, width, channels)."""
    found, arrays = Found(), dict[tuple[str, str], np.ndarray]()
    for name, array in _arrays(path).items():
        splits, kinds = splits_in(name), [KINDS[word] for word in words(name) if word in KINDS]
        if len(words(name)) != 2 or not splits or not kinds:
            found.unused.append(f"the array {name!r}")
        elif arrays.setdefault((splits[0], kinds[0]), array) is not array:
            raise UserError(f"{path} has two arrays of {splits[0]} {kinds[0]}. Remove one.")
    for split in dict.fromkeys(["train", *(split for split, _ in arrays)]):
        if (split, "images") not in arrays or (split, "labels") not in arrays:
            raise UserError(f"{path} needs the arrays {split}_images and {split}_labels, as MedMNIST's .npz has them.")
        images, labels = arrays[split, "images"], arrays[split, "labels"]
        images = images[..., None] if images.ndim == 3 else images
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
            raise UserError(
                f"{path}: the {split} images are {images.dtype} of shape {images.shape}. Only 2D images are read, "
                "as uint8 of shape (count, height, width) or (count, height, width, 3)."
            )
        if labels.dtype.kind not in "iub" or labels.shape not in ((len(images),), (len(images), 1)):
            raise UserError(
                f"{path}: the {split} labels are {labels.dtype} of shape {labels.shape}, not one whole number for "
                f"each of {len(images)} images. Multi-label data is not read."
            )
        found.splits[split].files = list(images)
        found.splits[split].labels = [str(int(label)) for label in labels.ravel()]
    return found


def _arrays(path: Path) -> dict[str, np.ndarray]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        with zipfile.ZipFile(path) as zipped:
            size = sum(member.file_size for member in zipped.infolist())
        if size > memory / 2:
            raise MemoryError(f"it unpacks to {size / 1e9:.1f} GB, over the limit of half of this machine's memory")
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays}
    except (OSError, ValueError, EOFError, MemoryError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} as a NumPy .npz file: {error}.") from error
