"""The hooks that start a kept fit run in every round. One long fit would run them once, on the first weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fl_common.attributes import Attributes, is_storable
from fl_common.steps import tensors_in
from fl_lightning.core.tensors import same_values
from fl_lightning.core.working_model import WorkingModel


class StartHooks:
    """Make it before those hooks run."""

    def __init__(self, working: WorkingModel, snapshot: Callable[[], Attributes]) -> None:
        self._working, self._snapshot = working, snapshot
        self._attributes, self._buffers = snapshot(), working.start.snapshot(working.tensors.statistic_names)

    def as_in_the_first_round(self, first: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """After the hooks: note what they have set, or in a later round put back what they set in the `first`."""
        tensors = self._working.tensors
        filled = [name for name, before in self._buffers.items() if not same_values(tensors[name], before)]
        if first is None:
            attributes, _ = self._attributes.changed_values(leave_out=self._views_the_weights)
            return {"attributes": attributes, "buffers": self._working.start.snapshot(filled)}
        self._snapshot().take_values(first["attributes"], self._working.device)
        with torch.no_grad():
            for name in first["buffers"].keys() & filled:
                tensors[name].copy_(first["buffers"][name])
        return first

    def _views_the_weights(self, before: Any, after: Any) -> bool:
        return is_storable(after) and any(map(self._attributes.is_view_of_a_parameter, tensors_in(after)))
