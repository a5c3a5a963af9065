"""Datasets that tables list: a CSV or Parquet file, or a folder of them."""

import glob
import logging
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path, PureWindowsPath

from fl_common.errors import UserError
from fl_lightning.data import columns, csv_file, names, parquet
from fl_lightning.data.listing import IMAGE_SUFFIXES, Found, passed_over

log = logging.getLogger("fl_lightning")
PATTERNS = ("*.parquet", "*/*.parquet", "data/*/*.parquet", "default/*/*.parquet")
METADATA = ("metadata.csv", "*/metadata.csv", "data/*/metadata.csv")  # of Hugging Face's image folders


def tables_in(folder: Path) -> list[Path]:
    found = (sorted(file for file in folder.glob(pattern) if file.name[0] != ".") for pattern in PATTERNS + METADATA)
    return next(filter(None, found), [])


def list_tables(path: Path, given: Mapping[str, str]) -> Found:
    found, places = Found(), dict[object, str]()
    files = _by_split(tables_in(path), path) if path.is_dir() else {path: "train"}
    for file, split in files.items():
        table = parquet.read(file) if file.suffix.lower() == ".parquet" else csv_file.read(file, given)
        if path.is_dir() and table.lines:
            _as_hugging_face_reads(table, given)
        _add_rows(table, split, given, found, places)
    train = found.splits["train"]
    if not train.files:
        raise UserError(f"{path} lists no labelled training images; its splits are {', '.join(found.splits)}.")
    marks = names.splits_in(path.stem)
    if path.is_file() and marks and "train" not in marks and len(found.splits) == 1 and given.get("split") != "none":
        doubt = f"{path} is named as a {marks[0]} split"
        if path.suffix.lower() == ".parquet":
            raise UserError(f"{doubt}. Give its folder, or train on it with --split-column none.")
        log.warning(f"{doubt}, but it is the only data given, so it is trained on.")
    if 0 < len(train.clients) < len(train.files):
        raise UserError(f"Only some of the training files in {path} have a client column. Try --client-column none.")
    for kind, values in (("label", [] if found.classes else train.labels), ("client", train.clients)):
        cure = f", or name the column with --{kind}-column to take it as written"
        names.check(kind, values, cure, stop=given.get(kind, "auto") == "auto")
    if path.is_dir():
        found.unused += passed_over(path, [*files, *(file for file in places if isinstance(file, Path))])
    return found


def _by_split(files: list[Path], root: Path) -> dict[Path, str]:
    """Files that name no split are the training data, unless others are named so."""
    marks: dict[Path, str | None] = {}
    for file in files:
        named = [*names.splits_in(file.stem), names.split_of(file.parent.name)]
        sure = [split for split in named if split in ("train", "test", "validation")]  # dev and eval mean much else
        marks[file] = next(filter(None, sure or named[: -1 if file.parent == root else None]), None)
    configs = {file.parent.name for file in files if "-of-" in file.stem and not names.split_of(file.parent.name)}
    if len(configs) > 1:
        raise UserError(f"{root} has the configurations {', '.join(sorted(configs))}. Give the folder of one.")
    # Beside test.parquet, ood_test.parquet is another split.
    exact = {file: names.split_of(re.sub(r"-\d+-of-.*|[\d_-]+$", "", file.stem)) for file in files}
    marks = {file: split for file, split in marks.items() if not split or exact[file] or split not in exact.values()}
    if "train" in marks.values():
        return {file: split for file, split in marks.items() if split}
    shards = {match[1] for file in marks if not marks[file] and (match := re.match(r"(.+)-\d+-of-\d+", file.stem))}
    if len(shards) > 1:
        raise UserError(f"{files[0].parent} has the splits {', '.join(sorted(shards))}. Rename one to train.")
    return {file: split or "train" for file, split in marks.items()}


