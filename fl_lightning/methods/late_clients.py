"""Adding a client to a finished AFL run, or removing one. Its features must be computed as the run computed them."""

from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from fl_callbacks.maths import analytic
from fl_common.isolation import CPU, evaluating
from fl_common.probe import Probe
from fl_common.steps import labels_of
from fl_lightning.authoring import Shard, UserError, check_range
from fl_lightning.folding import for_inference

TRIAL_SAMPLES = 32


def add(
    module: nn.Module, solution: analytic.Solution, shard: Shard, head: str | None, ridge: float | None
) -> analytic.Solution:
    if not len(shard):
        return solution
    client = _LateClient(module, solution, shard, head)
    own = analytic.local_solution(client.features, client.labels, client.head.out_features)
    return _refit(client.head, analytic.merge(solution, own), ridge)


def remove(
    module: nn.Module, solution: analytic.Solution, shard: Shard, head: str | None, ridge: float | None
) -> analytic.Solution:
    if not len(shard):
        return solution
    client = _LateClient(module, solution, shard, head)
    are_the_same_bits = analytic.checksum([(client.features, client.labels)]) in solution.checksums
    if not are_the_same_bits and not client.features_are_repeatable():
        raise UserError(
            "This client cannot be removed, since the features that it joined with cannot be computed again. They "
            "depend on the other samples of a batch, as with padding that the model does not mask, or on a random "
            "transform. Fit the remaining clients anew."
        )
    return _refit(client.head, analytic.without(solution, client.features, client.labels), ridge)


class _LateClient:
    @torch.no_grad()
    def __init__(self, module: nn.Module, solution: analytic.Solution, shard: Shard, head: str | None) -> None:
        if solution.prepares_batches and shard.collate is None:
            raise UserError(
                "The run prepared its clients' batches with a collate_fn or with a DataModule's transfer hooks. Give "
                "this client's data as a DataLoader whose collate_fn does the same."
            )
        self._module, self._shard = module, shard
        with evaluating(module):
            probe = Probe(module, example := self._batch([0, -1]), head)
            probe.require_classifier("AFL")
            probe.require_plain_head("AFL")
            # As the run computed them: with BatchNorm unfolded, they would be rounded otherwise.
            self._probe, self.head = for_inference(probe, example), probe.head
        self._order = torch.from_numpy(shard.indices.argsort(kind="stable"))  # the run reads a dataset in its order
        self.features, self.labels = self._read(self._order, solution.batch_size or shard.batch_size(TRIAL_SAMPLES))
        # The run's checksum takes the samples in the client's order.
        back = self._order.argsort()
        self.features, self.labels = self.features[back], self.labels[back]

    def features_are_repeatable(self) -> bool:
        """Whether a second reading in other batches gives the same features, up to rounding."""
        positions = torch.arange(TRIAL_SAMPLES) % len(self._shard)
        again, _ = self._read(positions, 2)
        first = self.features[positions].double()
        tolerance = max(1e-3, 16 * analytic.precision_of(again))
        return bool((again - first).norm() <= tolerance * first.norm())

    @torch.no_grad()
    def _read(self, positions: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        features, labels = [], []
        with evaluating(self._module):
            for part in positions.split(batch_size):
                batch = self._batch(part.tolist())
                features.append(self._probe.features(batch).cpu())
                labels.append(labels_of(batch).cpu())
        return torch.cat(features), torch.cat(labels)

    def _batch(self, positions: list[int]) -> Any:
        """After the module's transfer hooks."""
        module: Any = self._module
        batch, device = self._shard.batch(positions, CPU), next(module.parameters()).device
        if not hasattr(module, "transfer_batch_to_device"):
            return move_data_to_device(batch, device)
        batch = module.transfer_batch_to_device(module.on_before_batch_transfer(batch, 0), device, 0)
        return module.on_after_batch_transfer(move_data_to_device(batch, device), 0)


def _refit(head: nn.Linear, solution: analytic.Solution, ridge: float | None) -> analytic.Solution:
    if ridge is not None:
        check_range("ridge", ridge)
        solution = replace(solution, ridge=ridge)
    analytic.write_head(head, solution.solved(solution.ridge, "give this call a larger ridge, such as ridge=0.01."))
    return solution
