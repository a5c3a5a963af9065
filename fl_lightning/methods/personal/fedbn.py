"""FedBN: Li, Jiang, Zhang, Kamp and Dou, ICLR 2021."""

import logging

from torch import nn

from fl_common.torch_internals import BatchNorm
from fl_lightning.authoring import Method, Server
from fl_lightning.methods.personal.layers import tensor_names

log = logging.getLogger("fl_lightning")


class FedBN(Method):
    """Each client keeps its BatchNorm layers local: their weights, biases and statistics.

    There is no global model, so only the clients' held-out data is scored. A client that was never sampled has the
    server's BatchNorm layers.
    """

    paper = "Li et al., ICLR 2021"

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> list[str]:
        return tensor_names(model, [layer for layer in model.modules() if isinstance(layer, BatchNorm)])

    def setup(self, server: Server) -> None:
        if not self.keep_local(server.model, None):
            log.warning("The model has no BatchNorm layer, so FedBN is FedAvg.")
        elif server.plan.batchnorm == "frozen":
            log.warning(
                "BatchNorm's statistics are frozen, so under FedBN the clients differ only in its weights and biases. "
                'To follow the paper, set batchnorm="average" (--batchnorm average).'
            )
