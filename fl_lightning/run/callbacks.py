"""Lightning callbacks in a federated run. They run on rank 0, and see a round as an epoch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import atomic
from fl_lightning.client.stand_in import StandIn
from fl_lightning.server.round import Federation

CALLED_HOOKS = (
    "setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_validation_start",
    "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end", "on_train_epoch_end", "on_train_end",
    "on_fit_end", "on_exception", "teardown",
)  # fmt: skip
# A run has no test or prediction stage, so not calling their hooks loses nothing.
_FIT_HOOKS = [
    name for name in vars(Callback) if name.startswith("on_") and not name.startswith(("on_test", "on_predict"))
]


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    keys = set()
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks must hold instances of lightning.Callback, not {callback!r}.")
        if counterpart := getattr(callback, "federated_counterpart", None):
            raise UserError(
                f"{name} works on training data or steps, which the server does not have. Use {counterpart}."
            )
        base: type = Callback
        if isinstance(callback, ModelCheckpoint) and not (
            callback._every_n_train_steps or callback._train_time_interval
        ):
            base = ModelCheckpoint  # its batch hook does nothing then
        own = [
            hook
            for hook in vars(Callback)
            if hook.startswith("on_") and getattr(type(callback), hook) is not getattr(base, hook)
        ]
        ignored = [hook for hook in own if hook in _FIT_HOOKS and hook not in CALLED_HOOKS]
        if ignored or (own and base is Callback and not set(own) & set(CALLED_HOOKS)):
            raise UserError(
                f"{name} relies on {', '.join(ignored or own)}, which the federated trainer never calls: callbacks run "
                "on the server, once a round. For work inside the clients' steps, write a Method."
            )
        if callback.state_key in keys and callback.state_dict():
            raise UserError(f"Two {name} callbacks share one state_key, so a checkpoint could not tell them apart.")
        keys.add(callback.state_key)


class RoundTrainer(StandIn):
    """The `trainer` that callbacks get."""

    val_check_interval = 1.0
    _val_check_time_interval = None

    def __init__(
        self, federation: Federation, callbacks: Sequence[Callback], loggers: list[Any], eval_every: int
    ) -> None:
        super().__init__(federation.module)
        self._federation, self.callbacks, self.loggers = federation, list(callbacks), loggers
        self.max_epochs, self.check_val_every_n_epoch = federation.plan.rounds, eval_every
        self.num_val_batches = [1] if federation.plan.test else []
        self.log_dir = self.default_root_dir = str(federation.out or Path.cwd())
        self.measure_plane = federation.measure_plane
        self.wrote_model = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The global model belongs to this trainer, and its `log` adds to the round's row."""
        module = self._federation.module
        earlier, module.trainer = module._trainer, self  # type: ignore[assignment]
        module.__dict__["log"] = self._log
        try:
            yield
        finally:
            module.trainer = earlier  # type: ignore[assignment]
            del module.__dict__["log"]

    def _log(self, name: str, value: Any, *_: Any, **__: Any) -> None:
        self._federation.row[name] = float(value)
        self.publish({name: float(value)})

    def __deepcopy__(self, memo: Any) -> "RoundTrainer":
        return self  # a copy of the model must not copy the run

    def publish(self, row: Mapping[str, float]) -> None:
        for name, value in row.items():
            if name != "train/loss" or not math.isnan(value):
                # What the module logged as val_loss stands in the row as test/val_loss, and answers to both.
                short = name.partition("/")[2] if name.startswith(("test/", "train/")) else name
                for key in {name, name if short in ("loss", "accuracy") else short}:
                    self.callback_metrics[key] = torch.tensor(value, dtype=torch.float64)

    def call(self, hook: str, *arguments: Any) -> None:
        # As in Lightning, checkpoints come last, to see what the others logged.
        for callback in sorted(self.callbacks, key=lambda callback: isinstance(callback, ModelCheckpoint)):
            getattr(callback, hook)(self, self._federation.module, *arguments)

    def save_checkpoint(self, filepath: str | Path, weights_only: bool | None = None) -> None:
        """The global model, in the form that `load_from_checkpoint` reads."""
        module = self._federation.module
        content = {
            "state_dict": module.state_dict(),
            "epoch": self.current_epoch,
            "global_step": self.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "hyper_parameters": dict(module.hparams),
        }
        with atomic(Path(filepath)) as partial:
            torch.save(content, partial)
        self.wrote_model = True
