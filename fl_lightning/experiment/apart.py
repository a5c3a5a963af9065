"""An experiment whose parties are apart: a site reads only its own entry under `sites:`, and the coordinator none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fl_common.errors import UserError
from fl_common.limits import check_image_size
from fl_lightning.data.built_in import Tables
from fl_lightning.executors.remote.agreement import differing, printable
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.experiment import splitting
from fl_lightning.experiment.classes import class_at
from fl_lightning.experiment.datamodule_data import load_datamodules, specs_of
from fl_lightning.experiment.loaded import Data
from fl_lightning.experiment.models import Inputs
from fl_lightning.experiment.private_data import check_private_data
from fl_lightning.experiment.resolve import as_config
from fl_lightning.experiment.settings import Settings
from fl_lightning.run.agreeing import shared_terms


def site_names(settings: Settings) -> list[str]:
    """In the order of the simulation's clients. What the sites could compute only together is refused."""
    if "sites" not in settings.arguments:
        raise UserError(
            "A deployment needs `sites:`, with each site's arguments for the DataModule under `data`. This "
            "experiment divides one dataset, which only a simulation can do."
        )
    for name in ("compile", "landscape", "test_samples"):
        if getattr(settings, name):
            raise UserError(f"{name} needs data at the coordinator, which has none. Leave it out.")
    specs = specs_of(settings)
    if "" not in specs:
        return list(specs)
    if (kind := class_at(specs[""]["class_path"])) is Tables and specs[""].get("init_args.scale_by") != "client":
        raise UserError(
            "In a deployment, a site cannot scale its features by other sites' rows. Give data.init_args.scale_by: "
            "client."
        )
    for name in ("holdout", "client_holdout", "train_fraction"):
        if getattr(settings, name) != getattr(Settings, name):
            raise UserError(f"{name} draws from the rows of all sites' {kind.__name__} at once. Leave it out.")
    return sorted(specs[""]["init_args.data"])


def load_own_data(settings: Settings, site: str) -> Data:
    if site not in (names := site_names(settings)):
        raise UserError(f"The kit belongs to {site}, but the experiment's sites are {', '.join(names)}.")
    check_private_data(settings)
    data = load_datamodules(settings, only_site=site)
    return replace(data, settings=splitting.with_clients(settings, len(names)))


def ask_about_data(settings: Settings, sites: RemoteSites) -> Data:
    """For the coordinator. It waits until all the sites have joined."""
    settings = splitting.with_clients(settings, len(sites.names))
    answers = sites.introduce(shared_terms(as_config(settings)))
    (first, inputs), *others = answers.items()
    for site, own in others:
        if parts := differing(inputs, own):
            part = min(parts, key=lambda name: name == "offers")
            raise UserError(
                f"The sites' data differ in their {printable(part)}: {first} has {printable(inputs.get(part))}, and "
                f"{site} has {printable(own.get(part))}. Set the same ones for all sites in the DataModule's "
                "arguments or its code."
            )
    return Data(settings, _as_inputs(inputs), {}, None, None)


def _as_inputs(answer: Mapping[str, Any]) -> Inputs:
    try:
        inputs = TypeAdapter(Inputs).validate_python(answer)
    except ValidationError:
        raise UserError("The sites' description of their data is refused: a part has the wrong type.") from None
    check_image_size(inputs.size or 1)
    return inputs
