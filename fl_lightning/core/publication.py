"""The one list of what a private run may publish. Whatever is not named here is withheld."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, TypeVar

Kind = Literal["file", "checkpoint", "column", "summary", "fingerprint", "fact"]
T = TypeVar("T")

# Each entry depends on the clients' data only through the noisy model. A * stands for any text.
PUBLIC: dict[Kind, tuple[str, ...]] = {
    # In the run's folder. Other files go to its private folder.
    "file": (
        "config.yaml", "metrics.csv", "summary.json", "model.safetensors", "model.json", "module.json", "guiding.json",
        "adapter", "figures", "checkpoint/state.safetensors",
    ),
    # Entries of the checkpoint. The others go to the private folder too.
    "checkpoint": (
        "model", "base", "requires_grad", "settings", "methods", "callbacks", "stopped", "history", "round", "factors",
        "wandb_id", "columns_name_their_split", "accuracy_is_share",
    ),
    # Of metrics.csv and the loggers. The server's own data is public, and traffic is that of the expected cohort.
    # Callbacks, and methods that say `suits_privacy`, may add columns of their own.
    "column": ("round", "test/*", "val/*", "train/lr", "comm/*"),
    "summary": (
        "rounds", "test_accuracy", "test_loss", "best_accuracy", "best_round", "held_out", "traffic", "weights_sha256",
        "test_fingerprint", "fingerprints", "lr_schedule", "versions", "accuracy_is_share", "captured_step",
    ),
    "fingerprint": ("the test samples", "*'s code", "*'s data", "which arguments are given"),
    # What decides the console's lines, plots, the model's shape, and what the server's hooks are told.
    "fact": ("the number of clients",),
}  # fmt: skip

# Facts that a run asks about.
COHORT = "who took part in a round, and how each fared"
SIZES = "how many samples the clients have, and of which classes"
CLASSES = "which classes occur in the clients' data"
SCORES = "scores on the clients' own samples"
MACHINE = "the machine, its load over time, and what is printed on it"


@dataclass(frozen=True)
class Publication:
    """What a run may publish: everything, or if it is private only what `PUBLIC` names."""

    private_method: str | None = None  # the method that promises privacy

    def allows(self, kind: Kind, name: str) -> bool:
        return self.private_method is None or any(fnmatchcase(name, pattern) for pattern in PUBLIC[kind])

    def only(self, kind: Kind, values: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in values.items() if self.allows(kind, name)}
