"""The benchmark's network as a user's LightningModule."""

import lightning as L
import torch


class Plain(L.LightningModule):
    def __init__(self, network: torch.nn.Module, lr: float) -> None:
        super().__init__()
        self.network, self.lr = network, lr

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr)


class WithHook(Plain):
    """It needs Lightning's Trainer."""

    def on_train_epoch_end(self) -> None:
        pass
