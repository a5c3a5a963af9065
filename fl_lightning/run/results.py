"""What a finished run leaves: the global model, the clients' own, and any adapters."""

import json
from pathlib import Path

from torch import nn

from fl_common.errors import UserError
from fl_common.files import save_tensors
from fl_lightning.core.working_model import WorkingModel, copy_of_module
from fl_lightning.run.client_models import ClientModels, load_some
from fl_lightning.run.folder import exported, without_sparse
from fl_lightning.run.frozen_base import FrozenBase, adapted_models


def save_model(folder: Path, working: WorkingModel, base: FrozenBase) -> None:
    """The last use of `working`. Under an adapter the base is left out, since it lies where it was loaded from."""
    module, state, metadata = working.module, working.module.state_dict(), {"format": "pt"}
    if adapted_models(module):
        base.save_adapters(folder / "adapter")
        state, hashes = base.split(state)
        metadata["base"] = json.dumps(hashes)
    working.let_go()
    save_tensors(folder / "model.safetensors", without_sparse(exported(module, state)), durable=False, **metadata)


class Fitted:
    """What a trainer keeps of its last fit, to give out the clients' models."""

    def __init__(self, working: WorkingModel, models: ClientModels, why_no_copy: str | None) -> None:
        self._module, self._models, self._why_no_copy = working.module, models, why_no_copy
        tensors = working.tensors
        changing = {*tensors.weight_names, *tensors.statistic_names}
        state = {name: value for name, value in self._module.state_dict().items() if name in changing}
        # The user may go on to train the module.
        self._shared = {name: value.to("cpu", copy=True) for name, value in exported(self._module, state).items()}

    def client_model(self, client: str | int) -> nn.Module:
        own = self._models.tensors_of(client)
        if self._why_no_copy:
            raise UserError(
                f"client_model gives a copy of the module, but {self._why_no_copy}. Fit with out=, build a new "
                "module, and load into it with load_model(out, module=..., client=...)."
            )
        model = copy_of_module(self._module).train()  # as the tensors were saved: `eval` may merge an adapter
        load_some(model, self._shared | own)
        return model.eval()


def why_no_copy(working: WorkingModel) -> str | None:
    try:
        working.copied()
    except UserError as error:
        return str(error)
    return None
