"""What the names of splits, classes and clients mean, in folders and tables alike."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable

from fl_common.errors import UserError

log = logging.getLogger("fl_lightning")
SPELLINGS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
    "dev": ("dev",),
    "eval": ("eval", "evaluation"),
    "holdout": ("holdout", "heldout"),
}
HELD_OUT = tuple(SPELLINGS)[1:]  # the first that a dataset has is its test set
MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?", "-", "#VALUE!", "#REF!"}
PERHAPS_MISSING = {"none", "-1", "unknown", "missing", "unlabeled", "unlabelled"}


def canonical(name: str) -> str:
    """macOS stores accents as separate characters; other systems do not."""
    return unicodedata.normalize("NFC", name)


def plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def split_of(name: str) -> str | None:
    """The split that a name such as `Val`, `training_set` or `seg_test` stands for."""
    word = re.sub(r"^(split|seg)|(data)?(set|data|images|split)$", "", plain(name))
    return next((split for split, spellings in SPELLINGS.items() if word in spellings), None)


def splits_in(name: str) -> list[str]:
    return [split for word in words(name) if (split := split_of(word))]


def mix_splits(names: Collection[str]) -> bool:
    """Whether all are marked with a split, some for training and some not, as `train_7` and `test_2` are."""
    marks = {splits_in(name)[0] for name in names} if all(map(splits_in, names)) else set()
    return "train" in marks and len(marks) > 1


def held_out_among(folders: Iterable[str]) -> str | None:
    """One of several folders that is held out by its name: `test`, `val2017`, or `test_imgs` beside `train_imgs`.
    A test tube beside a bullet train is not."""
    rests = {name: [word for word in words(name) if not split_of(word)] for name in folders}
    of_training = [rest for name, rest in rests.items() if "train" in splits_in(name)]
    held_out = (name for name in rests if split_of(name) in HELD_OUT or set(splits_in(name)) & set(HELD_OUT))
    return next((name for name in held_out if split_of(name) or not rests[name] or rests[name] in of_training), None)


def check(kind: str, names: Iterable[str], cure: str, *, stop: bool) -> None:
    """Doubt names that look like no value, or like one name in two spellings."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        bare = re.sub(r"(?<![\d.,])0+(?=\d)|[.,]0{0,2}$", "", " ".join(name.casefold().split()))
        if (other := spellings.setdefault(bare, name)) != name:
            doubt = f"The {kind} {name!r} is spelt {other!r} elsewhere. Use one spelling"
        elif name in MISSING or bare in PERHAPS_MISSING:
            doubt = f"The {kind} {name!r} looks like a missing value. If it is one, remove those samples"
        else:
            continue
        if stop and (other != name or name in MISSING):
            raise UserError(f"{doubt}{cure}.")
        log.warning(f"{doubt}. This run uses the name as it stands.")
