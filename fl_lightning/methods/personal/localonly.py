"""Training alone: what a client has without a federation."""

from torch import nn

from fl_lightning.authoring import Method
from fl_lightning.methods.personal.layers import tensor_names


class LocalOnly(Method):
    """Each client trains alone from the same initial model, in the rounds in which it is sampled.

    Nothing is sent, and there is no global model, so only the clients' held-out data is scored. A client that was never
    sampled has the initial model.
    """

    paper = "(no federation)"

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> list[str]:
        return tensor_names(model, [model])
