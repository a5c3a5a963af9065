"""The small networks of the papers, each from (channels, side, classes)."""

from collections.abc import Callable

import torch
from torch import nn

from fl_common.errors import UserError


def _with_head(layers: list[nn.Module], channels: int, side: int, widths: list[int]) -> nn.Sequential:
    try:
        with torch.no_grad():
            width = nn.Sequential(*layers).eval()(torch.zeros(1, channels, side, side)).numel()
    except RuntimeError as error:
        raise UserError(f"Images of {side} px are too small for this model. Raise --image-size.") from error
    layers.append(nn.Flatten())
    for following in widths:
        layers += [nn.Linear(width, following), nn.ReLU()]
        width = following
    return nn.Sequential(*layers[:-1]).train()


def cnn(channels: int, side: int, classes: int) -> nn.Sequential:
    """FedGen's and FedCL's. As there, no activation follows the Linear layer that gives the features."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 6), (6, 16)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return _with_head(layers, channels, side, [32]).append(nn.Linear(32, classes))


def lenet5(channels: int, side: int, classes: int) -> nn.Sequential:
    layers = [nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return _with_head(layers, channels, side, [120, 84, classes])


def cifar_cnn(channels: int, side: int, classes: int) -> nn.Sequential:
    """The CIFAR network of pfl-research's benchmarks, without its dropout."""
    layers = [nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return _with_head(layers, channels, side, [128, classes])


def mlp(channels: int, side: int, classes: int) -> nn.Sequential:
    """The two hidden layers of 200 from the FedAvg paper."""
    return _with_head([], channels, side, [200, 200, classes])


SMALL: dict[str, Callable[[int, int, int], nn.Sequential]] = {
    "cnn": cnn,
    "lenet5": lenet5,
    "cifar-cnn": cifar_cnn,
    "mlp": mlp,
}
