"""The clients of an experiment on DataModules: one for each site, or one whose training set is divided.

DataModules are built and set up under one seed in every run, so that all seeds have the same data.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule

from fl_common.errors import UserError
from fl_common.isolation import CPU, own_randomness
from fl_common.plain_values import digest_of
from fl_common.steps import tensors_in
from fl_common.training_data import spread
from fl_lightning.core.plan import Plan
from fl_lightning.core.publication import CLASSES
from fl_lightning.data import partition
from fl_lightning.data.built_in import Tables, Texts
from fl_lightning.data.client_data import SPLITS, ClientData, Reading, SiteData, read_site
from fl_lightning.data.data_fingerprints import sample_fingerprint
from fl_lightning.data.labelled_rows import NOBODY
from fl_lightning.data.loader_parts import LoaderParts
from fl_lightning.data.shard import Shard
from fl_lightning.experiment import splitting
from fl_lightning.experiment.classes import built, class_at
from fl_lightning.experiment.description import site_specs
from fl_lightning.experiment.loaded import Data
from fl_lightning.experiment.models import Inputs
from fl_lightning.experiment.private_data import SIMULATING, reads_as_public
from fl_lightning.experiment.saved_partition import SavedPartition
from fl_lightning.experiment.settings import Settings
from fl_lightning.run.fingerprints import DATA
from fl_lightning.site.site_setup import reading_for

log = logging.getLogger("fl_lightning")
DATA_SEED = 0


def load_datamodules(settings: Settings, only_site: str | None = None) -> Data:
    """With `only_site`, no other site's DataModule is built, and no other site's file is read."""
    settings, saved = splitting.saved_partition(settings)
    specs = specs_of(settings)
    if only_site and "" in specs:
        specs[""]["init_args.data"] = {only_site: specs[""]["init_args.data"][only_site]}
    if _asks_the_data(settings, specs) and not reads_as_public(settings, CLASSES):
        raise UserError(
            "A private run cannot take its classes or its scaling from the data, since the privacy guarantee would "
            f"not cover them. Use a custom module and DataModule, in which they are fixed. {SIMULATING}"
        )
    reading, datamodules, sites = _reading(settings), [], []
    for position, (name, spec) in enumerate(specs.items()):
        if only_site and name not in ("", only_site):
            continue
        kind = class_at(spec["class_path"])
        with own_randomness(DATA_SEED + position):
            datamodules.append(built(f"sites.{name}" if name else "data", kind, spec))
        sites.append(read_site(datamodules[-1], position, name or kind.__name__, reading))
    inputs = _inputs(settings, datamodules, sites)
    data = _divided(settings, inputs, sites[0], saved) if "" in specs else _as_sites(settings, inputs, sites)
    shards = [shard for site in sites for shard in (site.train, *site.held_out.values())]
    data.fingerprints[DATA] = digest_of([sample_fingerprint(shards), _client_ids(sites[0].train, "train")])
    data.settings = splitting.with_clients(data.settings, len(data.clients))
    return data


def specs_of(settings: Settings) -> dict[str, dict[str, Any]]:
    """By site; one DataModule for all has the name "". Sites of tables or texts share their classes and scale."""
    common = settings.arguments["data"]
    specs = site_specs(common, settings.arguments.get("sites", {}))
    if specs and settings.partition != "client":
        raise UserError(f"partition is {settings.partition}, but the clients are those under `sites:`. Leave it out.")
    if specs and "clients" in settings.given and settings.clients != len(specs):
        raise UserError(f"clients is {settings.clients}, but there are {len(specs)} under `sites:`. Leave it out.")
    if not specs or class_at(common["class_path"]) not in (Tables, Texts):
        return specs or {"": common}
    files = {name: spec.pop("init_args.data", None) for name, spec in specs.items()}
    first = next(iter(specs.values()))
    if any(spec != first for spec in specs.values()) or not all(files.values()):
        raise UserError(
            "With Tables or Texts, each entry under `sites:` must give `data`, and all other arguments must be the "
            "same for all sites."
        )
    return {"": first | {"init_args.data": files}}


def _asks_the_data(settings: Settings, specs: Mapping[str, Mapping[str, Any]]) -> bool:
    return ":" not in settings.model or any(hasattr(class_at(own["class_path"]), "offers") for own in specs.values())


def _reading(settings: Settings) -> Reading:
    """A DataModule may ask its trainer how long the fit is."""
    work: dict[str, Any] = {"local_epochs": settings.local_epochs or 1, "local_steps": settings.local_steps}
    work |= {"accumulate_grad_batches": settings.accumulate_grad_batches, "local_state": settings.local_state}
    return reading_for(LightningModule(), Plan((), settings.rounds, 0, seed=DATA_SEED, **work))


def _inputs(settings: Settings, datamodules: Sequence[Any], sites: Sequence[SiteData]) -> Inputs:
    """What the model is told of the data."""
    first = datamodules[0]
    offers = {name: getattr(first, name) for name in getattr(first, "offers", ())}
    classes = list(getattr(first, "classes", ())) if offers else []
    for site, other in zip(sites, datamodules, strict=True):
        if offers and (other.classes != classes or any(getattr(other, name) != offers[name] for name in offers)):
            raise UserError(f"{site.name} and {sites[0].name} differ in their classes or channels. Give `classes`.")
    if ":" not in settings.model:
        return _of_images(settings, sites, classes)
    inputs = Inputs(classes, offers.get("image_size", 0), [], [], offers=offers)
    if isinstance(first, Tables) and first.records.scale_by == "all":
        mean, deviation = first.records.scale_of_all
        scale = np.where(np.isfinite(deviation), deviation, 0).tolist()
        inputs = replace(inputs, mean=mean.tolist(), std=scale)
    return replace(inputs, features=first.records.feature_names) if isinstance(first, Tables) else inputs


def _of_images(settings: Settings, sites: Sequence[SiteData], classes: list[str]) -> Inputs:
    """For a network that is chosen by name. The DataModule has normalised the images already."""
    with own_randomness(DATA_SEED):
        shape = tensors_in(sites[0].train.batch([0], CPU))[0].shape[1:]
    if len(shape) != 3 or shape[1] != shape[2]:
        raise UserError(
            f"{settings.model} takes square images, and the DataModule's samples have the shape {tuple(shape)}. "
            "Give a custom module, as --model module:Class."
        )
    if not classes:
        shards = [shard for site in sites for shard in (site.train, *site.held_out.values())]
        classes = list(map(str, range(max(int(shard.labels().max()) for shard in shards) + 1)))
    return Inputs(classes, shape[1], [0.0] * shape[0], [1.0] * shape[0])


def _reported_split(held_out: Sequence[Mapping[str, Any]]) -> str:
    """The set that final runs are judged by, whose place the holdout takes."""
    splits = {split for own in held_out for split in own}
    return "val" if splits == {"val"} else "test"


def _as_sites(settings: Settings, inputs: Inputs, sites: Sequence[SiteData]) -> Data:
    if settings.test_samples:
        raise UserError("test_samples would have no effect, since with `sites:` the server has no test set.")
    reported, clients = _reported_split([site.held_out for site in sites]), {}
    for site in sites:
        train, held_out = site.train, dict[str, Any](site.held_out)
        if settings.holdout or settings.client_holdout or settings.train_fraction < 1:
            if settings.client_holdout and "test" in held_out:
                raise UserError(f"The site {site.name} already has test data. Leave out client_holdout.")
            parts = LoaderParts(train)
            split = splitting.split_rows(settings, len(train), _no_labels, [site.name] * len(train), None)
            train = parts.for_training(split.used.train[0])
            if settings.client_holdout:
                held_out["test"] = parts.for_scoring(split.used.test[0])
            elif settings.holdout:
                held_out[reported] = parts.for_scoring(split.held)
        clients[site.name] = ClientData(train, held_out.get("val"), held_out.get("test"))
    return Data(settings, inputs, clients, None, None)


def _no_labels() -> np.ndarray:
    return np.zeros(0, int)


def _client_ids(shard: Shard, split: str) -> list[str] | None:
    """Whose each sample is, if the DataModule says so."""
    ids = list(map(str, shard.datamodule.client_ids(split))) if _names_clients(shard) else []
    if ids and len(ids) != len(shard):
        raise UserError(f"client_ids({split!r}) has {len(ids):,} entries, for {len(shard):,} samples.")
    return ids if set(ids) - {NOBODY} else None


def _names_clients(shard: Shard) -> bool:
    return callable(getattr(shard.datamodule, "client_ids", None))


def _divided(settings: Settings, inputs: Inputs, whole: SiteData, saved: SavedPartition | None) -> Data:
    ids, parts = _client_ids(whole.train, "train"), LoaderParts(whole.train)
    if ids and splitting.is_left_to_the_data(settings):
        settings = replace(settings, partition="client")

    def labels() -> np.ndarray:
        try:
            found = whole.train.labels().numpy()
        except UserError:
            found = _no_labels()
        if len(found) != len(whole.train):
            raise UserError(
                f"The partition {settings.partition} needs one class label for each sample, and {whole.name} has "
                "none. Give `partition: iid`, or each client's data under `sites:`."
            )
        return found

    split = splitting.split_rows(settings, len(whole.train), labels, ids, saved)
    used, reported = split.used, _reported_split([whole.held_out])
    names = list(map(str, used.names or range(len(used.train))))
    own: dict[str, dict[str, Any]] = {name: {} for name in names}
    server: dict[str, Any] = dict(whole.held_out)
    if split.held.size:
        server[reported] = parts.for_scoring(split.held)
    for name in SPLITS if used.names and ids else ():
        owners = _client_ids(whole.held_out[name], name) if name in whole.held_out else None
        if owners and name == reported and split.held.size:  # the holdout is scored as the set that it replaces
            owners = np.array(ids)[split.held].tolist()
        if owners:
            server[name] = _hand_out(server[name], np.array(owners), name, own)
    clients = {}
    for position, name in enumerate(names):
        if used.test[position].size and "test" in own[name]:
            raise UserError(f"The client {name} already has test data. Leave out client_holdout.")
        val, test = (own[name].get(part) or parts.for_scoring(getattr(used, part)[position]) for part in SPLITS)
        clients[name] = ClientData(parts.for_training(used.train[position]), val, test)
    for name in [name for name in own if name not in clients]:  # a site that is only tested on
        clients[name] = ClientData(parts.for_training(split.held[:0]), own[name].get("val"), own[name].get("test"))
    if settings.test_samples and (scored := server.get(reported)):
        server[reported] = LoaderParts(scored).for_scoring(np.sort(spread(len(scored), settings.test_samples)))
    log.info(f"{whole.name} is split among the clients by {splitting.name_of_split(settings)}.")
    return Data(settings, inputs, clients, server.get("test"), used, server.get("val"))


def _hand_out(shard: Shard, owners: np.ndarray, split: str, own: dict[str, dict[str, Any]]) -> Shard | None:
    """Give each client its samples of a held-out set. Returns those that are nobody's, which the server keeps."""
    parts = LoaderParts(shard)
    for rows in partition.by_client(owners):
        if (name := str(owners[rows[0]])) != NOBODY:
            own.setdefault(name, {})[split] = parts.for_scoring(rows)
    return parts.for_scoring(np.flatnonzero(owners == NOBODY))
