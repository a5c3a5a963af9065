"""What both client loops share: the order of the data, the methods' terms and corrections, and the round's rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from fl_common.errors import UserError
from fl_common.isolation import Values, keeping_its_mode, norm_layers, patched, unobserved
from fl_common.probe import HeadActivity, watching
from fl_common.torch_internals import BatchNorm
from fl_lightning.core.client import Client
from fl_lightning.core.method import Method, uses
from fl_lightning.core.progress import OptimiserRecord, Progress, Step
from fl_lightning.core.stacking import OrderWatch, check_result
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.shard import Shard
from fl_lightning.site.log_book import LogBook


class LocalTraining:
    """One round's passes over a client's data."""

    def __init__(
        self,
        working: WorkingModel,
        shard: Shard,
        seed: int,
        lr_factor: float = 1.0,
        *,
        round_number: int = 1,
        epochs: int | None = None,
    ) -> None:
        """`epochs` takes the place of the plan's local work."""
        self.working, self.module, self.shard = working, working.module, shard
        self.plan = working.plan if epochs is None else working.plan.with_epochs(epochs, shard)
        self.lr_factor, self.progress, self.book = lr_factor, Progress(), LogBook()
        earlier_epochs = max(round_number - 1, 0) * self.plan.epochs_for(shard)
        self.loader: Any = shard.seeded_loader(seed, earlier_epochs)
        self.thawed: set[str] = set()  # frozen parameters that have had a gradient at a step
        self._rng = np.random.default_rng(seed)
        self._orders: list[np.ndarray] = []
        self._losses: list[tuple[Tensor, int]] = []
        self._head = HeadActivity()
        self.join([])

    def join(self, methods: Sequence[tuple[Method, Client]]) -> None:
        self._clients = {method.name: client for method, client in methods}
        self._adding_terms = [method for method, _ in methods if uses(method, "loss")]
        self.corrections = OrderWatch([method for method, _ in methods], "adjust_gradients", self._gradients)
        self.progress.adding = self.corrections.adding

    def order(self, epoch: int) -> np.ndarray:
        while len(self._orders) <= epoch:
            self._orders.append(self._rng.permutation(len(self.shard)))
        return self._orders[epoch]

    def batches(self, epoch: int, most: int | None) -> Iterator[Any]:
        """On the device, for the lean loop."""
        size, device = self.plan.batch_size, self.working.device
        if self.loader is None:
            return self.shard.batches(size, device, self.order(epoch)[: most and most * size], training=True)
        self.loader.batch_sampler.set_epoch(epoch)
        return (move_data_to_device(batch, device) for batch in islice(self.loader, most))

    def begin_batch(self, index: int) -> None:
        if self.loader is None:
            self.book.batch_size = min(self.plan.batch_size, len(self.shard) - index * self.plan.batch_size)
        else:
            self.book.batch_size = self.loader.batch_sampler.size_of(index)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._adding_terms and self.working.probe.head_name is not None:
                self._head = stack.enter_context(watching(self.working.probe.head))
            for layer in norm_layers(self.module) if self.plan.batchnorm == "frozen" else ():
                stack.enter_context(patched(layer, train=partial(keeping_its_mode, layer)))
            if self.loader is not None or len(self.shard) % self.plan.batch_size == 1 or self.plan.batch_size == 1:
                stack.enter_context(_sparing_lone_samples(self.module))
            stack.callback(Values(t for t in self.progress.frozen if not isinstance(t, nn.Parameter)).restore)
            yield

    def with_terms(self, batch: Any, loss: Tensor) -> Tensor:
        total = loss
        for method in self._adding_terms:
            term = method.loss(self._clients[method.name], Step(batch, loss, self._head.features, self._head.logits))
            total = total if term is None else total + term
        return total

    def note_loss(self, loss: Tensor) -> None:
        if self.book.batch_size:  # a Poisson sampler may draw nothing, and the mean of that is NaN
            self._losses.append((loss.detach(), self.book.batch_size))

    def mean_loss(self) -> float | None:
        """The task loss over the last epoch's worth of batches, if the module gave any."""
        if not self._losses:
            return None
        losses, sizes = zip(*self._losses[-self.shard.batches_an_epoch(self.plan.batch_size) :], strict=True)
        values = torch.stack([loss.reshape(()) for loss in losses]).tolist()
        return math.fsum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)

    def drop_gradients(self) -> None:
        for parameter in self.working.tensors.parameters.values():
            parameter.grad = None

    def _gradients(self) -> Tensor:
        gradients = [parameter.grad for parameter in self.working.tensors.weights.tensors]
        found = [gradient.to_dense().flatten() for gradient in gradients if gradient is not None]
        return torch.cat(found) if found else torch.zeros(0)

    def correct_gradients(self, record: OptimiserRecord) -> None:
        tensors = self.working.tensors
        for tensor in self.progress.frozen:  # a hook of the module's may have thawed it
            tensor.grad = None
        self.thawed.update(name for name in tensors.frozen if tensors.parameters[name].grad is not None)
        if self.corrections.groups:
            self.progress.stepping, self.progress.pull = record, 0.0
            self.corrections.run(self._adjust_gradients)
            self.progress.stepping = None

    def _adjust_gradients(self, method: Method) -> None:
        check_result(method, "adjust_gradients", method.adjust_gradients(self._clients[method.name]))  # type: ignore[func-returns-value]

    def offer_recomputing(self, compute_gradients: Callable[[], Tensor | None]) -> None:
        def again() -> Tensor | None:
            buffers = Values(self.working.tensors.buffers)
            with unobserved(self.module), torch.enable_grad():
                loss = compute_gradients()
            buffers.restore()
            return loss

        self.progress.recompute_gradients = again


class Stepper:
    """Stands in for an optimiser's `step`: corrects the gradients first, and steps at the round's rate. The module and
    its schedulers never see the round's factor, so they may set the rate whenever they like."""

    def __init__(
        self, training: LocalTraining, optimizer: Optimizer, step: Callable[..., Any], *, is_wrapped: bool = False
    ) -> None:
        self.training, self._step, self._factor = training, step, training.lr_factor
        self._groups, self._rates, self._has_gradients = optimizer.param_groups, list[Any](), False
        if self._factor != 1 and any(group.get("lr") is None for group in self._groups):
            raise UserError(f"lr_schedule multiplies the learning rate, and this {type(optimizer).__name__} has none.")
        record = self.record = OptimiserRecord(optimizer, self._factor, is_wrapped=is_wrapped)
        progress = training.progress
        progress.optimisers.append(record)
        shows_in_update = record.is_sgd and all(group["lr"] * self._factor for group in self._groups)
        if progress.tracks_gradients and (not shows_in_update or len(progress.optimisers) > 1):
            progress.gradient_sum = torch.zeros_like(training.working.start.weights)

    def __call__(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if closure is None:
            self._correct()
        else:
            options["closure"] = partial(self._corrected, closure)
        self._scale_rates()
        result = self._step(**options)
        if self._has_gradients:  # a training_step that returns None moves nothing
            self.record.count_step()
        self._restore_rates()
        self._add_up_gradients()
        return result

    def _corrected(self, closure: Callable[[], Any]) -> Any:
        self._restore_rates()
        loss = closure()
        self._correct()
        self._scale_rates()
        return loss

    def _correct(self) -> None:
        self._has_gradients = any(parameter.grad is not None for group in self._groups for parameter in group["params"])
        if self._has_gradients:
            self.training.correct_gradients(self.record)

    def _scale_rates(self) -> None:
        if self._factor != 1:
            self._rates = [group["lr"] for group in self._groups]
            for group in self._groups:
                group["lr"] = group["lr"] * self._factor

    def _restore_rates(self) -> None:
        for group, rate in zip(self._groups, self._rates, strict=False):
            group["lr"] = rate

    def _add_up_gradients(self) -> None:
        if (summed := self.training.progress.gradient_sum) is not None:
            layout, own = self.training.working.tensors.weights, set(self.record.parameters())
            for parameter, total in zip(layout.tensors, layout.views(summed), strict=True):
                if parameter.grad is not None and parameter in own:
                    total += parameter.grad


@contextmanager
def _sparing_lone_samples(module: nn.Module) -> Iterator[None]:
    """BatchNorm cannot take the variance of one value, so there it falls back on its running statistics."""

    def sparing(layer: nn.Module, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        with patched(layer, training=layer.training and inputs.numel() > inputs.shape[1]):
            return forward(inputs)

    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, BatchNorm):
                stack.enter_context(patched(layer, forward=partial(sparing, layer, layer.forward)))
        yield
