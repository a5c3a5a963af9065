"""A list of tensors seen as one flat vector."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fl_common.torch_internals import copy_each


class Layout:
    """Copies tensors to and from a flat vector, and leaves their own memory where it is."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self.sizes = [tensor.numel() for tensor in self.tensors]

    @classmethod
    def trainable(cls, module: nn.Module) -> "Layout":
        return cls(parameter for parameter in module.parameters() if parameter.requires_grad)

    def views(self, flat: Tensor) -> list[Tensor]:
        return [part.view(tensor.shape) for part, tensor in zip(flat.split(self.sizes), self.tensors, strict=True)]

    @torch.no_grad()
    def read(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self.tensors]) if self.tensors else torch.zeros(0)

    @torch.no_grad()
    def write(self, flat: Tensor) -> None:
        copy_each(self.tensors, self.views(flat))
