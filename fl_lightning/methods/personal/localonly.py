"""Training alone: what a client has without a federation."""

from torch import nn

from fl_lightning.authoring import Method
from fl_lightning.methods.personal.layers import tensor_names


class LocalOnly(Method):
    """Every client trains its own model from the same start, in the rounds in which it is sampled. Nothing travels."""

    paper = "(no federation)"

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> list[str]:
        return tensor_names(model, [model])
