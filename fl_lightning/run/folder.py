"""A run's folder: claiming it, its checkpoint, and its results."""

import math
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor, nn

from fl_common.csv_text import as_text, csv_line
from fl_common.errors import UserError
from fl_common.files import flush_to_disk, load_tree, save_tree, write_json, write_text
from fl_common.versions import FORMAT_VERSION
from fl_lightning.core.publication import Publication
from fl_lightning.core.tensors import is_dense
from fl_lightning.data.shard import hash_tensors
from fl_lightning.run import private_folder
from fl_lightning.server.keys import KEY_SUFFIX
from fl_lightning.server.store import Store

CHECKPOINT = "checkpoint/state.safetensors"
CLIENT_STATES = "checkpoint/clients"
RESULTS = ("summary.json", "model.safetensors")
# The files and folders that a run may write to. It does not start where the user has any of them.
OUTPUTS = (
    "config.yaml", "metrics.csv", *RESULTS, "model.json", "module.json", "partition.json", "guiding.json",
    "clients.csv", "analytic.safetensors", "wide_head.safetensors", CLIENT_STATES, "client_models", "adapter",
    "figures", "landscape",
)  # fmt: skip
SAVING_SHARE = 0.03  # of the running time
LIBRARIES = ("fl-lightning", "torch", "lightning", "torchmetrics", "timm", "numpy")
Row = Mapping[str, float]


def holds_run(path: Path) -> bool:
    """A config.yaml that does not begin as a run's does is the user's."""
    config = path / "config.yaml"
    return (path / CHECKPOINT).exists() or (config.is_file() and config.read_bytes().startswith(b"format_version:"))


def _check_nothing_is_in_the_way(path: Path, names: Iterable[str]) -> None:
    for name in names:
        if (taken := path / name).is_file() or any(file.is_file() for file in taken.rglob("*")):
            raise UserError(
                f"{taken} is not part of a run that can be resumed, and a new run would overwrite it. "
                "Choose another --out, or move it away."
            )


def check_free(path: Path, resume: bool) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file. Name a folder.")
    if not holds_run(path):
        _check_nothing_is_in_the_way(path, OUTPUTS)
    elif not resume:
        raise UserError(
            f"{path} already holds a run. Continue it with --resume (resume=True), or choose another --out."
        )
    elif not (path / CHECKPOINT).exists() and _holds_results(path):
        raise UserError(
            f"{path} holds results without their checkpoint, so it cannot be resumed. Choose another --out."
        )
    elif not (path / "checkpoint").is_dir():  # a run makes that first, so the config.yaml is a copy
        _check_nothing_is_in_the_way(path, [name for name in OUTPUTS if name != "config.yaml"])


def holds_keys(path: Path) -> bool:
    return any(path.glob(f"checkpoint/*{KEY_SUFFIX}"))


def _withheld_part(round_number: int) -> str:
    """Each is kept, since a copy of the run may still be at that round."""
    return f"checkpoint/withheld-{round_number}.safetensors"


def _holds_results(path: Path) -> bool:
    """The first checkpoint is written before round 1, so a run that was killed earlier has at most round 0's row."""
    metrics = path / "metrics.csv"
    rows = metrics.read_bytes().splitlines()[1:] if metrics.exists() else []
    return any((path / name).exists() for name in RESULTS) or any(not row.startswith(b"0,") for row in rows)


def new_folder(path: Path) -> Path:
    """Make `path`, or else the first of path-2, path-3 and so on that nobody has, even at the same moment."""
    count = 1
    while True:
        candidate = path.with_name(path.name if count == 1 else f"{path.name}-{count}")
        try:
            candidate.mkdir(parents=True)
        except FileExistsError:
            count += 1
        except OSError as error:
            raise UserError(f"Cannot make {candidate}: {error.strerror}. Choose a folder with --out.") from error
        else:
            return candidate


