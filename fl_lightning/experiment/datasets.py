"""An experiment's data: the clients' parts, the test set and the guiding set."""

import logging
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from fl_common.errors import UserError, check_choice, check_count, check_range
from fl_common.limits import check_image_size
from fl_common.training_data import spread
from fl_lightning import guiding
from fl_lightning.core.publication import SCORES, SIZES
from fl_lightning.data import catalog, partition
from fl_lightning.data.client_data import ClientData
from fl_lightning.data.columns import VOCABULARY
from fl_lightning.data.images import ImageSet
from fl_lightning.experiment.models import Inputs
from fl_lightning.experiment.private_data import public_classes, reads_as_public
from fl_lightning.experiment.saved_partition import SavedPartition
from fl_lightning.experiment.settings import Settings
from fl_lightning.guiding.public import SOURCES

log = logging.getLogger("fl_lightning")
PARTITIONS = ("iid", "dirichlet", "shards", "client")
GENERATED_PER_CLASS = 32


@dataclass
class Data:
    settings: Settings  # completed by what the data says
    inputs: Inputs
    clients: dict[str, ClientData]
    test: Any
    partition: SavedPartition


def viewed(images: ImageSet, inputs: Inputs, *, augment: bool = False) -> ImageSet:
    return images.with_options(
        size=inputs.size, mean=inputs.mean, std=inputs.std, resize=inputs.resize, augment=augment
    )


def load_data(settings: Settings) -> Data:
    check_range("train_fraction", settings.train_fraction, 0, 1, exclusive=True)
    check_range("holdout", settings.holdout, 0, 0.9)
    check_range("client_holdout", settings.client_holdout, 0, 0.9)
    check_image_size(1 if settings.image_size is None else settings.image_size)
    check_count("test_samples", 1 if settings.test_samples is None else settings.test_samples)
    saved = SavedPartition.read(settings) if settings.partition.lower().endswith(".json") else None
    if saved is None:
        check_choice("partition", settings.partition, PARTITIONS)
    elif "client_holdout" not in settings.given:
        settings = replace(settings, client_holdout=saved.client_holdout)
    by_client = settings.partition == "client" or bool(saved and saved.names)
    is_open = not {"partition", "clients", "alpha"} & settings.given
    columns = {kind: getattr(settings, f"{kind}_column") for kind in VOCABULARY}
    if not (by_client or is_open):
        if columns["client"] not in ("auto", "none"):
            raise UserError(
                "--client-column would have no effect, since --partition, --clients or --alpha decides the clients. "
                "Give --partition client, or --client-column none."
            )
        columns["client"] = "none"
    log.info(f"Loading {settings.dataset}.")
    splits = catalog.load(
        str(settings.dataset),
        settings.data,
        image_size=settings.image_size,
        by_client=by_client,
        columns=columns,
        classes=public_classes(settings),
        exact_size=bool(settings.classes) and not reads_as_public(settings, SIZES),
    )
    if splits.has_clients_test_samples and not reads_as_public(settings, SCORES):
        log.warning("The test samples are the clients' own, so the run is not scored on them: no epsilon covers that.")
        splits = replace(splits, test=None, test_client_ids=None)
    if splits.client_ids and is_open:
        settings = replace(settings, partition="client")
    size, channels = settings.image_size or splits.train.pixels.shape[1], splits.train.pixels.shape[3]
    inputs = Inputs.choose(settings, list(splits.train.classes), size, channels)
    train, test = viewed(splits.train, inputs, augment=settings.augment), splits.test and viewed(splits.test, inputs)
    # The same for every seed, so that runs are scored on the same samples.
    order = np.random.default_rng(0).permutation(len(train))
    candidates = np.argsort(-_ranks(len(train))) if settings.client_holdout else order
    held = candidates[: round(settings.holdout * len(order))]
    rest = order[~np.isin(order, held)]
    rows = np.sort(rest[: max(1, round(settings.train_fraction * len(order)))])
    plain = viewed(splits.train, inputs)
    scored: Any = Subset(plain, np.sort(held).tolist()) if len(held) else test
    if scored is None and not settings.client_holdout and reads_as_public(settings, SCORES):
        log.info("The data has no test split, so no accuracy is measured. --holdout 0.1 sets a tenth aside for that.")
    elif scored is not None and settings.test_samples:
        scored = Subset(scored, sorted(spread(len(scored), settings.test_samples)))
    parts = _saved_parts(settings, saved, len(train), rows) if saved else _split(settings, splits, rows)
    used = _set_aside(settings, parts, len(train))
    if saved and saved.has_own_held_out_rows:
        used = replace(used, val=saved.val, test=saved.test)
    if saved:
        used.names = saved.names
    elif settings.partition == "client":
        used.names = np.unique(np.array(splits.client_ids)[rows]).tolist()
    clients = {}
    for position, name in enumerate(used.names or range(len(parts))):
        val, own_test = (_rows(plain, own[position]) if len(own[position]) else None for own in (used.val, used.test))
        clients[str(name)] = ClientData(_rows(train, used.train[position]), val, own_test)
    if used.names:
        _add_own_test_data(clients, splits, inputs, np.sort(held))
    if reads_as_public(settings, SIZES):
        log.info(
            f"Data: {sum(map(len, used.train)):,} training, {splits.validation_size:,} validation and "
            f"{len(scored or ()):,} test samples; {len(inputs.classes):,} classes; {len(parts):,} clients."
        )
    split = f"Dir({settings.alpha:g})" if settings.partition == "dirichlet" else settings.partition
    log.info(f"Images of {size} px, split among the clients by {split}.")
    if len(held) and splits.test:
        log.info(f"The test samples are those of --holdout; the test split's {len(splits.test):,} are not used.")
    if left := len(rows) - len(np.unique(np.concatenate([*parts, *used.val, *used.test]))):
        log.warning(f"{settings.partition} gives {left:,} of the {len(rows):,} training samples to no client.")
    cohort = settings.clients_per_round
    cohort = cohort if "clients_per_round" in settings.given else min(cohort, len(parts))
    settings = replace(settings, clients=len(parts), clients_per_round=cohort, image_size=size)
    return Data(settings, inputs, clients, scored, used)


