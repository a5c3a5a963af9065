"""A public image set, and the choice of its classes for a guiding task."""

import difflib
import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock

from fl_common.errors import UserError, check_choice
from fl_lightning.data import catalog, decoding, listing
from fl_lightning.data.images import ImageSet
from fl_lightning.guiding import llm
from fl_lightning.guiding.selection import Selection
from fl_lightning.guiding.text_match import match_by_text, words

log = logging.getLogger("fl_lightning")
SOURCES = ("auto", "llm", "shipped", "text")
CLASSES_PER_REQUEST = 10
WEAK_MATCH = 0.1
MISSPELT_SHARE = 0.05


@cache
def imagenet_descriptions() -> dict[str, str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {name: info.label_name_to_description(name, detailed=True) for name in info.label_names()}


def readable(name: str) -> str:
    """The name of an ImageNet id; any other name as it is."""
    return re.split("[,:]", imagenet_descriptions()[name])[0] if name in imagenet_descriptions() else name


class PublicSet:
    """A public set of images in class folders, such as ImageNet-1k or Tiny-ImageNet.

    Args:
        folder: The folder that holds the class folders, directly or under train/.

    Attributes:
        ids: The names of the class folders.
    """

    def __init__(self, folder: str | Path) -> None:
        root = Path(folder).expanduser()
        root = next(iter(listing.split_folders(root, "train")), root)
        self._folders = {path.name: path for path in listing.subfolders(root)}
        self.ids = list(self._folders)

    @property
    def is_imagenet(self) -> bool:
        return bool(self.ids) and all(name in imagenet_descriptions() for name in self.ids)

    def images(self, ids: Sequence[str], per_class: int | None = None, image_size: int | None = None) -> ImageSet:
        """Decode some of the classes, and return them as an `ImageSet`.

        Args:
            ids: The classes to read.
            per_class: The most images of a class. By default all are read.
            image_size: Larger images are shrunk to this side.
        """
        found = listing.Listing()
        for name in ids:
            if not (files := listing.images_in(self._folders[name])):
                raise UserError(f"The guiding class {self._folders[name]} holds no images.")
            found.add(files[:per_class], name)
        classes = [listing.canonical(name) for name in ids]
        return catalog.from_listing(found, classes, decoding.side_of_files(found.files, image_size))


def select(
    classes: Sequence[str], public_ids: Sequence[str], source: str = "auto", model: str | None = None
) -> Selection:
    """Find the four nearest public classes for each of the clients' classes, and return them as a `Selection`.

    Args:
        classes: The names of the clients' classes.
        public_ids: The classes of the public set, as in `PublicSet.ids`.
        source: "shipped" is a model-labelled selection for CIFAR-10 and CIFAR-100. "text" matches the words of the
            names, and knows no meanings. "auto" is "shipped" if that covers the classes, and else "text". "llm" sends
            the class names to an LLM, and caches its answers in a file that you may edit.
        model: The LLM's name, for "llm". The default is that of `--llm-model`.
    """
    check_choice("guide source", source, SOURCES)
    if source == "auto" and model:
        raise UserError("--llm-model would have no effect, since no LLM is asked. Add --guide-source llm.")
    classes = list(dict.fromkeys(map(readable, classes)))
    shipped = _shipped(classes, public_ids)
    if source == "llm":
        cure = f"Try again, or use --guide-source {'shipped' if shipped else 'text'}."
        selection = _by_llm(classes, public_ids, llm.model_name(model), cure)
    elif shipped and source != "text":
        selection = shipped
    elif source == "shipped":
        raise UserError(
            "The shipped selection covers CIFAR-10 and -100 on ImageNet or Tiny-ImageNet. "
            "Use --guide-source text or llm."
        )
    else:
        selection = match_by_text(classes, {name: imagenet_descriptions().get(name, name) for name in public_ids})
    log.info(f"Guiding classes come from {selection.source}. --guide-source chooses another source.")
    weak = [name for name, found in selection.matches.items() if not found or found[0].similarity < WEAK_MATCH]
    if weak:
        log.warning(
            f"The public set has no similar class for {len(weak)} of the {len(classes)} classes, such as {weak[0]!r}."
        )
    return selection


def _shipped(classes: Sequence[str], public_ids: Sequence[str]) -> Selection | None:
    for name in ("imagenet", "tiny-imagenet"):
        whole = Selection.load(Path(__file__).with_name(f"{name}.json"))
        by_words = {words(key): found for key, found in whole.matches.items()}
        matches = {key: by_words.get(words(key), []) for key in classes}
        unknown = [key for key in classes if not matches[key]]
        if len(unknown) <= MISSPELT_SHARE * len(classes):  # as Hugging Face's CIFAR-100 has "cra" for "crab"
            unclaimed = by_words.keys() - set(map(words, classes))
            for key in unknown:
                for meant in difflib.get_close_matches(words(key), sorted(unclaimed), n=1, cutoff=0.8):
                    matches[key] = by_words[meant]
        if all(matches.values()) and {match.id for found in matches.values() for match in found} <= set(public_ids):
            for key in unknown:
                log.info(f"The class {key!r} is treated as a misspelling of a class in the shipped selection.")
            return Selection(whole.source, matches)
    return None


def _by_llm(classes: Sequence[str], public_ids: Sequence[str], model: str, cure: str) -> Selection:
    question = [sorted(classes), sorted(public_ids), model, os.environ.get("OPENAI_BASE_URL")]
    key = hashlib.sha256(json.dumps(question).encode()).hexdigest()[:16]
    path = decoding.cache_folder() / "guiding" / f"llm-{key}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        selection = Selection.load(path) if path.exists() else Selection(f"the LLM {model} (model-labelled)", {})
        if missing := [name for name in classes if name not in selection.matches]:
            log.info(f"Asking {model} for the public classes nearest to {len(missing)} class names.")
            names = {name: readable(name) for name in public_ids}
            with llm.connection("Choosing guiding classes by LLM", cure) as client:
                for start in range(0, len(missing), CLASSES_PER_REQUEST):
                    batch = missing[start : start + CLASSES_PER_REQUEST]
                    selection.matches |= llm.rank_classes(client, model, batch, names)
                    selection.save(path)
    log.info(f"The LLM's answers are kept in {path}")
    return selection
