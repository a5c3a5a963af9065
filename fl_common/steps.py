"""Running an unmodified module's step, and finding the labels in its batches."""

import copy
import inspect
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import lru_cache, wraps
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from fl_common.errors import UserError
from fl_common.isolation import do_nothing, patched
from fl_common.lightning_internals import schedulers_of

LABEL_KEYS = ("label", "labels", "y", "target", "targets")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def overrides(owner: object, hook: str) -> bool:
    """Whether a module or a callback has a hook of its own, in place of Lightning's."""
    return hook in vars(owner) or class_overrides(type(owner), hook)


def stages_of(module: Any) -> list[str]:
    """Those for which the module has an evaluation step of its own."""
    return [stage for stage in ("validation", "test") if overrides(module, f"{stage}_step")]


def class_overrides(kind: type, hook: str) -> bool:
    definer = next((base for base in kind.__mro__ if hook in vars(base)), nn.Module)
    return definer is not nn.Module and not is_part_of_lightning(definer)


def is_part_of_lightning(kind: type) -> bool:
    """A model or a DataModule that only comes with Lightning, such as BoringModel, counts as the user's."""
    is_derived = any(base.__name__ in ("LightningModule", "LightningDataModule") for base in kind.__mro__[1:])
    return kind.__module__.partition(".")[0] in LIGHTNING_PACKAGES and not is_derived


class _Movable(ABC):  # noqa: B024
    """A tensor; or a batch that is an object of its own, such as a graph, which Lightning knows by its `to`."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None)) and not (issubclass(kind, Mapping | Sequence) or is_dataclass(kind))


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(value: Any) -> Any:
        if isinstance(value, Tensor):
            found.append(value)
        else:
            for member in getattr(value, "__dict__", {}).values():
                found.extend(tensors_in(dict(member) if isinstance(member, Mapping) else member))
        return value

    apply_to_collection(batch, _Movable, note, allow_frozen=True)
    return found


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    def changed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        return copy.deepcopy(value, {id(tensor): change(tensor) for tensor in tensors_in(value)})

    return apply_to_collection(batch, _Movable, changed, allow_frozen=True)


def copy_of(batch: Any) -> Any:
    """For a batch that is used twice: a step may pop its labels, or scale its inputs in place."""
    return map_tensors(batch, Tensor.clone)


def targets_of(batch: Any) -> Tensor | None:
    if isinstance(batch, Mapping):
        found = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    elif isinstance(batch, Sequence):
        found = batch[1] if len(batch) > 1 else None
    else:
        found = next((value for key in LABEL_KEYS if (value := getattr(batch, key, None)) is not None), None)
    return found if isinstance(found, Tensor) else None


def are_labels(targets: Tensor | None) -> bool:
    return (
        targets is not None and targets.ndim > 0 and targets.shape[1:] in ((), (1,)) and not targets.is_floating_point()
    )


def labels_of(batch: Any) -> Tensor:
    """Return the integer class labels of a `batch`, or raise a `UserError` if it has none."""
    targets = targets_of(batch)
    if targets is None or not are_labels(targets):
        raise UserError(
            "The method or callback needs one integer class label per sample. Give (input, label) pairs, "
            f"or dicts with one of the keys {', '.join(LABEL_KEYS)}."
        )
    return targets.long().flatten()


def loss_of(output: Any) -> Tensor | None:
    """The loss in what a Lightning step returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def run_step(module: Any, batch: Any, index: int = 0) -> Any:
    step = module.training_step
    return step(batch, index) if _takes_index(getattr(step, "__func__", None)) else step(batch)


@lru_cache
def _takes_index(method: Any) -> bool:
    return method is None or len(inspect.signature(method).parameters) > 2 or "*" in str(inspect.signature(method))


class _BackwardReached(BaseException):
    """Ends a step early, past any `except Exception` in the module."""


def step_loss(module: Any, batch: Any) -> Tensor | None:
    """The loss of `training_step`, without training: under manual optimisation the step ends at its backward pass."""

    def end(loss: Tensor, *_: Any, **__: Any) -> None:
        raise _BackwardReached(loss)

    try:
        with ExitStack() as stack:
            stack.enter_context(patched(module, manual_backward=end, toggle_optimizer=do_nothing))
            for scheduler in schedulers_of(module):
                stack.enter_context(patched(scheduler, step=do_nothing))
            return loss_of(run_step(module, batch))
    except _BackwardReached as ended:
        return loss_of(ended.args[0])


@contextmanager
def mapping_output(layer: nn.Module, change: Callable[[Any], Any]) -> Iterator[None]:
    """Like a forward hook, but one that also sees a direct call of `layer.forward`."""
    forward = layer.forward

    @wraps(forward, updated=())  # some libraries read its signature
    def changed(*args: Any, **kwargs: Any) -> Any:
        return change(forward(*args, **kwargs))

    with patched(layer, forward=changed):
        yield
