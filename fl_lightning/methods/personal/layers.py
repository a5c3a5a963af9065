"""From layers to the names of their tensors."""

from collections.abc import Iterable

from torch import nn

from fl_common.torch_internals import is_persistent


def tensor_names(model: nn.Module, layers: Iterable[nn.Module]) -> list[str]:
    """A parameter that is tied to another layer's goes by its first name, and so takes that one along."""
    inside = {inner for layer in layers for inner in layer.modules()}
    parameters = {parameter for layer in inside for parameter in layer.parameters(recurse=False)}
    names = [name for name, parameter in model.named_parameters() if parameter in parameters]
    for path, layer in model.named_modules():
        for name, _ in layer.named_buffers(recurse=False) if layer in inside else ():
            if is_persistent(layer, name):
                names.append(f"{path}.{name}".lstrip("."))
    return names
