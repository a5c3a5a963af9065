"""What a table's columns hold: one vocabulary for CSV and Parquet."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from fl_common.errors import UserError, check_choice
from fl_lightning.data.names import held_out_among, mix_splits, plain, split_of, splits_in, words

# The first group that a table has a column of decides. Two columns of that group are a doubt.
VOCABULARY = {
    "path": (
        "path", "file filename filepath imagepath image",
        "paths files filenames filepaths imagepaths images img imgpath imagefile imagename", "imageid imgid",
    ),
    "label": ("label", "labels finelabel class category target character", "classname labelname classid labelid"),
    "client": (
        "client", "clientid", "userid writerid",
        "user writer hospital hospitalid siteid center centerid centre centreid institution institutionid",
    ),
    "split": ("split",),
    "text": ("text", "sentence"),
    "instruction": ("instruction", "question prompt"),
    "answer": ("answer response output completion",),
    "context": ("context input",),
}  # fmt: skip
IMAGE_COLUMNS = ("path", "label", "client", "split")
LIKE_A_CLIENT = {
    "client", "user", "writer", "hospital", "site", "center", "centre", "institution", "clinic", "silo", "party",
    "node", "device", "owner", "patient", "subject", "participant", "speaker", "author",
}  # fmt: skip
LIKE_A_SPLIT = {"split", "splits", "set", "subset", "fold", "kfold", "partition", "usage"}
ABBREVIATED_SPLITS = {"tr", "trn", "te", "ts", "tst", "va", "vl"}
FEW = 10  # more distinct values than a split has


class NotAList(UserError):
    """A table that does not list labelled images."""

    def __init__(self, message: str, headings: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.has_splits = bool(candidates("split", headings, {}))


@dataclass
class Table:
    path: Path
    cells: dict[str, list[str]]  # by column; "" where there is no value
    lines: Sequence[int] = ()  # of a text file
    images: list[str] = field(default_factory=list)  # columns that hold the images themselves
    others: list[str] = field(default_factory=list)  # columns of arrays and records
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for columns of class numbers

    places: list[str] = field(default_factory=list)  # of its rows, where it is made of several files

    def named(self, heading: str) -> list[str]:
        """The cells, with the names of the classes for their numbers."""
        names = {str(number): name for number, name in enumerate(self.class_names.get(heading, []))}
        return [names.get(cell, "") for cell in self.cells[heading]] if names else self.cells[heading]

    def place(self, row: int) -> str:
        if self.places:
            return self.places[row]
        return f"line {self.lines[row]}" if self.lines else f"row {row}"


def candidates(kind: str, headings: Iterable[str], given: Mapping[str, str]) -> list[str]:
    if (name := given.get(kind, "auto")) != "auto":
        return [heading for heading in headings if heading.casefold() == name.casefold()]
    groups = ([heading for heading in headings if plain(heading) in group.split()] for group in VOCABULARY[kind])
    return next(filter(None, groups), [])


def choose(table: Table, given: Mapping[str, str], kinds: Iterable[str] = IMAGE_COLUMNS) -> dict[str, str]:
    """The column of each kind that the table has. `given` holds the user's choices: a heading, auto or none."""
    chosen: dict[str, str] = {}
    for kind in sorted(kinds, key=lambda kind: given.get(kind, "auto") == "auto"):
        free = [heading for heading in table.cells if heading not in chosen.values()]
        found = (candidates(kind, table.images, given) if kind == "path" else []) or candidates(kind, free, given)
        if kind == "split" and not found and given.get(kind, "auto") == "auto":
            found = [heading for heading in free if _are_splits(table.named(heading))]
        if len(found) > 1:
            raise UserError(f"{table.path}: the {kind} could be {' or '.join(found)}. Choose with --{kind}-column.")
        if found:
            chosen[kind] = found[0]
        elif kind in ("path", "label", "text", "instruction", "answer"):
            arrays = "".join(
                f" The column {name} holds arrays or nested values, which are not read." for name in table.others
            )
            raise NotAList(
                f"{table.path} has no {kind} column among {', '.join([*table.images, *table.cells])}.{arrays} "
                + (
                    "Save one encoded image per row." if arrays and kind == "path" else f"Name it with --{kind}-column."
                ),
                table.cells,
            )
        elif given.get(kind, "auto") not in ("auto", "none"):
            check_choice(f"--{kind}-column", given[kind], [*free, "none"])
    # A column that says "train" throughout may name the file's source, while another holds the split.
    splits = set(table.cells.get(chosen.get("split", ""), []))
    is_split_open = given.get("split", "auto") == "auto" and len(splits) < 2
    for heading in (heading for heading in table.cells if heading not in chosen.values()):
        if is_split_open and _is_like_a_split(heading, table.cells[heading]):
            raise _doubt(table, heading, "split")
        if "client" not in chosen and given.get("client") == "auto" and LIKE_A_CLIENT & set(_nouns(heading)):
            raise _doubt(table, heading, "client")
    return chosen


