"""Features computed once for all clients, shared among the ranks and cached on disk."""

import hashlib
import pickle
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import FORMAT_VERSION, load_tree, save_tree
from fl_callbacks._helpers.isolation import derive_seed, evaluating, own_randomness, seed_all
from fl_callbacks._helpers.probe import Probe, are_labels, labels_of, logits_of, loss_of, run_step, targets_of, watching
from fl_callbacks.maths.wide_head import WideHead
from fl_lightning.client.evaluation import inference_batch_size
from fl_lightning.client.folding import for_inference
from fl_lightning.client.local import WorkingModel
from fl_lightning.core.shard import Shard, content_hash, hash_tensors
from fl_lightning.data.decoding import cache_folder

WORTH_CACHING_SECONDS = 1.0


def backbone_hash(working: WorkingModel) -> str:
    head = {id(parameter) for parameter in working.probe.head.parameters()}
    return hash_tensors(t for t in (*working.module.parameters(), *working.module.buffers()) if id(t) not in head)


class Embedding:
    """The features of a group of shards. They are taken in batches that do not depend on the split."""

    def __init__(self, working: WorkingModel, shards: Sequence[Shard], wide: WideHead | None) -> None:
        self.working, self.wide, self._shards = working, wide, shards
        by_source = defaultdict(list)
        for shard in shards:
            by_source[id(shard.source)].append(shard)
        self._parts = {
            key: Shard(group[0].source, np.unique(np.concatenate([shard.indices for shard in group])))
            for key, group in by_source.items()
        }
        self._probe = for_inference(working.probe, working.example)
        self._size = inference_batch_size(working)
        self._jobs = [(part, start) for part in self._parts.values() for start in range(0, len(part), self._size)]
        self._first = self._compute(0)
        self._path = self._cache_path(slice(None))
        self._seconds = 0.0
        self.features = self.labels = torch.zeros(0)

    @torch.no_grad()
    def _compute(self, job: int) -> tuple[Tensor, Tensor]:
        part, start = self._jobs[job]
        working = self.working
        seed_all(derive_seed(working.plan.seed, "features", job), working.device)
        batch = working.prepared(part.batch(np.arange(start, min(start + self._size, len(part))), working.device))
        features = self.wide.tap(self._probe, batch) if self.wide else self._probe.features(batch)
        return features.cpu(), labels_of(batch).cpu()

    def _cache_path(self, columns: slice) -> Any:
        contents = [content_hash(part.source) for part in self._parts.values()]
        if None in contents:
            return None
        # The first batch's features stand for the code, which weights alone would not show.
        rows = hash_tensors(
            [self._first[0][:, columns], *(torch.from_numpy(part.indices) for part in self._parts.values())]
        )
        key = hashlib.sha256(repr((contents, rows, backbone_hash(self.working))).encode()).hexdigest()[:32]
        return cache_folder() / f"features-v{FORMAT_VERSION}" / f"{key}.safetensors"

    def load(self) -> bool:
        with suppress(UserError):
            if self._path:
                self.features, self.labels = load_tree(self._path)
        return len(self.labels) > 0

    def compute_share(self) -> None:
        team, began, row = self.working.team, time.perf_counter(), 0
        count = sum(map(len, self._parts.values()))
        self.features = self._first[0].new_zeros(count, self._first[0].shape[1])
        self.labels = torch.zeros(count, dtype=torch.long)
        hidden = team.rank > 0
        for job, (part, start) in enumerate(
            tqdm(self._jobs, "Features", leave=False, disable=hidden, delay=2, mininterval=bar_interval())
        ):
            rows = slice(row, row := row + min(self._size, len(part) - start))
            if job % team.size == team.rank:
                self.features[rows], self.labels[rows] = self._compute(job) if job else self._first
        self._seconds = time.perf_counter() - began

    def exchange(self) -> None:
        team = self.working.team
        team.add_up_everywhere(self.features)  # each row is zero on all ranks but one
        team.add_up_everywhere(self.labels)
        if self._path and team.rank % team.local_size == 0 and self._seconds > WORTH_CACHING_SECONDS:
            with suppress(UserError):  # a full cache disk is no reason to stop
                save_tree(self._path, (self.features, self.labels))
                if self.wide:  # the head's own input is among the stages, and serves plain AFL
                    plain = slice(-self.wide.sizes[-1], None)
                    save_tree(self._cache_path(plain), (self.features[:, plain], self.labels))

    def shards(self) -> list[Shard]:
        table = TensorDataset(self.features, self.labels)
        offsets = dict(zip(self._parts, np.cumsum([0, *map(len, self._parts.values())]), strict=False))
        return [
            Shard(
                table, offsets[id(shard.source)] + np.searchsorted(self._parts[id(shard.source)].indices, shard.indices)
            )
            for shard in self._shards
        ]


def bar_interval() -> float:
    """Progress bars redraw rarely where they go into a log file."""
    return 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15.0


@torch.no_grad()
def ends_in_head(probe: Probe, example: Any) -> bool:
    """Whether the model's output is just its head's."""
    with evaluating(probe.module), watching(probe.head) as seen:
        output = probe.run(example)
    return not probe.uses_forward or logits_of(output) is seen.logits


@contextmanager
def head_only(layers: Sequence[nn.Module], head: nn.Module) -> Iterator[None]:
    """Make the layers take features, and pass them straight to the head."""
    for layer in layers:
        layer.__dict__["forward"] = head.__call__
    try:
        yield
    finally:
        for layer in layers:
            del layer.__dict__["forward"]


@torch.no_grad()
def skippable_layers(working: WorkingModel) -> list[nn.Module]:
    """The layers to put under `head_only`, if only the head trains and nothing before it is random or adapts."""
    weights = working.tensors.weights.tensors
    frozen = len(list(working.module.parameters())) > len(weights)
    if not frozen or len(weights) > 2 or not all(shard.is_repeatable for shard in working.plan.clients):
        return []
    probe, example = working.probe, working.example
    if not (probe.uses_forward and probe.head_name and are_labels(targets_of(example))):
        return []
    if any("batch_transfer" in hook for hook in working.hooks) or set(weights) != set(probe.head.parameters()):
        return []
    calls: list[tuple[nn.Module, Any, Any]] = []
    with ExitStack() as stack:
        stack.callback(working.reset)
        stack.enter_context(own_randomness(0, working.device))
        with evaluating(working.module):
            features = probe.features(example)
        for layer in working.module.modules():
            stack.enter_context(layer.register_forward_hook(lambda *call: calls.append(call)))
        seen, before = stack.enter_context(watching(probe.head)), _random_state(working.device)
        loss = loss_of(run_step(working.module, example))
        unchanged = before == _random_state(working.device) and torch.equal(
            working.tensors.read_statistics(), working.statistics
        )
        if loss is None or not unchanged or not torch.equal(seen.features, features):
            return []
        layers = [
            layer for layer, inputs, output in calls if inputs and inputs[0] is example[0] and output is seen.logits
        ]
        layers = [layer for layer in layers if layer is not probe.head]
        with suppress(Exception), head_only(layers, probe.head):  # a step that looks at its images fails here
            if loss_of(run_step(working.module, [features, example[1]])) == loss:
                return layers
    return []


def _random_state(device: torch.device) -> Any:
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist(), on_gpu
