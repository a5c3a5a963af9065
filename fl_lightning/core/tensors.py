"""A module's tensors, sorted by how a round treats them."""

import torch
from torch import Tensor, nn

from fl_callbacks._helpers.flat import Layout


class ModelTensors:
    """Weights are trained, statistics (float buffers) are averaged, and the rest never changes in a round."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.weights = Layout.trainable(module)
        # Found by owner and name each time, since a module may replace a buffer instead of writing into it.
        self._statistics: list[tuple[nn.Module, str]] = []
        self._counters: list[tuple[nn.Module, str]] = []
        for layer in module.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                averaged = buffer.is_floating_point() and name not in layer._non_persistent_buffers_set
                (self._statistics if averaged else self._counters).append((layer, name))

    @property
    def statistics(self) -> Layout:
        return Layout(layer._buffers[name] for layer, name in self._statistics)  # type: ignore[misc]

    @property
    def counters(self) -> list[Tensor]:
        return [layer._buffers[name] for layer, name in self._counters]  # type: ignore[misc]

    @property
    def constants(self) -> list[Tensor]:
        return [*self.counters, *(parameter for parameter in self.module.parameters() if not parameter.requires_grad)]

    def read_statistics(self) -> Tensor:
        return self.statistics.read().to(self.weights.tensors[0].device, torch.float64)

    def write(self, weights: Tensor, statistics: Tensor) -> None:
        self.weights.write(weights)
        self.statistics.write(statistics)


@torch.no_grad()
def copy_into(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
