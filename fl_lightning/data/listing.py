"""Which image has which label and client: folders of class folders, and folders of clients."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from fl_callbacks._helpers.errors import UserError

IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
)
UNREADABLE_SUFFIXES = (".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef")
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)

    def add(self, files: list[Path], label: str, client: str | None = None) -> None:
        self.files += files
        self.labels += [canonical(label)] * len(files)
        if client is not None:
            self.clients += [canonical(client)] * len(files)


def canonical(name: str) -> str:
    """macOS stores accents as separate characters; other systems do not."""
    return unicodedata.normalize("NFC", name)


def plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [
            entry
            for entry in entries
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "__pycache__")
        ]
    return sorted(kept, key=lambda entry: canonical(entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def named_subfolders(folder: Path, names: tuple[str, ...]) -> list[Path]:
    found = {path.name.lower(): path for path in subfolders(folder)}
    return [found[name] for name in names if name in found]


def images_in(folder: Path, *, deep: bool = True) -> list[Path]:
    files: list[Path] = []
    for entry in _entries(folder):
        if entry.is_dir():
            files += images_in(Path(entry.path)) if deep else []
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            files.append(folder / entry.name)
        elif entry.name.lower().endswith(UNREADABLE_SUFFIXES):
            raise UserError(f"Cannot read the image {entry.path}: convert it to PNG or JPEG.")
    return files


def class_folders(folder: Path) -> Listing:
    listing = Listing()
    annotations = folder / "val_annotations.txt"
    if annotations.exists() and (folder / "images").is_dir() and images_in(folder / "images", deep=False):
        # Tiny-ImageNet's validation set as it ships.
        for name, label, *_ in sorted(_fields(annotations), key=lambda row: (row[1], row[0])):
            listing.add([folder / "images" / name], label)
        return listing
    # Tiny-ImageNet's validation set is often rearranged into images/<class>.
    if [path.name for path in subfolders(folder)] == ["images"]:
        folder = folder / "images"
    for subfolder in subfolders(folder):
        listing.add(images_in(subfolder), subfolder.name)
    return listing


def _fields(path: Path) -> list[list[str]]:
    rows = [line.split() for line in read_text(path).splitlines() if line.strip()]
    if any(len(row) < 2 for row in rows):
        raise UserError(f"Each line of {path} must hold a file name and a class.")
    return rows


def list_folder(root: Path, *, by_client: bool) -> tuple[Listing, Listing | None]:
    """The training images, and the test images if a folder such as test/ or val/ has labelled ones."""
    train_root = next(iter(named_subfolders(root, TRAIN_NAMES)), root)
    test_roots = named_subfolders(root, TEST_NAMES)
    tests = (class_folders(folder) for folder in test_roots)
    test = next((listing for listing in tests if listing.files), None)
    # Without train/, a folder named test/ that holds bare images is just another class.
    members = [folder for folder in subfolders(train_root) if test is None or folder not in test_roots]
    train = Listing()
    for member in members:
        if not by_client:
            files = images_in(member)
            nested = {file.parent for file in files} - {member, member / "images"}
            if len(nested) > 1 and not any(file.parent == member for file in files):
                raise UserError(
                    f"{member} holds folders, not images. If each folder in {train_root} is a client, add "
                    "--partition client; otherwise point --data at the folder that holds the class folders."
                )
            train.add(files, member.name)
            continue
        if images_in(member, deep=False):
            raise UserError(f"--partition client needs <client>/<class>/<image>, but {member} holds bare images.")
        for folder in subfolders(member):
            train.add(images_in(folder), folder.name, member.name)
    if not train.files:
        raise UserError(f"No images were found in class folders under {train_root}. Check --data.")
    return train, test


def read_text(path: Path) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16 with or without a mark, else Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    for encoding in ("utf-16",) if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else ("utf-8-sig", "cp1252"):
        try:
            if "\0" not in (text := raw.decode(encoding)):
                return text
        except UnicodeDecodeError:
            continue
    raise UserError(f"{path} is not a text file. Save it as UTF-8.")
