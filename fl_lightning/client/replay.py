"""A step's forward and backward pass as a CUDA graph. A small step's kernels take longer to launch than to run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fl_callbacks._helpers.isolation import own_randomness
from fl_callbacks._helpers.steps import run_step
from fl_lightning.core.method import Method, uses
from fl_lightning.core.working_model import WorkingModel

WARM_UP_STEPS = 2


def can_replay(working: WorkingModel, methods: Sequence[Method]) -> bool:
    """A graph runs no Python, so only a module that declares a static step gets one: the recipes' own classifier."""
    are_ours = all(type(method).__module__.startswith("fl_lightning.") for method in methods)
    is_static = getattr(working.module, "has_static_step", False) and not any(uses(own, "loss") for own in methods)
    return working.start.weights.untyped_storage().device.type == "cuda" and are_ours and is_static


class Replay:
    """For full batches. It is recorded at the first, and leaves the model and the random stream as they were."""

    def __init__(self, working: WorkingModel) -> None:
        self._working, self._graph = working, torch.cuda.CUDAGraph()
        self._parameters = [parameter for parameter in working.module.parameters() if parameter.requires_grad]
        self._batch: list[Tensor] = []

    def _run_step(self) -> None:
        with self._working.autocast():
            loss = run_step(self._working.module, self._batch)
        self._gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        # As a backward pass leaves them, for the optimisers' fused kernels.
        self._gradients = tuple(
            gradient if gradient is None or gradient.stride() == own.stride() else torch.empty_like(own).copy_(gradient)
            for own, gradient in zip(self._parameters, self._gradients, strict=True)
        )
        self._loss: Tensor = loss.detach()

    def _record(self, batch: Sequence[Tensor]) -> None:
        device, self._batch = self._working.device, [part.clone() for part in batch]
        buffers = [(buffer, buffer.clone()) for buffer in self._working.module.buffers()]
        main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        with own_randomness(0, device):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                for _ in range(WARM_UP_STEPS):
                    self._run_step()
            main.wait_stream(side)
            # NCCL's threads may call CUDA meanwhile.
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._run_step()
        for buffer, value in buffers:
            buffer.copy_(value)

    def compute_gradients(self, batch: Sequence[Tensor]) -> Tensor:
        if not self._batch:
            self._record(batch)
        for own, part in zip(self._batch, batch, strict=True):
            own.copy_(part)
        self._graph.replay()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._loss.clone()
