"""What a client's validation during local training records on the module, such as the best loss so far.

Such a record describes the client's locally trained model. The fit keeps it, but the reported scores are those of
the model after aggregation, and must not include it.
"""

from collections.abc import Collection
from typing import Any

from torchmetrics import Metric

from fl_common.attributes import Attributes, ChangedValues
from fl_lightning.site.steering import names_used_in


def records_since(before: Attributes, module: Any) -> set[str]:
    """The paths of what validation has changed. An attribute that training computes with, such as a weight in the
    loss, is part of the model and no record."""
    used_by_training = names_used_in(type(module), ("training_step", "forward"))
    metrics = [name for name, layer in module.named_modules() if isinstance(layer, Metric)]
    changed, _ = before.changed_values()
    paths = {_path_of(key) for key in changed}
    return {path for path in paths if _is_within(path, metrics) or path.partition(".")[0] not in used_by_training}


def without_records(values: ChangedValues, records: Collection[str]) -> ChangedValues:
    return {key: value for key, value in values.items() if not _is_within(_path_of(key), records)}


def _path_of(key: tuple[str, str, str | int]) -> str:
    """With dots, as `named_modules` gives it."""
    _, owner, name = key
    parts = [*owner.split("/"), str(name)]
    return ".".join(part for part in parts if part not in ("", "_modules", "_buffers"))


def _is_within(path: str, owners: Collection[str]) -> bool:
    return any(path == owner or path.startswith(f"{owner}.") for owner in owners)
