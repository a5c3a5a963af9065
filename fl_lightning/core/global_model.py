"""The global model, its versions, and what a site needs to catch up with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_callbacks.maths.wide_head import WideHead
from fl_common.attributes import Settings
from fl_lightning.core.messages import sent_copy
from fl_lightning.core.working_model import WorkingModel


@dataclass
class Extras:
    """What a version has beside its weights and statistics. It seldom changes."""

    tensors: dict[str, Tensor]  # frozen parameters, integer buffers, and the first values of local tensors
    requires_grad: dict[str, bool]
    settings: Settings  # what callbacks have set on the module
    bypassed: list[str]
    embedding_head: WideHead | None
    predicting_head: WideHead | None

    def apply_to(self, working: WorkingModel) -> None:
        for name, value in self.tensors.items():
            working.start.others[name].copy_(value)
        working.start.changed_others.update(self.tensors)
        working.start.requires_grad |= self.requires_grad
        working.amend(self.settings)
        working.bypassed = self.bypassed
        working.embedding_head, working.predicting_head = self.embedding_head, self.predicting_head


class GlobalModel:
    """The server's hooks and callbacks change the module as they like. `refresh` makes that the next version."""

    def __init__(self, working: WorkingModel) -> None:
        self.working, self.module = working, working.module
        self.version = 0
        self.shared_version = 0  # in which the weights or statistics last changed
        self.extras_version = 0  # in which anything else did
        self.settings: Settings = {}
        self.is_altered = False  # whether its settings, its frozen tensors or what is frozen have ever changed
        self._tensor_versions: dict[str, int] = {}

    @property
    def is_whole(self) -> bool:
        """With local tensors it is not, and a score for it would mean nothing."""
        return not self.working.tensors.local

    def refresh(self, settings: Settings | None = None) -> None:
        working = self.working
        start, tensors = working.start, working.tensors
        changed = start.differing(start.others)
        flags = {name: parameter.requires_grad for name, parameter in tensors.parameters.items()}
        is_altered = bool(changed or settings or flags != start.requires_grad)
        if working.bypassed and (is_altered or not torch.equal(tensors.read_statistics(), start.statistics)):
            self.bypass([])  # the features no longer hold
        if is_altered:
            self._note_new_extras()
            self.is_altered = True
            self.settings |= settings or {}
            self._tensor_versions |= dict.fromkeys(changed, self.version)
            self._extras({name: tensors[name].detach() for name in changed}, flags).apply_to(working)
        if start.read_shared():
            self.version = self.shared_version = self.version + 1

    def _note_new_extras(self) -> None:
        self.version = self.extras_version = self.version + 1

    def bypass(self, layers: list[str]) -> None:
        """Local training skips these layers, and trains the head on features."""
        self.working.bypassed = layers
        self._note_new_extras()

    def embed_with(self, head: WideHead | None) -> None:
        if head is not self.working.embedding_head:
            self.working.embedding_head = head
            self._note_new_extras()

    def predict_with(self, head: WideHead) -> None:
        self.working.predicting_head = head
        self._note_new_extras()

    def extras_since(self, version: int | None) -> Extras:
        """For a site that has this version. With None it has none, and gets every tensor."""
        start = self.working.start
        names = [name for name in start.others if version is None or self._tensor_versions.get(name, 0) > version]
        return self._extras(sent_copy({name: start.others[name] for name in names}), start.requires_grad)

    def _extras(self, tensors: dict[str, Tensor], requires_grad: dict[str, bool]) -> Extras:
        working = self.working
        heads = working.embedding_head, working.predicting_head
        return Extras(tensors, requires_grad, self.settings, working.bypassed, *heads)
