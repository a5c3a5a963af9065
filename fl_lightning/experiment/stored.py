"""Opening a finished run of a recipe or of `fl-lightning train`."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import nn

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import load_tree, read_json
from fl_callbacks.maths.wide_head import WideHead
from fl_lightning.client.solo_trainer import lightning_of
from fl_lightning.core.limits import check_image_size
from fl_lightning.experiment.models import Classifier, Inputs, build_network, read_weights
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS, Settings
from fl_lightning.run.folder import CHECKPOINT

log = logging.getLogger("fl_lightning")


def settings_of_run(run: Path, trust_code: bool) -> Settings:
    if not (run / "model.json").exists():
        raise UserError(
            f"{run} is not a run of a recipe or of `fl-lightning train`. Load model.safetensors into your module."
        )
    return resolve({}, PRESETS, str(run / "config.yaml"), trust_code=trust_code)


def load_latest_weights(network: nn.Module, run: Path) -> None:
    """A run that has not finished has them in its checkpoint."""
    if (run / "summary.json").exists() or not (run / CHECKPOINT).exists():
        network.load_state_dict(read_weights(run / "model.safetensors"))
        return
    saved = load_tree(run / CHECKPOINT)
    log.warning(
        f"The run in {run} has not finished. Its model is that of its checkpoint, after round {saved['round']}."
    )
    prefix = "" if lightning_of(network) else Classifier.export_prefix
    network.load_state_dict({name.removeprefix(prefix): value for name, value in saved["model"].items()})


def load_model(run: str | Path, *, trust_code: bool = False) -> nn.Module:
    """The final model of a run of a recipe or `fl-lightning train`, in eval mode, with AFL's wide head if it has one.

    The run's model.json gives the class names, and the size and normalisation of the inputs. Python files that
    came with the folder are imported only with `trust_code`.
    """
    run = Path(run).expanduser()
    settings = replace(settings_of_run(run, trust_code), pretrained=False, weights=None)
    inputs = Inputs(**read_json(run / "model.json"))
    check_image_size(inputs.size)
    network = build_network(settings, inputs)
    load_latest_weights(network, run)
    if (run / "wide_head.safetensors").exists():
        WideHead.load(run / "wide_head.safetensors").attach(network)
    return network.eval()