def _are_splits(cells: list[str]) -> bool:
    return any(cells) and all(split_of(value) for value in set(cells) - {""})


def _nouns(heading: str) -> list[str]:
    """`hospital_name` names a client, and `patient_age` does not."""
    bare = (re.sub(r"(id|name)$", "", word) if not split_of(word) else word for word in words(heading))
    return [word for word in bare if word not in ("", "no", "number", "code", "idx", "index")][-1:]


def _marked_by(heading: str) -> list[str]:
    """The splits that a column of yes and no is about."""
    return splits_in(heading) or splits_in(plain(heading).removeprefix("is"))


def _is_like_a_split(heading: str, cells: list[str]) -> bool:
    is_named = LIKE_A_SPLIT & set(words(heading)) or any(map(split_of, _nouns(heading)))
    values = {cell.lower() for cell in cells}
    is_flag = len(values) == 2 and _marked_by(heading)
    has_split_names = any(map(splits_in, values)) or (len(values) > 1 and values <= ABBREVIATED_SPLITS)
    return bool(is_named and any(cells)) or bool(is_flag) or (len(values) <= FEW and has_split_names)


def _doubt(table: Table, heading: str, kind: str) -> UserError:
    return UserError(
        f"{table.path}: the column {heading!r} looks like a {kind}. Use it with --{kind}-column {heading!r}, "
        f"or ignore it with --{kind}-column none."
    )


def _check_unmarked(table: Table) -> None:
    """Names such as train_7.jpg and test_2.jpg may be all that tells the split, unless the table's own name does."""
    if splits_in(table.path.stem) or split_of(table.path.parent.name):
        return
    for heading in (heading for heading, cells in table.cells.items() if mix_splits(cells)):
        raise UserError(
            f"{table.path}: the values of {heading!r} are marked with several splits. Add a column split of train, "
            "val or test, or train on every row with --split-column none."
        )


def splits_of_rows(table: Table, chosen: Mapping[str, str], given: Mapping[str, str]) -> list[str] | None:
    """Each row's split, if a column or the images' folders tell."""
    if heading := chosen.get("split"):
        cells = table.named(heading)
    else:
        folders = [path.replace("\\", "/").split("/")[:-1] for path in table.cells.get(chosen["path"], [])]
        levels = [list(level) for level in zip_longest(*folders, fillvalue="") if len(set(level)) > 1]
        heading, cells = "", next((level for level in levels if held_out_among(set(level))), [])
        if given.get("split") == "none":
            return None
        if not cells:
            _check_unmarked(table)
            return None
    meanings = {value: split_of(value) for value in dict.fromkeys(cells)}
    is_named = given.get("split", "auto") != "auto"
    if is_named and len(marked := _marked_by(heading)) == 1:  # a yes or no, such as is_valid
        answers = {"1": marked[0], "0": "test" if marked[0] == "train" else "train"}
        answers |= {"true": answers["1"], "yes": answers["1"], "false": answers["0"], "no": answers["0"]}
        meanings = {value: split or answers.get(value.lower().removesuffix(".0")) for value, split in meanings.items()}
    if is_named and not any(meanings.values()):
        raise UserError(
            f"{table.path}: the splits in {heading!r} are {', '.join(list(meanings)[:FEW])}, and it is not clear "
            "which of them is for training. Write train, val or test in their place."
        )
    for value in (value for value, split in meanings.items() if not (split or is_named)):
        cure = f"--split-column {heading!r} leaves such rows out, and " if heading else ""
        raise UserError(
            f"{table.path}, {table.place(cells.index(value))}: the split is {value!r}; write train, val or test. "
            f"Or {cure}--split-column none ignores the splits."
        )
    return [meanings[value] or repr(value) for value in cells]
