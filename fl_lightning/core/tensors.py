"""A module's tensors, sorted by how a round treats them, and their global values."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fl_common.errors import UserError, suggestion
from fl_common.flat import Layout
from fl_common.isolation import spare_copy
from fl_common.steps import overrides
from fl_common.torch_internals import copy_each, is_persistent, own_tensors, still_share_memory
from fl_lightning.core.mapped_weights import move_into_own_memory


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


class ModelTensors:
    """Shared: the `weights`, which are trained, and the `statistics` (float buffers), which are averaged.
    Local: tensors that each client keeps for itself, and that never travel.
    Frozen: parameters that need no gradient. They travel only if the module moves them, as it does a teacher's.
    Constant: integer buffers. Sparse and non-persistent buffers count as attributes, not as tensors.
    """

    def __init__(
        self, module: nn.Module, local: Mapping[str, str] | None = None, thawing: Collection[str] = ()
    ) -> None:
        """`local` gives for each local tensor the method that keeps it so. `thawing` names parameters that count as
        weights though they are frozen now."""
        self.module = module
        self.keepers = local = local or {}
        self.parameters = dict(module.named_parameters())
        # Found by owner and name each time, since a module may replace a buffer instead of writing into it.
        self._slots = {
            f"{path}.{name}".lstrip("."): (layer, name)
            for path, layer in module.named_modules()
            for name, _ in layer.named_buffers(recurse=False)
            if is_persistent(layer, name)
        }
        if unknown := [name for name in local if name not in self.parameters and name not in self._slots]:
            options = [*self.parameters, *self._slots]
            raise UserError(f"The model has no tensor {unknown[0]!r} to keep local.{suggestion(unknown[0], options)}")
        self.local, self._first_structure = sorted(name for name in local if is_dense(self[name])), self._structure()
        shared = {name: parameter for name, parameter in self.parameters.items() if name not in local}
        self.weight_names = [name for name, parameter in shared.items() if parameter.requires_grad or name in thawing]
        self.weights = Layout(shared[name] for name in self.weight_names)
        self.frozen = [name for name, parameter in shared.items() if not (parameter.requires_grad or name in thawing)]
        buffers = [name for name in self._slots if name not in local]
        self.statistic_names = [name for name in buffers if self._is_statistic(name)]
        self.constants = [name for name in buffers if not self._is_statistic(name) and is_dense(self[name])]
        self.has_extra_state = any(overrides(layer, "get_extra_state") for layer in module.modules())
        self.device = next(iter(self.weights.tensors or self.parameters.values())).device

    def __getitem__(self, name: str) -> Tensor:
        return self.parameters[name] if name in self.parameters else getattr(*self._slots[name])

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.weight_names, self.weights.views(vector), strict=True))

    def replace_buffer(self, name: str, buffer: Tensor) -> None:
        setattr(*self._slots[name], buffer)

    def _is_statistic(self, name: str) -> bool:
        return self[name].is_floating_point() and is_dense(self[name])

    def _structure(self) -> dict[Any, Any]:
        """Parameters by identity, since some hooks rename them; buffers by place, since modules replace them."""
        found: dict[Any, Any] = {}
        for layer in self.module.modules():
            parameters, buffers = own_tensors(layer)
            for name, parameter in parameters:
                found[id(parameter), parameter.shape] = layer, name
            for name, buffer in buffers:
                if is_persistent(layer, name):
                    found[id(layer), name, buffer.shape] = layer, name
        return found

    def check_structure(self) -> None:
        now = self._structure()
        if now.keys() != self._first_structure.keys():
            layer, name = next((now | self._first_structure)[key] for key in now.keys() ^ self._first_structure.keys())
            raise UserError(
                f"Training adds, removes or reshapes {type(layer).__name__}.{name}, so the clients' models cannot be "
                "averaged. Create all parameters and buffers in __init__ or setup."
            )

    def on(self, twin: nn.Module) -> "ModelTensors":
        """The same sorting for a copy of the module, whatever is frozen there."""
        twin.requires_grad_(False)
        return ModelTensors(twin, self.keepers, self.weight_names)

    @property
    def statistics(self) -> Layout:
        return Layout(self[name] for name in self.statistic_names)

    @property
    def names(self) -> list[str]:
        return [*self.weight_names, *self.statistic_names, *self.frozen, *self.constants, *self.local]

    @property
    def buffers(self) -> list[Tensor]:
        """Those that a forward pass may change, shared or not."""
        return [self[name] for name in (*self.statistic_names, *self.local) if name not in self.parameters]

    @property
    def shared_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.tensors, *self.statistics.tensors))

    def read_statistics(self) -> Tensor:
        return self.statistics.read().to(self.device, torch.float64)

    def write(self, weights: Tensor, statistics: Tensor) -> None:
        self.weights.write(weights)
        self.statistics.write(statistics)


def same_values(tensor: Tensor, spare: Tensor) -> bool:
    """A version counter would miss what is written through `.data`."""
    return still_share_memory(tensor, spare) or torch.equal(tensor, spare)


class GlobalValues:
    """The global model as tensors, which every local training starts from. A large frozen base is held only once."""

    def __init__(self, tensors: ModelTensors) -> None:
        move_into_own_memory(tensors.module)
        self.weights, self.statistics = tensors.weights.read().to(tensors.device), tensors.read_statistics()
        self.weight_views = tensors.weights.views(self.weights)
        self.others = {
            name: spare_copy(tensors[name]) for name in (*tensors.frozen, *tensors.constants, *tensors.local)
        }
        self.changed_others: set[str] = set()  # since the fit began
        self.own: Mapping[str, Tensor] = {}  # of the client at work, which lie over the global values
        self.requires_grad = {name: parameter.requires_grad for name, parameter in tensors.parameters.items()}
        self.attach(tensors)

    def attach(self, tensors: ModelTensors) -> None:
        """From now on, the values are written into these tensors."""
        self.tensors = tensors
        self._memory = [(parameter, parameter.data) for parameter in tensors.parameters.values()]
        self._buffers = {
            name: (tensors[name], tensors[name].data) for name in tensors.names if name not in tensors.parameters
        }

    def differing(self, names: Collection[str]) -> list[str]:
        """Those of the `others` that the module no longer holds."""
        return [name for name in names if not same_values(self.tensors[name], self.others[name])]

    def snapshot(self, names: Collection[str]) -> dict[str, Tensor]:
        """The module's present values, but for frozen parameters that are as the global model has them."""
        frozen = {name for name in names if name in self.others and self.requires_grad.get(name) is False}
        left_out = frozen - set(self.differing(frozen))
        return {name: self.tensors[name].detach().clone() for name in names if name not in left_out}

    @torch.no_grad()
    def read_shared(self) -> bool:
        """Take the module's weights and statistics as the global ones. Returns whether they differed."""
        weights, statistics = self.tensors.weights.tensors, self.tensors.read_statistics()
        if all(map(torch.equal, weights, self.weight_views)) and torch.equal(statistics, self.statistics):
            return False
        copy_each(self.weight_views, weights)
        self.statistics.copy_(statistics)
        return True

    def restore(self) -> None:
        """Write the values into the module."""
        for name, parameter in self.tensors.parameters.items():
            if parameter.requires_grad != self.requires_grad[name]:
                parameter.requires_grad_(self.requires_grad[name])
        self.write_with(self.own)

    @torch.no_grad()
    def write_with(self, own: Mapping[str, Tensor]) -> None:
        tensors = self.tensors
        for parameter, memory in self._memory:
            parameter.grad = None
            if not parameter.is_set_to(memory):  # as after `teacher.data = student.data`
                parameter.data = memory
        for name, (buffer, memory) in self._buffers.items():  # a hook may have put a tensor of the data's there
            if tensors[name] is not buffer:
                tensors.replace_buffer(name, buffer)
            if not buffer.is_set_to(memory):
                buffer.data = memory
        copy_each(tensors.weights.tensors, self.weight_views)
        tensors.statistics.write(self.statistics)
        self.write_others(tensors, own)

    @torch.no_grad()
    def write_others(self, tensors: ModelTensors, own: Mapping[str, Tensor]) -> None:
        """Only what differs is written: that spares a base, and a row expanded over a batch cannot be written into."""
        for name, value in {**self.others, **own}.items():
            if not same_values(tensors[name], value):
                tensors[name].copy_(value)
