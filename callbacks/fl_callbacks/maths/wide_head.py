"""A wide, non-linear head that least squares can still fit: random Fourier features of several stages of a backbone."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_common.errors import UserError, suggestion
from fl_common.files import load_tree, save_tree
from fl_common.probe import Probe

GAIN = 2.0  # of the random projection; the kernel is exp(-GAIN^2 * distance^2 / 2)


def default_stages(module: nn.Module) -> list[str]:
    """The blocks of a timm network from its third feature level on, but for the last, which is the head's input."""
    for prefix, network in module.named_modules():
        if isinstance(levels := getattr(network, "feature_info", None), list) and len(levels) > 2:
            stages = []
            for level in levels[2:]:
                name = f"{prefix}.{level['module']}".lstrip(".")
                stage = module.get_submodule(name)
                stages += (
                    [f"{name}.{child}" for child, _ in stage.named_children()]
                    if type(stage) is nn.Sequential
                    else [name]
                )
            return stages[:-1]
    return []


def _pooled(output: Tensor) -> Tensor:
    return output if output.ndim == 2 else output.mean(1) if output.ndim == 3 else output.flatten(2).mean(2)


class WideHead:
    """The non-linear head that `AFL(width=...)` fits by least squares, on random Fourier features.

    It predicts [cos(z R + phase), z] W, where z joins the pooled outputs of several layers and the input of the model's
    head. Each part of z is centred and scaled for each sample, so it needs no statistics of the data.
    """

    def __init__(self, head: str, stages: Sequence[str], sizes: Sequence[int], width: int, seed: int) -> None:
        self.head, self.stages, self.sizes, self.width, self.seed = head, list(stages), list(sizes), width, seed
        self.weight = torch.zeros(0)

    @classmethod
    def for_model(cls, probe: Probe, example: Any, stages: Sequence[str] | None, width: int, seed: int) -> "WideHead":
        names = dict(probe.module.named_modules())
        prefix = getattr(probe.module, "export_prefix", "")
        stages = default_stages(probe.module) if stages is None else [prefix + stage for stage in stages]
        if unknown := [stage for stage in stages if stage not in names]:
            raise UserError(
                f"The model has no layer {unknown[0]!r} to take features from.{suggestion(unknown[0], names)}"
            )
        wide = cls(str(probe.head_name), stages, [], width, seed)
        wide.sizes = [part.shape[1] for part in wide._parts(probe, example)]
        return wide

    def _parts(self, probe: Probe, batch: Any) -> list[Tensor]:
        outputs: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(
                    probe.module.get_submodule(stage).register_forward_hook(partial(_keep, outputs, stage))
                )
            features = probe.features(batch)
        if silent := [stage for stage in self.stages if stage not in outputs]:
            raise UserError(f"The layer {silent[0]!r} does not run before the head, so it gives no features.")
        return [*(outputs[stage] for stage in self.stages), features]

    def tap(self, probe: Probe, batch: Any) -> Tensor:
        """The raw features of all stages, side by side; the head's input comes last."""
        return torch.cat(self._parts(probe, batch), 1)

    @cached_property
    def projection(self) -> Tensor:
        """R, with the phases as its last row."""
        generator = torch.Generator().manual_seed(self.seed)
        directions = GAIN * torch.randn(sum(self.sizes), self.width, generator=generator)
        return torch.cat([directions, 2 * math.pi * torch.rand(1, self.width, generator=generator)])

    def expand(self, features: Tensor) -> Tensor:
        parts = [F.normalize(part - part.mean(1, keepdim=True)) for part in features.float().split(self.sizes, 1)]
        projection = self.projection = self.projection.to(features.device)
        z = torch.cat(parts, 1) / math.sqrt(len(parts))
        return torch.cat([torch.addmm(projection[-1], z, projection[:-1]).cos_(), z], 1)

    def fit(self, joint: Tensor, ridge: float) -> None:
        """Solve from the Gram matrix of the rows [expanded features, one-hot label], which is overwritten."""
        size = self.width + sum(self.sizes)
        gram, penalty = joint[:size, :size], ridge * float(joint.diagonal()[: self.width].mean())
        gram.diagonal()[: self.width] += penalty
        gram.diagonal()[self.width :] += penalty / self.width  # z has length 1, the cosines about sqrt(width)
        weight = torch.cholesky_solve(joint[:size, size:], torch.linalg.cholesky(gram))
        self.weight = weight.float().cpu().contiguous()  # as a loaded copy is, which must round alike

    def classify(self, features: Tensor) -> Tensor:
        self.weight = self.weight.to(features.device)
        return self.expand(features) @ self.weight

    def attach(self, module: nn.Module) -> ExitStack:
        """Make `module` predict with this head, until the returned context is closed. Its weights do not change."""
        outputs: dict[str, Tensor] = {}
        hooks = ExitStack()
        for stage in self.stages:
            hooks.enter_context(module.get_submodule(stage).register_forward_hook(partial(_keep, outputs, stage)))
        hooks.enter_context(module.get_submodule(self.head).register_forward_hook(partial(self._answer, outputs)))
        return hooks

    def _answer(self, outputs: dict[str, Tensor], _: nn.Module, inputs: tuple[Tensor, ...], __: Tensor) -> Tensor:
        return self.classify(torch.cat([*(outputs[stage] for stage in self.stages), inputs[0]], 1))

    def as_tree(self, strip_prefix: str = "") -> dict[str, Any]:
        head, *stages = (name.removeprefix(strip_prefix) for name in (self.head, *self.stages))
        layout = {"head": head, "stages": stages, "sizes": self.sizes, "width": self.width, "seed": self.seed}
        # The projection is stored, since another version of torch may draw other numbers from the seed.
        return {"layout": layout, "projection": self.projection, "weight": self.weight}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "WideHead":
        wide = cls(**tree["layout"])
        wide.projection, wide.weight = tree["projection"], tree["weight"]
        return wide

    def save(self, path: str | Path, *, strip_prefix: str = "") -> None:
        save_tree(Path(path), self.as_tree(strip_prefix))

    @classmethod
    def load(cls, path: str | Path) -> "WideHead":
        """Read a wide head from `path`, which is a run's wide_head.safetensors."""
        return cls.from_tree(load_tree(Path(path)))


def _keep(outputs: dict[str, Tensor], stage: str, _: nn.Module, __: Any, output: Tensor) -> None:
    outputs[stage] = _pooled(output)
