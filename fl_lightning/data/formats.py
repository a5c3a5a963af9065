"""The formats of CIFAR, MNIST and scikit-learn's digits. CIFAR's pickles are read without running their code."""

import gzip
import os
import pickle
import string
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fl_common.errors import UserError
from fl_lightning.data.images import ImageSet, Splits
from fl_lightning.data.names import plain

FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
CIFAR_MARKERS = {"cifar10": ("cifar-10-batches-py", "data_batch_1"), "cifar100": ("cifar-100-python", "train")}
IDX_CLASSES = {"mnist": string.digits, "fashion-mnist": FASHION, "emnist": string.ascii_lowercase}
IDX_FILES = tuple(f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core", ".core"), name:
            case ("numpy", "ndarray" | "dtype"):
                return getattr(np, name)
            case ("numpy.core.multiarray", "_reconstruct"):
                return np.zeros(0).__reduce__()[0]
            case ("numpy.core.numeric", "_frombuffer"):
                return np.zeros(1).__reduce_ex__(5)[0]
            case ("_codecs", "encode"):
                return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_cifar_pickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file, encoding="latin1").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:
        raise UserError(f"{path} is refused as a CIFAR file: {error}. Fetch it again.") from error


def read_idx(path: Path) -> np.ndarray:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        if raw[:3] != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. If it is truncated or damaged, fetch it again.") from error


def cifar_folder(path: Path, name: str) -> Path | None:
    inner, marker = CIFAR_MARKERS.get(name, ("", ""))
    return next((folder for folder in (path, path / inner) if marker and (folder / marker).is_file()), None)


def read_cifar_splits(folder: Path, name: str) -> Splits:
    if name == "cifar10":
        prefix, meta, train, test = "", "batches.meta", [f"data_batch_{index}" for index in range(1, 6)], ["test_batch"]
    else:
        prefix, meta, train, test = "fine_", "meta", ["train"], ["test"]

    def read(files: list[str]) -> ImageSet:
        batches = [read_cifar_pickle(folder / file) for file in files]
        planes = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        targets = np.concatenate([batch[f"{prefix}labels"] for batch in batches])
        classes = read_cifar_pickle(folder / meta)[f"{prefix}label_names"]
        return ImageSet(planes.transpose(0, 2, 3, 1).copy(), targets, list(map(os.fsdecode, classes)))

    try:
        return Splits(read(train), read(test))
    except KeyError as error:
        raise UserError(f"The files in {folder} are not {name}: they lack {error}.") from error


def idx_files(path: Path, name: str) -> list[Path] | None:
    files = [f"emnist-letters-{file}".replace("t10k", "test") if name == "emnist" else file for file in IDX_FILES]
    wanted = [plain(file).removesuffix("gz") for file in files]
    for folder in (path, path / "raw", path / "gzip", path / "raw" / "gzip"):
        found = {plain(file.name).removesuffix("gz"): file for file in folder.glob("*ubyte*") if file.is_file()}
        if name in IDX_CLASSES and all(file in found for file in wanted):
            return [found[file] for file in wanted]
    return None


def read_idx_splits(files: list[Path], name: str) -> Splits:
    sets = []
    for images, labels in (files[:2], files[2:]):
        pixels, targets = read_idx(images), read_idx(labels).astype(np.int64)
        if name == "emnist":  # stored transposed, with letters counted from 1
            pixels, targets = np.ascontiguousarray(pixels.transpose(0, 2, 1)), targets - 1
        sets.append(ImageSet(pixels[..., None], targets, list(IDX_CLASSES[name])))
    return Splits(*sets)  # type: ignore[arg-type]


def read_digits_splits() -> Splits:
    """scikit-learn's handwritten digits, of which a fixed random fifth is the test set."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)[..., None]
    is_test = np.random.default_rng(0).permutation(len(pixels)) % 5 == 0
    train, test = (ImageSet(pixels[rows], digits.target[rows], list(string.digits)) for rows in (~is_test, is_test))
    return Splits(train, test)
