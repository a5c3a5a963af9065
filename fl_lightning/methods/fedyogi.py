"""FedYogi: Reddi et al., ICLR 2021."""

from torch import Tensor

from fl_lightning.methods.fedadam import FedAdam


class FedYogi(FedAdam):
    """FedAdam with an additive second moment, which keeps the step from growing fast when the updates shrink.

    - State: two vectors as large as the model, on the server.
    """

    def _change_in_v(self, v: Tensor, square: Tensor) -> Tensor:
        return square * (square - v).sign()
