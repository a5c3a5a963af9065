"""A module's tensors, sorted by how a round treats them, and their global values."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fl_callbacks._helpers.errors import UserError, suggestion
from fl_callbacks._helpers.flat import Layout
from fl_callbacks._helpers.torch_internals import copy_each, is_persistent


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


class ModelTensors:
    """Shared: the `weights`, which are trained, and the `statistics` (float buffers), which are averaged.
    Local: tensors that each client keeps for itself, and that never travel.
    Frozen: parameters that need no gradient. They travel only if the module moves them, as it does a teacher's.
    Constant: integer buffers. Sparse and non-persistent buffers count as attributes, not as tensors.
    """

    def __init__(self, module: nn.Module, local: Collection[str] = (), thawing: Collection[str] = ()) -> None:
        """`thawing` names parameters that count as weights though they are frozen now."""
        self.module = module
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
        self.local, self._first_structure = sorted(local), self._structure()
        shared = {name: parameter for name, parameter in self.parameters.items() if name not in local}
        self.weight_names = [name for name, parameter in shared.items() if parameter.requires_grad or name in thawing]
        self.weights = Layout(shared[name] for name in self.weight_names)
        self.frozen = [name for name, parameter in shared.items() if not (parameter.requires_grad or name in thawing)]
        buffers = [name for name in self._slots if name not in local]
        self.statistic_names = [name for name in buffers if self._is_statistic(name)]
        self.constants = [name for name in buffers if not self._is_statistic(name) and is_dense(self[name])]

    def __getitem__(self, name: str) -> Tensor:
        return self.parameters[name] if name in self.parameters else getattr(*self._slots[name])

    def _is_statistic(self, name: str) -> bool:
        return self[name].is_floating_point() and is_dense(self[name])

    def _structure(self) -> dict[Any, Any]:
        """Parameters by identity, since some hooks rename them; buffers by place, since modules replace them."""
        found: dict[Any, Any] = {}
        for layer in self.module.modules():
            for name, parameter in layer.named_parameters(recurse=False):
                found[id(parameter), parameter.shape] = layer, name
            for name, buffer in layer.named_buffers(recurse=False):
                if is_persistent(layer, name):
                    found[id(layer), name, buffer.shape] = layer, name
        return found

    def check_structure(self) -> None:
        now = self._structure()
        if now.keys() != self._first_structure.keys():
            layer, name = next((now | self._first_structure)[key] for key in now.keys() ^ self._first_structure.keys())
            raise UserError(
                f"Training adds, removes or reshapes {type(layer).__name__}.{name}, so the clients' models cannot be "
                "averaged. Make all parameters and buffers in __init__ or setup."
            )

    def on(self, twin: nn.Module) -> "ModelTensors":
        """The same sorting for a copy of the module, whatever is frozen there."""
        twin.requires_grad_(False)
        return ModelTensors(twin, self.local, self.weight_names)

    @property
    def statistics(self) -> Layout:
        return Layout(self[name] for name in self.statistic_names)

    @property
    def shared_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights.tensors, *self.statistics.tensors))

    def read_statistics(self) -> Tensor:
        return self.statistics.read().to(self.weights.tensors[0].device, torch.float64)

    def write(self, weights: Tensor, statistics: Tensor) -> None:
        self.weights.write(weights)
        self.statistics.write(statistics)


class GlobalValues:
    """The global model as tensors, which every visit starts from."""

    def __init__(self, tensors: ModelTensors) -> None:
        self.tensors = tensors
        self.weights, self.statistics = tensors.weights.read(), tensors.read_statistics()
        self.weight_views = tensors.weights.views(self.weights)
        self.others = {
            name: tensors[name].detach().clone() for name in (*tensors.frozen, *tensors.constants, *tensors.local)
        }
        self.requires_grad = {name: parameter.requires_grad for name, parameter in tensors.parameters.items()}
        self._memory = [(parameter, parameter.data) for parameter in tensors.parameters.values()]

    def differing(self, names: Collection[str]) -> list[str]:
        """Those of the `others` that the module no longer holds. Comparing is cheaper than copying a large base, and
        a version counter would miss what is written through `.data`."""
        return [name for name in names if not torch.equal(self.tensors[name], self.others[name])]

    @torch.no_grad()
    def read_shared(self) -> bool:
        """Take the module's weights and statistics as the global ones. Returns whether they differed."""
        weights, statistics = self.tensors.weights.tensors, self.tensors.read_statistics()
        if all(map(torch.equal, weights, self.weight_views)) and torch.equal(statistics, self.statistics):
            return False
        copy_each(self.weight_views, weights)
        self.statistics.copy_(statistics)
        return True

    def restore(self, *, frozen: bool = True) -> None:
        """Write the values into the module. Without `frozen`, those parameters are known not to have moved."""
        tensors = self.tensors
        for parameter, memory in self._memory:
            parameter.grad = None
            if parameter.data_ptr() != memory.data_ptr():  # as after `teacher.data = student.data`
                parameter.data = memory
        for name, parameter in tensors.parameters.items():
            if parameter.requires_grad != self.requires_grad[name]:
                parameter.requires_grad_(self.requires_grad[name])
        names = [*tensors.constants, *tensors.local, *(self.differing(tensors.frozen) if frozen else ())]
        with torch.no_grad():
            copy_each(tensors.weights.tensors, self.weight_views)
            tensors.statistics.write(self.statistics)
            for name in names:
                # A row expanded over a batch, such as position ids, cannot be written into.
                if tensors[name].is_contiguous() or self.differing([name]):
                    tensors[name].copy_(self.others[name])