class RunFolder:
    def __init__(self, path: Path, publication: Publication) -> None:
        self.path, self._publication = path, publication
        self.state_file = path / CHECKPOINT
        self._private_folder: Path | None = None
        self.saving_seconds = 0.0
        self._next_save = 0.0
        self._columns: list[str] = []
        self._rows = 0

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[dict[str, Any] | None]:
        """Hold the folder against other runs, and yield its checkpoint if there is one to resume."""
        check_free(self.path, resume=True)
        lock = FileLock(self.path / ".lock", timeout=5 if resume else 0)  # a killed run's workers take a moment to go
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"{self.path} is in use by another run. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write to --out {self.path}: {error.strerror}.") from error
        try:
            check_free(self.path, resume)
            self._remove_leftovers()
            if holds_run(self.path) and holds_keys(self.path):
                RunFolder(self.path, Publication("A private method")).move_private_files()
            yield self._load() if self.state_file.exists() else None
        finally:
            lock.release()

    def _remove_leftovers(self) -> None:
        """Of writes that a kill cut short: ours, and those of safetensors."""
        if holds_run(self.path):
            leftovers = [file for name in OUTPUTS for file in self.path.glob(f".{name}.*.partial")]
            for folder in ("checkpoint", *OUTPUTS):
                leftovers += [*(self.path / folder).rglob(".*.partial"), *(self.path / folder).rglob(".tmp??????")]
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)

    def private_folder(self) -> Path:
        if self._private_folder is None:
            self._private_folder = private_folder.claim(self.path)
        return self._private_folder

    def place_of(self, name: str) -> Path:
        """In the run's folder if the run may publish it, and else in its private folder."""
        return (self.path if self._publication.allows("file", name) else self.private_folder()) / name

    def _load(self) -> dict[str, Any]:
        saved: dict[str, Any] = load_tree(self.state_file)
        if "identity" not in saved:
            saved |= load_tree(private_folder.require(self.path) / _withheld_part(saved["round"]))
        return saved

    def _write(self, state: Mapping[str, Any]) -> None:
        public = self._publication.only("checkpoint", state)
        if withheld := {name: value for name, value in state.items() if name not in public}:
            save_tree(self.place_of(_withheld_part(state["round"])), withheld, durable=True)
        save_tree(self.place_of(CHECKPOINT), public, durable=True)

    def move_private_files(self) -> None:
        """Earlier releases kept all that is private in the run's folder. The keys mark such a run, and go last."""
        keys = sorted(self.path.glob(f"checkpoint/*{KEY_SUFFIX}"))
        for file in keys:
            key = load_tree(file)
            save_tree(self.private_folder() / file.name, {"given": key, "run": None, "key": key}, durable=True)
        for name in (CLIENT_STATES, "client_models"):
            if (self.path / name).is_dir():
                shutil.copytree(self.path / name, self.place_of(name), dirs_exist_ok=True)
                for file in self.place_of(name).iterdir():
                    flush_to_disk(file)
                shutil.rmtree(self.path / name)
        if self.state_file.exists():
            self._write(self._load())
        for file in keys:
            file.unlink()

    def open_store(self, saved: Mapping[str, Any] | None) -> Store:
        return Store(self.place_of(CLIENT_STATES), saved["store"] if saved else {})

    @property
    def save_is_due(self) -> bool:
        return time.perf_counter() >= self._next_save

    def save(self, state: Mapping[str, Any], store: Store) -> None:
        began = time.perf_counter()
        store.flush()
        self._write({**state, "store": store.index})
        store.checkpointed()
        seconds = time.perf_counter() - began
        self.saving_seconds += seconds
        self._next_save = time.perf_counter() + seconds / SAVING_SHARE

    def write_config(self, config: Mapping[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, **config}
        write_text(self.place_of("config.yaml"), yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def withdraw_results(self) -> None:
        """A run that trains on is no longer finished. Its checkpoint holds the model."""
        if (self.path / "summary.json").exists():
            for adapter in self.path.glob("adapter/**/adapter_model.safetensors"):
                adapter.unlink()
        for name in RESULTS:
            (self.path / name).unlink(missing_ok=True)

    def write_metrics(self, history: Sequence[Row]) -> None:
        """Append the last row; or write all, if the file is not ours yet or the row is amended or has new columns."""
        written, self._rows = self._rows, len(history)
        if self._columns and len(history) > written and set(history[-1]) <= set(self._columns):
            try:
                with (self.path / "metrics.csv").open("a", encoding="utf-8", newline="") as file:
                    file.write(self._lines(history[-1:]))
            except OSError as error:
                raise UserError(
                    f"Could not write {self.path / 'metrics.csv'}: {error}. Check that the disk has room."
                ) from error
            return
        first = [
            "round",
            "train/loss",
            "test/loss",
            "test/accuracy",
            "comm/bytes_up",
            "comm/bytes_down",
            "time/round_seconds",
        ]
        self._columns = first + sorted({name for row in history for name in row} - set(first))
        write_text(self.place_of("metrics.csv"), self._lines(history, header=True))

    def _lines(self, rows: Sequence[Row], *, header: bool = False) -> str:
        lines = [csv_line(map(as_text, self._columns))] if header else []
        for row in rows:
            values = [row.get(name, math.nan) for name in self._columns]
            lines.append(csv_line("" if math.isnan(value) else value for value in values))
        return "".join(lines)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Last of all, since it marks the run as finished."""
        write_json(self.place_of("summary.json"), summary)


def without_sparse(state: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors holds no sparse tensor. A sparse buffer never changes in a run, so the module's own will do."""
    return {name: value for name, value in state.items() if not isinstance(value, Tensor) or is_dense(value)}


def exported(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of a state dict under the names of the unwrapped architecture."""
    prefix = getattr(module, "export_prefix", "")
    return {name.removeprefix(prefix): value for name, value in state.items() if hasattr(value, "shape")}


def weights_hash(module: nn.Module) -> str:
    return hash_tensors(value for _, value in sorted(exported(module, module.state_dict()).items()))


@cache
def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in LIBRARIES}
