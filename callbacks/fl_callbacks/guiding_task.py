"""FedEGG's gated auxiliary task for an ordinary training run."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import Dataset

from fl_callbacks.maths.guidance import Guide, labelled_features, log_similarity, mean_feature, threshold
from fl_common.errors import UserError, check_count, check_range
from fl_common.isolation import derive_seed, own_randomness
from fl_common.probe import Probe
from fl_common.steps import labels_of, loss_of
from fl_common.training_data import TrainingData, batches, gather, spread

SIMILARITY_SAMPLES = 2048


class GuidingTask(Callback):
    """After each epoch, trains the model on FedEGG's guiding task if log2(training loss / guiding loss) is below `tau`.

    It logs `guiding/...`.

    Args:
        dataset: The guiding data, in the format of the training data. Its classes need not be the same.
        tau: A fixed threshold. By default it is rho * s + iota, where s is log2 of the cosine similarity between the
            two datasets' mean features.
        rho: The scale of the computed threshold.
        iota: The offset of the computed threshold.
        beta: The weight of the past in the running mean of the training loss.
        epochs: The passes over the guiding data each time.
        steps: The batches each time, instead of `epochs`.
        batch_size: The batch size of guiding.
        head: The name of the layer whose input is the features. By default it is the Linear layer that gives the
            logits.
        seed: Seeds the guiding task's head and its shuffling.
    """

    federated_counterpart = "fl_lightning.methods.FedEGG"

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        tau: float | None = None,
        rho: float = 2.0,
        iota: float = -0.5,
        beta: float = 0.9,
        epochs: int = 1,
        steps: int | None = None,
        batch_size: int = 64,
        head: str | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(dataset, Sized) or not len(dataset):
            raise UserError("GuidingTask needs a map-style dataset that is not empty.")
        check_range("beta", beta, 0, 1)
        check_count("epochs" if steps is None else "steps", epochs if steps is None else steps, 0)
        check_count("batch_size", batch_size)
        self.dataset, self.batch_size, self.head, self.seed = dataset, batch_size, head, seed
        self.tau, self.rho, self.iota, self.beta, self.epochs, self.steps = tau, rho, iota, beta, epochs, steps
        self._size = len(dataset)
        self._guide: Guide | None = None
        self._restored: dict[str, Any] | None = None
        self._losses: list[torch.Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def guiding_batches(indices: Sequence[int]) -> Iterator[Any]:
            return batches(pl_module, self.dataset, indices, self.batch_size)

        data = TrainingData(trainer, pl_module, "GuidingTask")
        with own_randomness(self.seed, pl_module.device):
            probe = Probe(pl_module, data.example(), self.head)
            probe.require_unmixed_features("GuidingTask", data.example())
            labels = torch.cat([labels_of(batch) for batch in guiding_batches(range(self._size))])
            guide = self._guide = Guide(probe, guiding_batches, labels, trainer.precision_plugin.forward_context)
            if self._restored:
                guide.load_state_dict(self._restored)
                self._restored = None
                return
            guide.measure()
            if self.tau is None:
                feature = mean_feature(labelled_features(probe, data.batches(spread(data.size, SIMILARITY_SAMPLES))))
                guide.gate.tau = threshold([log_similarity(feature, guide.mean_feature())], self.rho, self.iota)
            else:
                guide.gate.tau = self.tau

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (loss := loss_of(outputs)) is not None:
            # Lightning has divided it by the number of accumulated batches.
            self._losses.append(loss.detach().reshape(()) * trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._guide is not None
        if not self._losses:
            raise UserError("GuidingTask needs training_step to return its loss.")
        loss = sum(gather(trainer, float(torch.stack(self._losses).mean()))) / trainer.world_size
        self._losses.clear()
        lr = float(trainer.optimizers[0].param_groups[0]["lr"])
        with own_randomness(derive_seed(self.seed, trainer.current_epoch), pl_module.device):
            figures = self._guide.consider(loss, self.beta, lr, self.epochs, self.steps)
        if trainer.world_size > 1:
            # All ranks took the same steps, but GPU kernels need not round alike.
            self._guide.gate = trainer.strategy.broadcast(self._guide.gate)
            for parameter in (*pl_module.parameters(), *self._guide.head.parameters()):
                torch.distributed.broadcast(parameter.data, 0)
        pl_module.log_dict({f"guiding/{name}": value for name, value in figures.items()}, sync_dist=True)

    def state_dict(self) -> dict[str, Any]:
        return self._guide.state_dict() if self._guide else self._restored or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict
