"""The built-in loop with its step captured: forward, loss, backward, corrections and update are one call."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from fl_common.capture import CapturedStep, NotCapturable
from fl_common.errors import UserError
from fl_common.isolation import do_nothing
from fl_common.steps import loss_of, run_step
from fl_lightning.core.method import Method, only_adds_to_gradients, uses
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.site.functional_optimiser import FunctionalOptimiser, rule_of
from fl_lightning.site.lean_loop import attach, local_batches, only_optimizer
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.optimisers import Stepper


def why_not_served(methods: Sequence[Method]) -> str | None:
    for method in methods:
        if uses(method, "loss"):
            return f"{type(method).__name__} adds a term to its loss"
        if uses(method, "adjust_gradients") and not only_adds_to_gradients(method):
            return f"{type(method).__name__} works on its gradients"
    return None


class _NoIndex:
    """A captured step would keep the first batch's index for ever."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotCapturable("it uses the batch's index")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __hash__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse


class CapturedLoop:
    """Made once on each worker. Which steps it runs depends on the job alone, and so not on the number of workers."""

    def __init__(self, working: WorkingModel, examples: Sequence[Any], *, with_corrections: bool) -> None:
        """The module is in its fresh state."""
        self._working, module, weights = working, working.module, working.tensors.weights
        self._trains = self._which_train()
        attach(module, self._log)
        self._optimiser = FunctionalOptimiser(only_optimizer(module.configure_optimizers()))
        self._logged: list[tuple[str, Any, tuple[Any, ...], dict[str, Any]]] = []  # the calls of `log` in a step
        self._stepped: list[bool] = []  # for each parameter, whether a step gives it a gradient
        # A parameter's gradient becomes gradient + pull * (parameter - anchor) + addition.
        self._pull, self._addition = working.update.new_zeros(()), working.update.new_zeros(0)
        self._corrections: dict[Tensor, tuple[Tensor, Tensor]] = {}
        if with_corrections:
            self._addition = torch.zeros_like(working.update)
            pairs = zip(working.start.weight_views, weights.views(self._addition), strict=True)
            self._corrections = dict(zip(weights.tensors, pairs, strict=True))
        others = [*self._optimiser.tensors, self._pull, *(own for pair in self._corrections.values() for own in pair)]
        self._optimiser.set_rates([1e-3] * len(self._optimiser.rule[1]), 1)
        self._captured = CapturedStep(lambda batch: self._step(batch, _NoIndex()), module, others, examples)
        self._captured_logs, self._captured_stepped = self._logged, self._stepped

    def _which_train(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._working.tensors.parameters.values()]

    def _log(self, name: str, value: Any, *flags: Any, **options: Any) -> None:
        if isinstance(value, Metric) or any(isinstance(own, Tensor) for own in options.values()):
            raise NotCapturable("it logs a torchmetrics Metric, or takes a batch size from a tensor")
        self._logged.append((name, value.detach().clone() if isinstance(value, Tensor) else value, flags, options))

    def _step(self, batch: Any, index: Any) -> list[Tensor]:
        """Returns the loss, and the tensors that the step logs."""
        working, parameters, self._logged = self._working, self._optimiser.parameters, []
        with working.autocast():
            if (loss := loss_of(run_step(working.module, batch, index))) is None:
                raise NotCapturable("it returns no loss")
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
        self._stepped = [gradient is not None for gradient in found]
        gradients = {own: gradient for own, gradient in zip(parameters, found, strict=True) if gradient is not None}
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise NotCapturable("it has sparse gradients")
        with torch.no_grad():
            if limit := working.plan.gradient_clip_val:
                length = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
                factor = (limit / (length + 1e-6)).clamp(max=1)
                gradients = {parameter: gradient * factor for parameter, gradient in gradients.items()}
            for parameter, gradient in gradients.items():
                if parameter in self._corrections:
                    anchor, addition = self._corrections[parameter]
                    gradient = gradient + self._pull * (parameter - anchor) + addition
                self._optimiser.update(parameter, gradient)
        return [loss.detach(), *(value for _, value, _, _ in self._logged if isinstance(value, Tensor))]

    def train(self, training: LocalTraining, methods: Sequence[Method]) -> bool:
        """Returns False, having trained nothing, if this local training is not the one that was captured."""
        working = self._working
        is_corrected = bool(training.corrections.groups)
        if working.settings or why_not_served(methods) or (is_corrected and not self._corrections):
            return False
        if self._which_train() != self._trains or not working.fresh.holds_the_same_objects():
            return False
        attach(working.module, self._log)
        optimizer = only_optimizer(working.module.configure_optimizers())
        if rule_of(optimizer) != self._optimiser.rule or _needs_each_gradient(training, optimizer):
            working.take_attributes(working.fresh)  # the built-in loop configures its own
            return False
        record = Stepper(training, optimizer, do_nothing).record
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * training.lr_factor
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._optimiser.reset()
        with training.running():
            for index, batch in local_batches(training):
                if self._corrections:
                    self._set_corrections(training)
                self._optimiser.set_rates(rates, record.steps + 1)
                self._run(training, batch, index)
                record.count_step()
        return True

    def _set_corrections(self, training: LocalTraining) -> None:
        additions = training.collect_corrections()
        self._pull.fill_(training.progress.pull)
        if additions:
            self._addition.copy_(additions[0])
        else:
            self._addition.zero_()
        for addition in additions[1:]:
            self._addition += addition

    def _run(self, training: LocalTraining, batch: Any, index: int) -> None:
        """A batch of another shape, such as a short last one, takes the same step in Python."""
        if self._captured.fits(batch):
            (loss, *values), logs = self._captured(batch), self._captured_logs
        else:
            try:
                (loss, *values), logs = self._step(batch, index), self._logged
                if self._stepped != self._captured_stepped:
                    raise NotCapturable("it trains other parameters")
            except NotCapturable as reason:
                raise UserError(f"On a batch of another shape, the step differs: {reason}. Turn compile off.") from None
        training.note_loss(loss.clone())
        tensors = iter(values)
        for name, value, flags, options in logs:
            training.book.log(name, next(tensors) if isinstance(value, Tensor) else value, *flags, **options)


def _needs_each_gradient(training: LocalTraining, optimizer: Optimizer) -> bool:
    """Only under SGD can a method read the mean gradient off the update."""
    moves = all(group["lr"] * training.lr_factor for group in optimizer.param_groups)
    return training.progress.tracks_gradients and not (type(optimizer) is torch.optim.SGD and moves)
