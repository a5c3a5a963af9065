"""Refusing the settings that the user asked for, and that the run would not use."""

from collections.abc import Iterable, Sequence

from fl_common.errors import UserError
from fl_lightning.core.method import Method
from fl_lightning.experiment.settings import Settings
from fl_lightning.methods import AFL

OF_PARTITIONS = {"dirichlet": ("alpha", "min_size", "dirichlet_cap"), "shards": ("shards_per_client",)}


def refuse_unused(settings: Settings, names: Iterable[str], reason: str, cure: str = "Leave it out.") -> None:
    if name := min(settings.asked.intersection(names), default=None):
        raise UserError(f"{name} would have no effect, since {reason}. {cure}")


def refuse_unused_by_partition(settings: Settings) -> None:
    for partition, names in OF_PARTITIONS.items():
        if settings.partition != partition:
            cure = f"Leave it out, or give --partition {partition}."
            refuse_unused(settings, names, f"the partition is {settings.partition}", cure)


def refuse_unused_by_afl(settings: Settings, methods: Sequence[Method]) -> None:
    """AFL cannot refuse these itself, since a stored run or a sweep's other entries may have brought them."""
    for afl in (method for method in methods if type(method) is AFL):
        has_ridge = afl.width or settings.rounds or afl.classifier in ("ridge", "lda")
        for name, is_unused, reason in (
            ("scale", not settings.rounds, "no rounds follow the head"),
            ("stages", not afl.width, "there is no wide head without afl.width"),
            ("delta", afl.epsilon is None, "the head is not private without afl.epsilon"),
            ("ridge", afl.epsilon is not None, "the ridge of a private head follows from the noise"),
            ("ridge", not has_ridge, "the head has no ridge unless afl.classifier is ridge or lda"),
        ):
            if is_unused and getattr(afl, name) != getattr(AFL, name):
                refuse_unused(settings, [f"afl.{name}"], reason)
