"""Finding a dataset by name or path, in any of its usual layouts."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fl_common.errors import UserError, suggestion
from fl_lightning.data import archives, csv_file, decoding, formats, listing, npz, parquet, tables
from fl_lightning.data.columns import NotAList
from fl_lightning.data.downloads import KNOWN, download_dataset
from fl_lightning.data.images import ImageSet, Splits
from fl_lightning.data.names import HELD_OUT, plain, split_of, splits_in

log = logging.getLogger("fl_lightning")
MAX_CLASSES = 50_000
MAX_NAMED = 20
NAMES = (*KNOWN, "digits")


def known_name(dataset: str) -> str | None:
    if dataset == "digits":
        return dataset
    is_path = os.sep in dataset or "." in dataset
    return None if is_path else next((name for name, known in KNOWN.items() if plain(dataset) in known.folders), None)


def data_folder(data: str | Path | None) -> Path:
    return Path(data or os.environ.get("FL_LIGHTNING_DATA") or decoding.cache_folder() / "data").expanduser()


def load(
    dataset: str,
    data: str | Path | None = None,
    *,
    image_size: int | None = None,
    by_client: bool = False,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    exact_size: bool = False,
) -> Splits:
    """Read a dataset of images, and return its `Splits`.

    Args:
        dataset: "cifar10", "cifar100", "tiny-imagenet", "imagenet", "mnist", "fashion-mnist", "emnist" or "digits". Or
            the path of a folder, an archive, or a CSV, Parquet or .npz file.
        data: The folder in which a named dataset is looked for. If it is missing, it is downloaded there, except for
            ImageNet. The default is `$FL_LIGHTNING_DATA`, or else the cache.
        image_size: Larger images are shrunk to this side as they are read.
        by_client: Whether to read a folder as `client/class/image`.
        columns: Says which of a table's columns is the "path", "label", "client" or "split", as in `{"label":
            "diagnosis"}`. By default they are found by their names.
        classes: The classes in order, in place of those in the data. A named dataset refuses this.
        exact_size: Whether smaller images are also brought to `image_size` as they are read, so that no image's size
            affects another's.
    """
    name, columns = known_name(dataset), columns or {}
    if name and classes:
        raise UserError(f"--classes does not apply to {name}, whose classes are fixed. Leave it out.")
    if name == "digits":
        _check_no_columns(columns, name)
        return formats.read_digits_splits()
    path = _find(name, data) if name else own_path(dataset, data)
    if name and (splits := _in_publishers_format(path, name)):
        _check_no_columns(columns, name)
        cure = "Point --data at the whole set. For other data, give the path of a folder of images as --dataset."
        _check_classes(name, path, [len(splits.train.classes), len(np.unique(splits.train.targets))], cure)
        return splits
    found = _list(path, by_client, columns)
    train, held_out = found.splits["train"], [split for split in HELD_OUT if found.splits[split].files]
    test = found.splits[held_out[0] if held_out else "test"]
    if classes and (unlisted := sorted({*train.labels, *test.labels} - set(classes))):
        hint = suggestion(unlisted[0], classes)
        raise UserError(f"The data has the class {unlisted[0]!r}, which --classes does not list.{hint}")
    classes = classes or found.classes or _sorted_classes(train.labels)
    if name:
        cure = f"To train on it as a custom dataset, give its path: --dataset {path.absolute()}"
        _check_classes(name, path, [len(classes), len(set(train.labels))], cure)
    if held_out and held_out[0] != "test":
        log.info(f"There is no labelled test split, so the {held_out[0]} split takes its place.")
    spare = {split: len(found.splits[split].files) for split in held_out[1:]}
    _say_unused(dataset, [f"the {split} split ({size:,} samples)" for split, size in spare.items()] + found.unused)
    side = _side(train.files, image_size)
    if exact_size and image_size:
        side = image_size
    return Splits(
        from_listing(train, classes, side), from_listing(test, classes, side) if held_out else None,
        train.clients or None, test.clients if 0 < len(test.clients) == len(test.files) else None, sum(spare.values()),
        has_clients_test_samples=bool(test.clients),
    )  # fmt: skip


def _in_publishers_format(path: Path, name: str) -> Splits | None:
    if folder := formats.cifar_folder(path, name):
        return formats.read_cifar_splits(folder, name)
    if files := formats.idx_files(path, name):
        return formats.read_idx_splits(files, name)
    return None


def _check_classes(name: str, path: Path, counts: Sequence[int], cure: str) -> None:
    """Results are reported under the dataset's name, so other data must not pass for it."""
    for count in counts:
        if count != KNOWN[name].classes:
            raise UserError(f"{path} is not {name}: it holds {count:,} classes, not {KNOWN[name].classes:,}. {cure}")


def _say_unused(source: object, unused: list[str]) -> None:
    if unused := list(dict.fromkeys(unused)):
        more = f", and {len(unused) - MAX_NAMED:,} more" * (len(unused) > MAX_NAMED)
        log.warning(f"Not used from {source}: {', '.join(unused[:MAX_NAMED])}{more}.")


def _list(path: Path, by_client: bool, columns: Mapping[str, str]) -> listing.Found:
    if path.is_file() and path.suffix.lower() not in (*csv_file.SUFFIXES, ".parquet", ".npz"):
        raise UserError(
            f"{path} has the format {path.suffix}, which is unknown. Give a folder of images, a CSV, Parquet or .npz "
            "file, or a zip or tar archive."
        )
    if path.suffix.lower() != ".npz" and (path.is_file() or tables.tables_in(path)):
        try:
            return tables.list_tables(path, columns)
        except NotAList as error:  # a stray table beside class folders
            if path.is_file() or _named(columns) or not _holds_classes(path):
                raise
            found = listing.list_folder(path, by_client=by_client)
            has_test = any(found.splits[split].files for split in HELD_OUT)
            if error.has_splits and not has_test and columns.get("split") != "none":
                cure = "Or ignore its splits, and train on all the class folders, with --split-column none."
                raise UserError(f"{error} {cure}") from None
            return found
    _check_no_columns(columns, path)
    if path.is_file():
        return npz.list_npz(path)
    found = listing.list_folder(path, by_client=by_client)
    if columns.get("split") != "none" and not any(found.splits[split].files for split in HELD_OUT):
        for file in (file for file in sorted(path.glob("*.txt")) if set(splits_in(file.stem)) & set(HELD_OUT)):
            raise UserError(
                f"{file} may list held-out images, and such lists are not read. Move those images into test/, or "
                "train on all the class folders with --split-column none."
            )
    return found


def _named(columns: Mapping[str, str]) -> list[str]:
    return [kind for kind, heading in columns.items() if heading not in ("auto", "none")]


def _check_no_columns(columns: Mapping[str, str], source: object) -> None:
    for kind in _named(columns):
        raise UserError(f"--{kind}-column would have no effect, since {source} is not a CSV or Parquet table.")


def guess(data: str | Path | None) -> str:
    """The dataset that `data` means when none is named: itself if it is one, else CIFAR-100."""
    root = data_folder(data)
    if name := known_name(plain(root.name)):
        return name
    holds_known = root.is_dir() and any(known_name(plain(child.name)) for child in listing.subfolders(root))
    is_own = data and not holds_known and (root.is_file() or (root.is_dir() and any(root.iterdir())))
    return "custom" if is_own else "cifar100"


def from_listing(found: listing.Listing, classes: Sequence[str], side: int) -> ImageSet:
    targets, files = _targets(found.labels, classes), found.files
    if isinstance(files[0], np.ndarray):
        pixels, digest = np.stack(files), ""
    elif isinstance(files[0], parquet.Cell):
        rows = hashlib.sha256(repr([cell[1:] for cell in files]).encode()).hexdigest()[:16]
        key = decoding.stamp(dict.fromkeys(cell.file for cell in files)) + rows
        pixels, digest = decoding.decode_cached(key, len(files), side, parquet.images(files))
    else:
        images = ((str(file), file) for file in files)
        pixels, digest = decoding.decode_cached(decoding.stamp(files), len(files), side, images)
    if (span := np.ptp(pixels[:: max(1, len(pixels) // decoding.SIZE_SAMPLE)])) < decoding.FAINT:
        log.warning(f"The images are nearly blank: their values span {span} of 255 levels.")
    return ImageSet(pixels, targets, classes, digest=digest)


def _side(files: list[Any], image_size: int | None) -> int:
    if isinstance(files[0], parquet.Cell):
        return decoding.stored_side(islice(parquet.images(files), decoding.SIZE_SAMPLE), image_size)
    return len(files[0]) if isinstance(files[0], np.ndarray) else decoding.side_of_files(files, image_size)


def own_path(dataset: str, data: str | Path | None) -> Path:
    root = data_folder(data)
    for path in [root] if dataset == "custom" else [Path(dataset).expanduser(), root / dataset]:
        if path.exists():
            return _descended(_unpacked(path))
    raise UserError(
        f"The dataset {dataset!r} is not a file or folder, here or in --data {root}.{suggestion(dataset, NAMES)} "
        f"Known names: {', '.join(NAMES)}."
    )


def locate(name: str, data: str | Path | None, *, own_folder: bool = True) -> Path:
    """Where a named dataset lies as class folders, for a guiding task that reads only some of them."""
    path = _find(name, data, own_folder=own_folder)
    classes = listing.subfolders(next(iter(listing.split_folders(path, "train")), path))
    cure = f"To use it as custom guiding data, give its path: --guide-data {path.absolute()}"
    _check_classes(name, path, [len(classes)], cure)
    return path


def holds(name: str, data: str | Path | None) -> bool:
    """Whether the data folder has a folder by one of this dataset's names."""
    root = data_folder(data)
    return root.is_dir() and any(plain(child.name) in KNOWN[name].folders for child in listing.subfolders(root))


def _find(name: str, data: str | Path | None, *, own_folder: bool = True) -> Path:
    """Where a named dataset lies. With `own_folder`, `data` itself may be that place under any name."""
    root, known = data_folder(data), KNOWN[name]
    if root.is_file() and own_folder:
        return _descended(_unpacked(root))
    if data and not root.exists() and not root.parent.is_dir():
        raise UserError(
            f"--data {root} does not exist. Check the path, or try `fl-lightning demo`, which needs no data."
        )
    if root.is_dir():
        archive_names = [file for file, _ in known.checksums if file.endswith(archives.SUFFIXES)]
        for folder in (*(child for child in listing.subfolders(root) if plain(child.name) in known.folders), root):
            other = any(plain(folder.name) in entry.folders for entry in KNOWN.values() if entry is not known)
            may_be_it = plain(folder.name) in known.folders or (own_folder and not other)
            is_there = may_be_it and (formats.idx_files(folder, name) or _holds_images(folder))
            if is_there or formats.cifar_folder(folder, name):
                return _descended(folder)
            if archive := next((folder / file for file in archive_names if (folder / file).exists()), None):
                return _descended(_unpacked(archive))
    cure = "Point --data at a folder that holds it, or try `fl-lightning demo`, which needs no data."
    if not known.url:
        raise UserError(f"{name} is not in {root}, and has no public download. {cure}")
    target = root / name
    try:
        files = download_dataset(known.url, known.checksums, target, known.hub_copies)
    except ConnectionError as error:
        raise UserError(f"{name} is not in {root} and could not be downloaded ({error}). {cure}") from error
    return _descended(_unpacked(files[0]) if len(files) == 1 else target)


def _holds_images(folder: Path) -> bool:
    folder = _descended(folder)
    if listing.split_folders(folder, "train") or any(folder.glob("*.parquet")):
        return True
    members = listing.subfolders(folder)
    if any(member.name in ("data", "default", "plain_text", folder.name) for member in members):
        return bool(tables.tables_in(folder))
    return len(members) > 1 and all(listing.images_in(member, deep=False) for member in members[:3])


def _holds_classes(folder: Path) -> bool:
    members = listing.subfolders(next(iter(listing.split_folders(folder, "train")), folder))
    return sum(1 for member in members if listing.images_in(member)) > 1


def _unpacked(path: Path) -> Path:
    if not (path.is_file() and path.name.lower().endswith(archives.SUFFIXES)):
        return path
    destination = decoding.cache_folder() / "unpacked" / decoding.stamp([path])
    destination.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(destination.with_suffix(".lock")):
        if not destination.exists():
            archives.unpack(path, destination)
    return destination


def _descended(path: Path) -> Path:
    """Past the wrapping folder that unpacking often leaves: one that holds nothing but the dataset's own folder."""
    if path.is_dir() and len(children := listing.subfolders(path)) == 1:
        is_wrapper = path.parent.name == "unpacked" or plain(children[0].name) == plain(path.name)
        if is_wrapper and split_of(children[0].name) != "train" and not (path / "metadata.csv").exists():
            _say_unused(path, listing.passed_over(path, children))
            return _descended(children[0])
    return path


def _sorted_classes(labels: Sequence[str]) -> list[str]:
    classes = sorted(set(labels))
    if not 2 <= len(classes) <= MAX_CLASSES:
        count = f"only the class {classes[0]!r}" if len(classes) == 1 else f"{len(classes):,} classes"
        raise UserError(f"The training data has {count}; from 2 to {MAX_CLASSES:,} classes are supported.")
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes


def _targets(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    index = {name: position for position, name in enumerate(classes)}
    if unknown := sorted(set(labels) - set(index)):
        raise UserError(
            f"The test class {unknown[0]!r} is not among the training classes.{suggestion(unknown[0], classes)}"
        )
    return np.array([index[label] for label in labels])
