"""A frozen base, which checkpoints hold only as hashes; and PEFT's adapters, which are saved in its own format."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fl_common.errors import UserError
from fl_common.isolation import is_large_and_frozen
from fl_lightning.core.tensors import GlobalValues
from fl_lightning.data.shard import hash_tensors

log = logging.getLogger("fl_lightning")


def adapted_models(module: nn.Module) -> dict[str, Any]:
    """The outermost layers that carry PEFT adapters, by name."""
    found: dict[str, Any] = {}
    for name, layer in module.named_modules():
        is_inside = any(name.startswith(f"{outer}.") or not outer for outer in found)
        if not is_inside and getattr(layer, "peft_config", None) and hasattr(layer, "save_pretrained"):
            found[name] = layer
    return found


def _under_adapters(module: nn.Module) -> set[nn.Parameter]:
    """The parameters of adapted models that belong to no adapter."""
    return {
        parameter
        for model in adapted_models(module).values()
        for name, parameter in model.named_parameters()
        if not set(name.split(".")) & set(model.peft_config)
    }


class FrozenBase:
    """The large frozen parameters, and all that are frozen under an adapter, for as long as they keep their values."""

    def __init__(self, module: nn.Module, start: GlobalValues) -> None:
        self._module, self._start = module, start
        adapted, self._first_buffers = _under_adapters(module), start.statistics.clone()
        names = {
            own: name
            for name, own in start.tensors.parameters.items()
            if name in start.others and (is_large_and_frozen(own) or (own in adapted and not own.requires_grad))
        }
        state = module.state_dict(keep_vars=True) if names else {}
        # By its key in the state dict, which a tied parameter has two of.
        self._names = {key: names[own] for key, own in module.named_parameters(remove_duplicate=False) if own in names}
        # PEFT keeps the unused first version of a head that it trains, and that is often unseeded.
        hashed = [key for key in self._names if key in state and ".original_module." not in key]
        self._hashes = {key: hash_tensors([state[key]]) for key in hashed}

    def split(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """A state dict without the base, and the hashes that stand for it."""
        changed = self._start.changed_others | set(self._start.differing(set(self._names.values())))
        base = {key for key, name in self._names.items() if name not in changed}
        rest = {key: value for key, value in state.items() if key not in base}
        return rest, {key: digest for key, digest in self._hashes.items() if key in base}

    def save_adapters(self, folder: Path) -> None:
        models, tensors = adapted_models(self._module), self._start.tensors
        inside = {parameter for model in models.values() for parameter in model.parameters()}
        if any(tensors[name] in inside for name in tensors.local):
            log.warning(
                "Each client has its own adapter, so none is written. To save a client's, get its model from "
                "client_model or load_model(client=...)."
            )
            return
        for name, model in models.items():
            try:
                model.save_pretrained(folder if len(models) == 1 else folder / name)
            except OSError as error:
                raise UserError(f"Could not write {folder}: {error}. Check that the disk has room.") from error
        adapted = _under_adapters(self._module)
        trained = [*tensors.weight_names, *sorted(self._start.changed_others)]
        configs = [config for model in models.values() for config in model.peft_config.values()]
        holds_biases = any(getattr(config, "bias", "none") != "none" for config in configs)
        beside = [name for name in trained if tensors[name] in adapted and not (holds_biases and name.endswith("bias"))]
        if models and not self._first_buffers.equal(tensors.read_statistics()):
            beside.append("a buffer, such as BatchNorm's")
        if beside:
            log.warning(
                f"The run has changed {beside[0]}, which no adapter holds. The adapter alone is therefore not the "
                "trained model: load model.safetensors."
            )


def changes_in_base(module: nn.Module, hashes: Mapping[str, str]) -> list[str]:
    state = module.state_dict() if hashes else {}
    return [key for key, digest in hashes.items() if key not in state or hash_tensors([state[key]]) != digest]