def _ranks(size: int) -> np.ndarray:
    """One order for all seeds and partitions. Clients are tested on the lowest, and tuning is scored on the highest."""
    return np.random.default_rng(1).permutation(size)


def _set_aside(settings: Settings, parts: list[np.ndarray], size: int) -> SavedPartition:
    """Each client's rows to train on, and those of --client-holdout.

    While --holdout tunes, the rows that would be a client's test data are not used, and others take their place.
    """
    nothing = [part[:0] for part in parts]
    if not settings.client_holdout:
        return SavedPartition(parts, nothing, nothing, nothing)
    ranks, kept, set_aside, unused = _ranks(size), [], [], []
    for part in parts:
        rest = part[np.argsort(ranks[part])]
        whole = len(part) / (1 - settings.holdout)  # what it has when nothing is held out
        for _ in range(2 if settings.holdout else 1):
            count = min(max(1, round(settings.client_holdout * whole)), max(len(rest) - 1, 0))
            held, rest = rest[:count], rest[count:][::-1]
        kept.append(np.sort(rest))
        set_aside.append(np.sort(held))
        unused.append(np.setdiff1d(part, np.concatenate([rest, held])))
    return SavedPartition(kept, nothing, set_aside, unused, settings.client_holdout)


def _rows(images: ImageSet, rows: Any) -> Subset[Any]:
    return Subset(images, rows)


def _add_own_test_data(
    clients: dict[str, ClientData], splits: catalog.Splits, inputs: Inputs, held: np.ndarray
) -> None:
    """Where the data says whose a test image is. What --client-holdout has set aside then serves for validation."""
    if not (splits.test and splits.test_client_ids):
        return
    images, ids = viewed(splits.test, inputs), np.array(splits.test_client_ids)
    rows = np.arange(len(ids))
    if len(held):
        images, ids, rows = viewed(splits.train, inputs), np.array(splits.client_ids)[held], held
    own = {str(ids[part[0]]): _rows(images, rows[part]) for part in partition.by_client(ids)}
    for name, client in clients.items():
        clients[name] = ClientData(client.train, client.test, own.pop(name, None))
    if own:
        log.warning(f"{len(own):,} clients, such as {next(iter(own))}, have only test data. It counts in test/ alone.")


