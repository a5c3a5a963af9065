"""A run's partition.json, from which --partition gives the same clients again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_common.errors import UserError, check_range
from fl_common.files import write_json
from fl_lightning.data import partition
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.yaml_files import read_yaml

Parts = list[np.ndarray]  # rows of the training data, by client


@dataclass
class SavedPartition:
    train: Parts
    val: Parts
    test: Parts
    unused: Parts  # what would have been the clients' test data, had the run not been tuning
    client_holdout: float = 0.0  # the share by which `test` was set aside, if a share decided it
    names: Sequence[str] | None = None  # where the data says whose a sample is

    @property
    def dealt(self) -> Parts:
        """Each client's rows before --client-holdout took any."""
        if not self.client_holdout:
            return self.train
        return [np.sort(np.concatenate(own)) for own in zip(self.train, self.test, self.unused, strict=True)]

    @property
    def has_own_held_out_rows(self) -> bool:
        """A script chose them, so no share gives them again."""
        return not self.client_holdout and any(map(len, [*self.val, *self.test]))

    def write(self, path: Path) -> None:
        held_out = {name: getattr(self, name) for name in ("val", "test", "unused")}
        held_out = {name: parts for name, parts in held_out.items() if any(map(len, parts))}
        how_made = {"client_holdout": self.client_holdout, "names": self.names}
        write_json(path, partition.as_lists({"clients": self.train, **held_out}, path) | how_made, indent=None)

    @classmethod
    def read(cls, settings: Settings) -> "SavedPartition":
        path = Path(settings.partition).expanduser()
        content = partition.read(path)
        train, val, test, unused = (
            partition.parts_in(content, name, path) for name in ("clients", "val", "test", "unused")
        )
        saved = cls(train, val, test, unused, content.get("client_holdout", 0.0), content.get("names"))
        check_range(f"client_holdout in {path}", saved.client_holdout, 0, 0.9)
        if saved.names is not None and not len(set(map(str, saved.names))) == len(saved.names) == len(train):
            raise UserError(f"{path} must have one name for each of its {len(train):,} clients.")
        if saved.has_own_held_out_rows and (settings.holdout or settings.client_holdout):
            raise UserError(f"{path} says which rows are held out. Leave out --holdout and --client-holdout.")
        if settings.client_holdout and not settings.resume and "client_holdout" not in content:
            _refuse_if_rows_are_lost(path)
        return saved


def _refuse_if_rows_are_lost(path: Path) -> None:
    """Earlier releases saved only the rows that were trained on."""
    config = path.with_name("config.yaml")
    if config.exists() and path.with_name("model.json").exists() and float(read_yaml(config).get("client_holdout", 0)):
        raise UserError(
            f"{path} does not record which rows its run held out, so --client-holdout would test on rows which that "
            f"run trained on. For the same clients, give --config {config} in place of --partition."
        )
