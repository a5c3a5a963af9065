"""Which image has which split, label and client, and how folders say so."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_common.limits import MAX_FOLDER_DEPTH
from fl_common.text import read_text
from fl_lightning.data import names
from fl_lightning.data.names import HELD_OUT, canonical, split_of

IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif",
)  # fmt: skip
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef")
SYSTEM_FOLDERS = (
    "__macosx", "__pycache__", "@eadir", "@__thumb", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "lost+found",
    "system volume information",
)  # fmt: skip
NOTE_SUFFIXES = ("", ".md", ".txt", ".pdf", ".db", ".ini")  # not worth a word when they are passed over
ANNOTATIONS = "val_annotations.txt"  # Tiny-ImageNet's
MASK_FOLDERS = ("mask", "masks", "labels", "annotations", "segmentations", "gt", "ground_truth")
MASK_ENDING = re.compile(r"[_-](mask|seg|segmentation|gt)(_\d+)?$", re.IGNORECASE)


@dataclass
class Listing:
    files: list[Any] = field(default_factory=list)  # paths, or where in a larger file each image lies
    labels: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)

    def add(self, files: list[Any], label: str, client: str | None = None) -> None:
        self.files += files
        self.labels += [canonical(label)] * len(files)
        self.clients += [canonical(client)] * len(files) if client else []


@dataclass
class Found:
    splits: dict[str, Listing] = field(default_factory=lambda: defaultdict(Listing))
    unused: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # where the files state them


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """Names in order, each with whether it is a folder."""
    try:
        with os.scandir(folder) as entries:
            kept = (entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in SYSTEM_FOLDERS)
            return sorted(((entry.name, entry.is_dir()) for entry in kept), key=lambda entry: canonical(entry[0]))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name, is_folder in _entries(folder) if is_folder]


def split_folders(folder: Path, split: str) -> list[Path]:
    """Those with the plainest name first."""
    found = [path for path in subfolders(folder) if split_of(path.name) == split]
    return sorted(found, key=lambda path: len(path.name))


def images_in(folder: Path, *, deep: bool = True, depth: int = 0) -> list[Path]:
    if depth > MAX_FOLDER_DEPTH:
        raise UserError(
            f"{folder} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders. Check for a symbolic link that leads "
            "in a loop."
        )
    files: list[Path] = []
    for name, is_folder in _entries(folder):
        if is_folder:
            files += images_in(folder / name, depth=depth + 1) if deep else []
        elif name.lower().endswith(IMAGE_SUFFIXES) and not _is_mask(folder, name):
            files.append(folder / name)
        elif name.lower().endswith(UNREADABLE_SUFFIXES):
            raise UserError(f"Cannot read the image {folder / name}: convert it to PNG or JPEG.")
    return files


def _is_mask(folder: Path, name: str) -> bool:
    """`1_mask.png` beside `1.png`, or `masks/1.png` beside `images/1.png`. Without that twin it is a sample."""
    stem, is_marked = MASK_ENDING.subn("", os.path.splitext(name)[0])
    if folder.name.lower() in MASK_FOLDERS:
        folder, is_marked = folder.with_name("images"), True
    return bool(is_marked) and any((folder / f"{stem}{suffix}").exists() for suffix in IMAGE_SUFFIXES)


def list_folder(root: Path, *, by_client: bool) -> Found:
    found = Found()
    for member in _training_folders(root, found, by_client=by_client):
        if not by_client:
            _add_class(member, found.splits["train"])
        elif images_in(member, deep=False):
            raise UserError(
                f"--partition client needs <client>/<class>/<image>, but {member} holds images outside any class "
                "folder."
            )
        elif names.splits_in(member.name):
            raise UserError(
                f"{member} looks like a split, not a client. If it is a split, rename it to train or test. Otherwise "
                "give it another name."
            )
        else:
            for folder in _training_folders(member, found, member.name):
                _add_class(folder, found.splits["train"], member.name)
    train = found.splits["train"]
    if not train.files:
        raise UserError(f"No images were found in class folders under {root}. Check --data, or name a CSV of labels.")
    if split := names.held_out_among(set(train.labels)):
        raise UserError(
            f"{split!r} under {root} looks like a split, not a class. If it is a split, rename it to test. Otherwise "
            "give it another name."
        )
    are_letters = all(len(label) == 1 for label in train.labels)  # A and a are then two classes
    names.check("class", train.labels, ", or rename the folder", stop=not are_letters)
    names.check("client", train.clients, ", or rename the folder", stop=True)
    found.unused += passed_over(root, (file for listing in found.splits.values() for file in listing.files))
    return found


def _training_folders(folder: Path, found: Found, client: str | None = None, *, by_client: bool = False) -> list[Path]:
    """The folders of classes or clients to train on. What is held out beside them goes into `found`."""
    # In a client's folder, a train/ of bare images is a class, as CIFAR-100 has one.
    train = [path for path in split_folders(folder, "train") if not (client and images_in(path, deep=False))]
    for split in HELD_OUT:
        for path in split_folders(folder, split):
            if _add_held_out(_undoubled(path), found.splits[split], client, by_client):
                break
            if not train and images_in(path):
                raise UserError(f"{path} is named as a split but has no class folders. Rename or move it.")
    if train:
        return subfolders(_undoubled(train[0]))
    return [path for path in subfolders(folder) if split_of(path.name) not in HELD_OUT]


def _undoubled(split: Path) -> Path:
    """Archives of single splits unpack as seg_train/seg_train/<class>."""
    inner = split / split.name
    return inner if subfolders(split) == [inner] and not images_in(inner, deep=False) else split


def _add_held_out(folder: Path, listing: Listing, client: str | None, by_client: bool) -> bool:
    count, annotations = len(listing.files), folder / ANNOTATIONS
    if annotations.exists() and (folder / "images").is_dir() and images_in(folder / "images", deep=False):
        rows = [line.split() for line in read_text(annotations).splitlines() if line.strip()]
        if any(len(row) < 2 for row in rows):
            raise UserError(f"Each line of {annotations} must hold a file name and a class.")
        for name, label, *_ in sorted(rows, key=lambda row: (row[1], row[0])):  # Tiny-ImageNet as it ships
            listing.add([folder / "images" / name], label)
        return True
    if [path.name for path in subfolders(folder)] == ["images"]:  # and as it is often rearranged
        folder = folder / "images"
    for path in subfolders(folder):
        if by_client and not images_in(path, deep=False) and not (path / "images").is_dir():
            _add_held_out(path, listing, path.name, False)  # <split>/<client>/<class>
        else:
            listing.add(images_in(path), path.name, client)
    return len(listing.files) > count


def _add_class(folder: Path, train: Listing, client: str | None = None) -> None:
    files = images_in(folder)
    holders = {file.parent for file in files}
    if not client and len(holders - {folder / "images"}) > 1 and folder not in holders:
        cure = "If each folder beside it is a client, add --partition client"
        if names.splits_in(folder.name):
            cure = "If it is a split, rename it to train or test"
        raise UserError(f"{folder} holds folders, not images. {cure}; otherwise point --data at the class folders.")
    for holder in holders:
        if any(split_of(part) in HELD_OUT for part in holder.relative_to(folder).parts):
            raise UserError(f"{holder} is a split inside a class. Arrange the images as <split>/<class>/<image>.")
    train.add(files, folder.name, client)


def passed_over(root: Path, files: Iterable[Path]) -> list[str]:
    """The folders, and then the files, beside the way from `root` to the files that were read."""
    read = defaultdict(set)
    for folder, name in map(os.path.split, files):
        read[folder].add(name)
    holders = {Path(folder): own for folder, own in read.items()}
    used = {path for holder in holders for path in (holder, *holder.parents) if path.is_relative_to(root)}
    left = sorted(folder / name for folder in used for name in set(os.listdir(folder)) - holders.get(folder, set()))
    return [
        f"{path.relative_to(root)}{'/' * path.is_dir()}"
        for path in sorted(left, key=Path.is_file)
        if path.name[0] != "." and path not in used and path.name != ANNOTATIONS
        if not path.is_file() or path.suffix.lower() not in NOTE_SUFFIXES or names.splits_in(path.stem)
    ]
