"""Opening the models of a stored run."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from fl_callbacks.maths.wide_head import WideHead
from fl_common.errors import UserError
from fl_common.files import load_tree, read_json
from fl_common.isolation import own_randomness
from fl_common.json_text import parsed_json
from fl_common.limits import check_image_size
from fl_lightning.core.tensors import is_dense
from fl_lightning.experiment.models import Classifier, Inputs, build_network, read_weights
from fl_lightning.experiment.plugins import admit, imported
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS, Settings
from fl_lightning.run import private_folder
from fl_lightning.run.client_models import ClientModels, load_some
from fl_lightning.run.fingerprints import blueprint
from fl_lightning.run.folder import CHECKPOINT
from fl_lightning.run.frozen_base import changes_in_base
from fl_lightning.site.solo_trainer import lightning_of

log = logging.getLogger("fl_lightning")


def settings_of_run(run: Path, trust_code: bool, *, only_model: bool = False) -> Settings:
    if not (run / "model.json").exists():
        raise UserError(
            f"{run} is not a run of a recipe or of `fl-lightning train`. Load model.safetensors into your module."
        )
    return resolve({}, PRESETS, str(run / "config.yaml"), trust_code=trust_code, only_model=only_model)


def _latest_weights(run: Path, prefix: str) -> tuple[dict[str, Any], dict[str, str]]:
    """With the hashes of the frozen base, if that is not among them. An unfinished run has them in its checkpoint."""
    if (run / "summary.json").exists() or not (run / CHECKPOINT).exists():
        weights = read_weights(run / "model.safetensors")
        with safe_open(run / "model.safetensors", "pt") as file:
            return weights, parsed_json((file.metadata() or {}).get("base", "{}"), run / "model.safetensors")
    saved = load_tree(run / CHECKPOINT)
    log.warning(
        f"The run in {run} has not finished. Its model is that of its checkpoint, after round {saved['round']}."
    )
    weights, base = saved["model"], saved.get("base", {})
    return {key.removeprefix(prefix): weights[key] for key in weights}, {k.removeprefix(prefix): base[k] for k in base}


def load_latest_weights(network: nn.Module, run: Path, build_base: Callable[[], nn.Module] | None = None) -> None:
    """`build_base` gives the network with its pretrained weights, where the run holds only their hashes."""
    weights, base = _latest_weights(
        run, getattr(network, "export_prefix", "" if lightning_of(network) else Classifier.export_prefix)
    )
    if base and build_base:
        load_some(network, build_base().state_dict())
    prefix = getattr(network, "export_prefix", "")
    if changed := changes_in_base(network, {prefix + key.removeprefix(prefix): base[key] for key in base}):
        raise UserError(
            f"The run in {run} had another frozen base: {changed[0]} differs. Load the same pretrained weights, or "
            "use the same seed, as that run."
        )
    state = network.state_dict()
    for key in load_some(network, weights):
        is_in_base = key.removeprefix(prefix) in base or (base and ".original_module." in key)
        if isinstance(state[key], Tensor) and is_dense(state[key]) and not is_in_base:
            raise UserError(f"{type(network).__name__} is not the model of the run in {run}, which has no {key}.")


def _from_settings(run: Path, trust_code: bool) -> nn.Module:
    settings, inputs = settings_of_run(run, trust_code, only_model=True), Inputs(**read_json(run / "model.json"))
    check_image_size(inputs.size or 1)
    network = build_network(replace(settings, pretrained=False, weights=None), inputs)
    load_latest_weights(network, run, lambda: build_network(settings, inputs))
    return network


def _from_blueprint(run: Path, trust_code: bool) -> nn.Module:
    cure = "Build it yourself, and call load_model(run, module=...)."
    if not (run / "module.json").exists():
        raise UserError(f"{run} is not a run of a recipe or of `fl-lightning train`, and names no module. {cure}")
    stored = read_json(run / "module.json")
    if "." in (reference := str(stored["class"])).rpartition(":")[2]:
        raise UserError(f"The module of the run in {run} is {reference}, which cannot be imported. {cure}")
    try:
        admit(reference, run, trust_code)
        kind = imported(reference)
        inspect.signature(kind).bind(**stored["arguments"])
    except (UserError, TypeError) as error:
        raise UserError(f"{str(error).rstrip('.')}. {cure}") from error
    with own_randomness(0):
        module = kind(**stored["arguments"])
    if blueprint(module)["hash"] != stored["hash"]:
        raise UserError(f"{reference} with the stored arguments is not the module of the run in {run}. {cure}")
    load_latest_weights(module, run)
    return module  # type: ignore[no-any-return]


def load_model(
    run: str | Path, *, client: str | int | None = None, module: nn.Module | None = None, trust_code: bool = False
) -> nn.Module:
    """Return the final model of a run, in eval mode, with AFL's wide head if it has one.

    Args:
        run: The run's folder. After a recipe or `fl-lightning train`, its model.json gives the class names, and the
            size and normalisation of the inputs.
        client: A client's name or position, to get that client's personal model.
        module: A module to load the weights into, in place of a new one. A script's module needs this, unless its class
            can be imported and its arguments are numbers and strings that it keeps under their names.
        trust_code: Whether to import Python files that came with the folder.
    """
    run = Path(run).expanduser()
    own = _own_tensors(run, client)
    if module is not None:
        load_latest_weights(module.train(), run)  # as the tensors were saved: `eval` may merge an adapter
    else:
        module = (_from_settings if (run / "model.json").exists() else _from_blueprint)(run, trust_code)
    load_some(module, own)
    if (run / "wide_head.safetensors").exists():
        WideHead.load(run / "wide_head.safetensors").attach(module)
    return module.eval()


def _own_tensors(run: Path, client: str | int | None) -> dict[str, Tensor]:
    models = ClientModels.of_run(run)
    if client is None:
        if models and not models.has_global_model:
            log.warning(
                f"The run in {run} has no global model, since its clients keep some tensors local. Those tensors are "
                "untrained in the model returned. Give client= to load a client's trained model."
            )
        return {}
    if models is None and private_folder.find(run):
        private_folder.require(run)
    if models is None:
        raise UserError(f"The run in {run} keeps no record of its clients. Leave out client=.")
    if models.with_files and not (run / "summary.json").exists():
        raise UserError(f"The run in {run} has not finished, so it has no clients' models yet. Resume it.")
    return models.tensors_of(client)
