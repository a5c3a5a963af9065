"""The clients and the test set of an experiment on images."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from fl_common.errors import UserError
from fl_common.limits import check_image_size
from fl_common.plain_values import digest_of
from fl_common.training_data import spread
from fl_lightning.core.publication import SCORES, SIZES
from fl_lightning.data import catalog, partition
from fl_lightning.data.client_data import ClientData
from fl_lightning.data.columns import IMAGE_COLUMNS
from fl_lightning.data.images import ImageSet
from fl_lightning.experiment import splitting
from fl_lightning.experiment.loaded import Data
from fl_lightning.experiment.models import Inputs
from fl_lightning.experiment.private_data import public_classes, reads_as_public
from fl_lightning.experiment.settings import Settings
from fl_lightning.run.fingerprints import DATA

log = logging.getLogger("fl_lightning")


def load_images(settings: Settings) -> Data:
    check_image_size(1 if settings.image_size is None else settings.image_size)
    settings, saved = splitting.saved_partition(settings)
    by_client = settings.partition == "client" or bool(saved and saved.names)
    is_open = splitting.is_left_to_the_data(settings)
    columns = {kind: getattr(settings, f"{kind}_column") for kind in IMAGE_COLUMNS}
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
        log.warning(
            "The test samples belong to the clients, so the run is not scored on them: the privacy guarantee would "
            "not cover those scores."
        )
        splits = replace(splits, test=None, test_client_ids=None)
    if splits.client_ids and is_open:
        settings = replace(settings, partition="client")
    size, channels = settings.image_size or splits.train.pixels.shape[1], splits.train.pixels.shape[3]
    inputs = Inputs.choose(settings, list(splits.train.classes), size, channels)
    train, plain = inputs.view_of(splits.train, augment=settings.augment), inputs.view_of(splits.train)
    split = splitting.split_rows(settings, len(train), lambda: train.targets, splits.client_ids, saved)
    held, used = split.held, split.used
    scored: Any = Subset(plain, held.tolist()) if len(held) else splits.test and inputs.view_of(splits.test)
    if scored is None and not settings.client_holdout and reads_as_public(settings, SCORES):
        log.info("The data has no test split, so no accuracy is measured. --holdout 0.1 sets a tenth aside for that.")
    elif scored is not None and settings.test_samples:
        scored = Subset(scored, sorted(spread(len(scored), settings.test_samples)))
    clients = {}
    for position, name in enumerate(used.names or range(len(used.train))):
        val, own_test = (_rows(plain, own[position]) if len(own[position]) else None for own in (used.val, used.test))
        clients[str(name)] = ClientData(_rows(train, used.train[position]), val, own_test)
    if used.names:
        _add_own_test_data(clients, splits, inputs, held)
    if reads_as_public(settings, SIZES):
        log.info(
            f"Data: {sum(map(len, used.train)):,} training, {splits.validation_size:,} validation and "
            f"{len(scored or ()):,} test samples; {len(inputs.classes):,} classes; {len(used.train):,} clients."
        )
    log.info(f"Images of {size} px, split among the clients by {splitting.name_of_split(settings)}.")
    if len(held) and splits.test:
        log.info(f"The test samples are those of --holdout; the test split's {len(splits.test):,} are not used.")
    settings = replace(splitting.with_clients(settings, len(clients)), image_size=size)
    data = Data(settings, inputs, clients, scored, used)
    if not catalog.known_name(str(settings.dataset)):
        contents = [own.fingerprint() for own in (splits.train, splits.test) if own]
        data.fingerprints[DATA] = digest_of([contents, splits.client_ids])
    return data


def _rows(images: ImageSet, rows: Any) -> Subset[Any]:
    return Subset(images, rows)


def _add_own_test_data(
    clients: dict[str, ClientData], splits: catalog.Splits, inputs: Inputs, held: np.ndarray
) -> None:
    """Where the data says whose a test image is. What --client-holdout has set aside then serves for validation."""
    if not (splits.test and splits.test_client_ids):
        return
    images, ids = inputs.view_of(splits.test), np.array(splits.test_client_ids)
    rows = np.arange(len(ids))
    if len(held):
        images, ids, rows = inputs.view_of(splits.train), np.array(splits.client_ids)[held], held
    own = {str(ids[part[0]]): _rows(images, rows[part]) for part in partition.by_client(ids)}
    for name, client in clients.items():
        clients[name] = ClientData(client.train, client.test, own.pop(name, None))
    if own:
        log.warning(
            f"{len(own):,} clients, such as {next(iter(own))}, have only test data. It counts in the test/ metrics, "
            "but not in the clients/ metrics."
        )