def _as_hugging_face_reads(table: columns.Table, given: Mapping[str, str]) -> None:
    """A folder's metadata.csv names its images under file_name, and they come in the order of their names."""
    files = table.cells.get(given.get("path", ""), table.cells.get("file_name"))
    if files is None:
        raise columns.NotAList(f"{table.path} has no column file_name. Name another with --path-column.", table.cells)
    order = sorted(range(len(files)), key=lambda row: files[row].split("/"))
    table.cells = {heading: [cells[row] for row in order] for heading, cells in table.cells.items()}
    table.lines = [table.lines[row] for row in order]


def _add_rows(
    table: columns.Table, split: str, given: Mapping[str, str], found: Found, places: dict[object, str]
) -> None:
    chosen = columns.choose(table, given)
    headings = [*table.images, *table.cells, *table.others]
    found.unused += [f"the column {heading!r}" for heading in headings if heading not in chosen.values()]
    meant = cache(csv_file.as_meant) if table.lines else str
    labels = list(map(meant, table.cells[chosen["label"]]))
    clients = list(map(meant, table.cells[chosen["client"]])) if "client" in chosen else None
    splits = columns.splits_of_rows(table, chosen, given) or [split] * len(labels)
    if split != "train" and "train" in splits:
        raise UserError(f"{table.path} is named as the {split} split, but has rows marked train. Rename it.")
    labelled = {own for own, label in zip(splits, labels, strict=True) if label not in ("", "-1") or table.lines}
    if classes := table.class_names.get(chosen["label"]):
        labels = table.named(chosen["label"])
        found.classes = list(map(names.canonical, classes)) if "train" in splits else found.classes
    listed = cache(_by_folded_name)
    for row, (own, label) in enumerate(zip(splits, labels, strict=True)):
        if own not in labelled or own not in names.SPELLINGS:  # Hugging Face withholds a split's labels as -1
            found.unused.append(f"the rows of the {'unlabelled ' * (own not in labelled)}split {own}")
            continue
        where, client = f"{table.path}, {table.place(row)}", clients and clients[row]
        if not label or (own == "train" and client == ""):
            raise UserError(f"{where}: the {'client' if label else 'label'} is empty or not valid.")
        image: object = parquet.Cell(table.path, chosen["path"], row)
        if chosen["path"] in table.cells:
            image = _file(table.path.parent, table.cells[chosen["path"]][row], where, listed)
            if (first := places.setdefault(image, where)) != where:
                raise UserError(f"{where}: {image} is listed in {first} too. List each image once.")
        found.splits[own].add([image], label, client or None)


def _file(folder: Path, written: str, where: str, listed: Callable[[Path], dict[str, list[str]]]) -> Path:
    """The file as written; else the only one that differs in letter case, or that another machine's path ends in."""
    file = folder / os.path.expanduser(written.replace("\\", "/"))
    if os.path.isfile(file):
        return Path(os.path.realpath(file.parent), file.name) if ".." in file.parts else file
    path, matches = PureWindowsPath(written), []
    for start in range(1, len(path.parts)) if path.root else [0]:
        found = [folder]
        for part in path.parts[start:]:
            found = [own / name for own in found if own.is_dir() for name in listed(own).get(_folded(part), [])]
        matches += [own for own in found if own.is_file()]
    if not matches and not written.lower().endswith(IMAGE_SUFFIXES):  # an id without its extension
        matches = [own for suffix in IMAGE_SUFFIXES if (own := file.with_name(file.name + suffix)).is_file()]
    if len(matches) == 1:
        return matches[0]
    pattern = glob.escape(file.name) + ("" if file.suffix else ".*")
    elsewhere = next(folder.glob(f"*/**/{pattern}"), None) if file.name else None
    hint = f", as in {elsewhere.relative_to(folder).as_posix()}; write them so, or move the table" if elsewhere else ""
    raise UserError(f"{where}: there is no file {file}. Paths count from the table's folder{hint}.")


def _folded(name: str) -> str:
    return names.canonical(name).casefold()


def _by_folded_name(folder: Path) -> dict[str, list[str]]:
    listed: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        listed.setdefault(_folded(name), []).append(name)
    return listed
