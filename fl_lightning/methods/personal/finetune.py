"""Fine-tuning: the baseline that a personal method has to beat."""

from dataclasses import dataclass

from fl_lightning.authoring import Client, Method, check_count, check_range
from fl_lightning.methods import roles


@dataclass
class FineTune(Method):
    """Each client fine-tunes a copy of the global model before it is scored or saved. The rounds are not affected.

    Every evaluation trains all the clients that it scores, so consider a larger `eval_every`.

    Args:
        epochs: The passes over the client's training data.
        lr_factor: Multiplies the round's learning rate.
    """

    paper = "(local training of the global model)"
    order = roles.LAST

    epochs: int = 1
    lr_factor: float = 1.0

    def __post_init__(self) -> None:
        check_count("finetune.epochs", self.epochs, 0)
        check_range("finetune.lr_factor", self.lr_factor)

    def personalise(self, client: Client) -> None:
        client.train(self.epochs, lr_factor=self.lr_factor)