def _split(settings: Settings, splits: catalog.Splits, rows: np.ndarray) -> list[np.ndarray]:
    labels = splits.train.targets[rows]
    match settings.partition:
        case "iid":
            parts = partition.iid(labels, settings.clients, settings.seed)
        case "dirichlet":
            parts = partition.dirichlet(
                labels, settings.clients, settings.alpha, settings.seed, settings.min_size, cap=settings.dirichlet_cap
            )
        case "shards":
            parts = partition.shards(labels, settings.clients, settings.shards_per_client, settings.seed)
        case "client" if splits.client_ids:
            parts = partition.by_client(np.array(splits.client_ids)[rows])
        case _:
            raise UserError(
                f"--partition client needs a client column or client folders, and {settings.dataset} has none."
            )
    return [rows[part] for part in parts]


def _saved_parts(settings: Settings, saved: SavedPartition, size: int, rows: np.ndarray) -> list[np.ndarray]:
    last = max(part.max(initial=0) for part in (*saved.dealt, *saved.val, *saved.test))
    if last >= size:
        raise UserError(f"{settings.partition} has the index {last}, outside the dataset of {size:,} training samples.")
    is_kept = np.isin(np.arange(size), rows)
    return [part[is_kept[part]] for part in saved.dealt]


def load_guiding(settings: Settings, inputs: Inputs, out: Path) -> tuple[ImageSet, guiding.Selection | None]:
    """The guiding images, and the selection that they came from if they are part of a public set."""
    source, few_classes, selection = settings.guide_data, len(inputs.classes) <= 10, None
    if settings.guide_images is not None:
        check_count("guide_images", settings.guide_images)
    if public := _public_set(settings):
        selection = _selection(settings, inputs, public, out)
        count = settings.guide_classes or min(20 if few_classes else 40, len(public.ids))
        chosen = selection.choose(count, public.ids, settings.guide_level, settings.seed)
        images = public.images(chosen, settings.guide_images, inputs.size)
    elif settings.guide_level != "low":
        raise UserError(
            f"--guide-level {settings.guide_level} needs a public set to draw from: tiny-imagenet or imagenet."
        )
    elif source == "generated":
        count = min(settings.guide_classes or (10 if few_classes else 30), len(inputs.classes))
        names = sorted(random.Random(0).sample(inputs.classes, count))
        per_class = settings.guide_images if "guide_images" in settings.given else None
        images = guiding.generated_images(
            names, per_class or GENERATED_PER_CLASS, model=settings.llm_model, image_model=settings.image_model
        )
    elif source == "fonts":
        images = guiding.rendered_digits(side=inputs.size)
    else:
        images = catalog.load(source, settings.data, image_size=inputs.size).train
    log.info(f"Guiding task: {len(images):,} images of {len(images.classes)} classes from {source}.")
    return viewed(images, inputs), selection


def _public_set(settings: Settings) -> guiding.PublicSet | None:
    source, name = settings.guide_data, catalog.known_name(settings.guide_data)
    try:
        if name in ("tiny-imagenet", "imagenet"):
            root = catalog.data_folder(settings.data)
            beside = [
                path
                for path in root.parent.glob("*")
                if path.is_dir() and catalog.known_name(catalog.plain(path.name)) == name
            ]
            within = root.is_dir() and any(
                catalog.known_name(catalog.plain(path.name)) == name for path in root.iterdir()
            )
            # --data may be the clients' own folder, which a download must not land in.
            is_own = catalog.guess(settings.data) == "custom" or catalog.known_name(catalog.plain(root.name))
            data = root if within or not is_own else root.parent if beside else None
            return guiding.PublicSet(catalog.locate(name, data, own_folder=False))
        if name or source in ("generated", "fonts") or not (path := catalog.own_path(source, settings.data)).is_dir():
            return None
    except UserError as error:
        raise UserError(f"FedEGG's guiding data (--guide-data): {error}") from error
    public = guiding.PublicSet(path)
    return public if public.is_imagenet else None


def _selection(settings: Settings, inputs: Inputs, public: guiding.PublicSet, out: Path) -> guiding.Selection:
    if settings.guide_level == "high":
        return guiding.Selection("a random draw", {})
    # A resumed run keeps its own, whatever has become of the cache or the key.
    saved = out / "guiding.json"
    if (settings.resume and saved.exists()) or settings.guide_source not in SOURCES:
        path = saved if settings.resume and saved.exists() else Path(settings.guide_source).expanduser()
        selection = guiding.Selection.load(path)
        log.info(f"Guiding classes come from {selection.source}, as saved in {path}")
        return selection
    return guiding.select(inputs.classes, public.ids, settings.guide_source, settings.llm_model)
