"""What a checkpoint holds of the server, and how that is put back."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from fl_common.attributes import Attributes
from fl_lightning.core.federation import Federation
from fl_lightning.core.method import Method, restore_state, saved_state
from fl_lightning.run.callbacks import RoundTrainer
from fl_lightning.run.folder import without_sparse
from fl_lightning.run.frozen_base import FrozenBase
from fl_lightning.site.own_evaluation import VALIDATION_NAMES, stages_of


def state_of(
    federation: Federation, methods: Sequence[Method], trainer: RoundTrainer, base: FrozenBase
) -> dict[str, Any]:
    model, hashes = base.split(without_sparse(federation.module.state_dict()))
    return {
        "model": model,
        "base": hashes,
        "client_figures": (federation.client_figures_round, federation.client_figures),
        "requires_grad": {name: parameter.requires_grad for name, parameter in federation.module.named_parameters()},
        "settings": trainer.settings,
        "methods": {method.name: saved_state(method) for method in methods},
        "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
        "stopped": bool(trainer.should_stop),
        "left_out": sorted(federation.left_out),
        "history": federation.history,
        "columns_name_their_split": True,
        "preparation": federation.preparation,
        "samples": federation.samples,
        "uploads": federation.reply_bytes,
    }


def restore(saved: Mapping[str, Any], federation: Federation, methods: Sequence[Method], trainer: RoundTrainer) -> None:
    module = federation.module
    module.load_state_dict(saved["model"], strict=False)  # its own frozen base and sparse buffers complete it
    federation.client_figures_round, federation.client_figures = saved.get("client_figures", (0, {}))
    for name, requires_grad in saved.get("requires_grad", {}).items():
        module.get_parameter(name).requires_grad_(requires_grad)
    trainer.settings = saved.get("settings", {})
    attributes = Attributes(module)
    attributes.amend(trainer.settings)
    attributes.restore()
    for method in methods:
        restore_state(method, move_data_to_device(saved["methods"][method.name], federation.device))
    for callback in trainer.callbacks:
        if state := saved["callbacks"].get(callback.state_key):
            callback.load_state_dict(state)
    federation.round = trainer.current_epoch = trainer.global_step = saved["round"]
    federation.history, trainer.should_stop = saved["history"], saved["stopped"]
    if not saved.get("columns_name_their_split") and federation.plan.val is None and stages_of(module):
        federation.history = list(map(_with_test_scores_under_test, federation.history))
    federation.samples.update(saved.get("samples", {}))
    federation.preparation |= saved.get("preparation", saved.get("survey_bytes", {}))
    federation.reply_bytes, federation.left_out = saved["uploads"], set(saved.get("left_out", ()))
    trainer.publish(federation.history[-1] if federation.history else {})


def _with_test_scores_under_test(row: Mapping[str, float]) -> dict[str, float]:
    """Earlier releases kept a name such as val/f1 for a score on the test set."""
    renamed, others = {}, {}
    for column, value in row.items():
        stage, _, name = column.partition("/")
        if stage in VALIDATION_NAMES:
            renamed[f"test/{name}"] = value
        else:
            others[column] = value
    return renamed | others
