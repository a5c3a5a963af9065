"""The federated trainer."""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule
from torch.utils.data import Dataset

from fl_callbacks._helpers.errors import UserError, check_choice, check_count, check_range
from fl_callbacks._helpers.isolation import own_randomness
from fl_lightning.client.local import check_module, describe_optimiser
from fl_lightning.core.method import Method, client_copies, stacked
from fl_lightning.core.plan import Plan
from fl_lightning.core.shard import Shard
from fl_lightning.core.store import Store
from fl_lightning.run import identity
from fl_lightning.run.callbacks import check_callbacks
from fl_lightning.run.folder import RunFolder
from fl_lightning.run.session import Options, Session
from fl_lightning.runtime.crew import Crew
from fl_lightning.runtime.hardware import Hardware, is_follower
from fl_lightning.runtime.launch import launched
from fl_lightning.runtime.team import Team, WorkerLost
from fl_lightning.runtime.worker import Worker
from fl_lightning.server.round import Federation

MAX_CLIENTS = 1_000_000
# Settings that a resumed run may change, since they leave its weights alone.
FREE_SETTINGS = (
    "rounds", "devices", "accelerator", "num_nodes", "workers_per_device", "eval_every", "out", "resume", "preset",
    "data", "guide_data", "wandb", "wandb_project", "name", "landscape",
)  # fmt: skip

log = logging.getLogger("fl_lightning")
if not logging.getLogger().hasHandlers():  # as Lightning does: speak up, unless the application has set up logging
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.propagate = False
log.setLevel(logging.INFO)


class FederatedTrainer:
    """Trains a LightningModule by federated learning, to the same bits on any number of devices.

    Args:
        rounds: Rounds of local training and aggregation.
        clients_per_round: The size of a round's cohort; all clients by default.
        local_epochs: Passes over its data that a client makes in a round; 1 by default.
        local_steps: Batches that a client trains on in a round, instead of `local_epochs`.
        batch_size: The clients' batch size.
        methods: Methods to stack; none is FedAvg.
        lr_schedule: From the round, counted from 1, to a multiplier of the module's own rates.
        weighting: A client's weight in the mean: its "size", or "uniform".
        batchnorm: Whether running statistics are updated by clients and then "average"d, or "frozen".
        client_dropout: The chance that a sampled client fails to answer.
        head: The name of the `Linear` layer whose input counts as the features; by default the last to run.
        eval_every: Evaluate after every so many rounds, and after the last.
        accelerator: "auto", "cpu" or "gpu".
        devices: GPUs on each node, or else CPU workers; all by default.
        workers_per_device: Processes that share a device.
        num_nodes: Machines, under torchrun or SLURM.
        precision: "32-true" or "bf16-mixed".
        strategy: "ddp" reruns the script for each worker, "ddp_fork" forks; "auto" forks in notebooks and tests.
        seed: Seeds cohorts, shuffling and all randomness in clients and on the server, but not the initial weights.
        out: The run's folder. Without one, nothing is written and the run cannot be resumed.
        callbacks: Lightning callbacks, which run on the server and see a round as an epoch.
        logger: A Lightning logger, or several.
        config: Further settings to store in config.yaml, to log, and to compare on resume.
        enable_progress_bar: Whether to show the rounds' progress.

    After `fit`, `history` holds the rows of metrics.csv and `summary` the content of summary.json.
    """

    def __init__(
        self,
        rounds: int,
        *,
        clients_per_round: int | None = None,
        local_epochs: int | None = None,
        local_steps: int | None = None,
        batch_size: int = 32,
        methods: Iterable[Method] | None = None,
        lr_schedule: Callable[[int], float] | None = None,
        weighting: str = "size",
        batchnorm: str = "average",
        client_dropout: float = 0.0,
        head: str | None = None,
        eval_every: int = 1,
        accelerator: str = "auto",
        devices: int | str = "auto",
        workers_per_device: int = 1,
        num_nodes: int = 1,
        precision: str | int = "32-true",
        strategy: str = "auto",
        seed: int = 0,
        out: str | Path | None = None,
        callbacks: Callback | Sequence[Callback] | None = None,
        logger: Any = None,
        config: Mapping[str, Any] | None = None,
        enable_progress_bar: bool = True,
    ) -> None:
        check_count("rounds", rounds, 0)
        check_count("seed", seed, 0)
        check_count("batch_size", batch_size)
        check_count("eval_every", eval_every)
        for name, value in (
            ("clients_per_round", clients_per_round),
            ("local_epochs", local_epochs),
            ("local_steps", local_steps),
        ):
            check_count(name, 1 if value is None else value)
        if local_epochs is not None and local_steps is not None:
            raise UserError("Give local_epochs or local_steps, not both.")
        check_choice("weighting", weighting, ("size", "uniform"))
        check_choice("batchnorm", batchnorm, ("average", "frozen"))
        check_range("client_dropout", client_dropout, 0, 1)
        if lr_schedule is not None and not callable(lr_schedule):
            raise UserError("lr_schedule must be a function from the round to a multiplier of the rate.")
        self._methods = stacked([methods] if isinstance(methods, Method) else methods or ())
        self._callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        check_callbacks(self._callbacks)
        self._loggers = list(logger) if isinstance(logger, Sequence) else [logger] if logger else []
        if not all(hasattr(entry, "log_metrics") for entry in self._loggers):
            raise UserError(f"logger must be a Lightning logger, a list of them or None, not {logger!r}.")
        self._hardware = Hardware.choose(accelerator, devices, workers_per_device, num_nodes, precision, strategy)
        self._plan_settings: dict[str, Any] = {
            "rounds": rounds, "local_epochs": local_epochs or 1, "local_steps": local_steps, "batch_size": batch_size,
            "weighting": weighting, "batchnorm": batchnorm, "client_dropout": client_dropout, "head": head,
            "seed": seed,
        }  # fmt: skip
        self._clients_per_round, self._lr_schedule, self._eval_every = clients_per_round, lr_schedule, eval_every
        self._out = None if out is None else Path(out).expanduser().absolute()
        self._config, self._enable_progress_bar = identity.plain(config or {}), enable_progress_bar
        self.history: list[dict[str, float]] = []
        self.summary: dict[str, Any] = {}

    @property
    def is_global_zero(self) -> bool:
        """Whether this process is rank 0. A script runs once for each worker, so print and save under this."""
        return not is_follower()

    def fit(
        self,
        module: LightningModule,
        clients: Sequence[Dataset[Any]],
        test: Dataset[Any] | None = None,
        *,
        resume: bool = False,
    ) -> None:
        """Train `module` on one dataset a client. Afterwards it holds the global weights, on every rank.

        With `resume`, go on from the checkpoint in `out`, or start afresh if there is none.
        """
        check_module(module)
        if resume and self._out is None:
            raise UserError("resume=True needs out=, the folder of the run.")
        plan = self._plan(clients, test)
        settings = identity.settings_of(plan, self._methods, self._hardware.precision)
        for method in self._methods:
            plan = method.arrange(plan)
        with ExitStack() as stack:
            stack.enter_context(own_randomness(plan.seed))
            compared = {name: value for name, value in (settings | self._config).items() if name not in FREE_SETTINGS}
            shared = identity.identity_of(module, plan, compared) | {"the optimiser": describe_optimiser(module)}
            options = self._options(settings, shared)
            folder = RunFolder(self._out) if self._out and self.is_global_zero else None
            saved = stack.enter_context(folder.claimed(resume)) if folder else None
            if saved:
                _check_resumable(saved, options, plan, self._out)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fl_lightning-")))
            store = folder.open_store(saved) if folder else Store(scratch, {})
            if self.is_global_zero and self._enable_progress_bar:
                log.info(f"Training {settings['method']} on {self._hardware.describe()}.")
            team = stack.enter_context(launched(self._hardware))
            _check_ranks_agree(team, shared | {"rounds": plan.rounds})
            crew = Crew(team, Worker(module, plan, client_copies(self._methods), team, scratch))
            if team.rank:
                crew.follow()
                module.load_state_dict(crew.worker.global_state())
            else:
                with _dismissing(crew), _on_device(module, team):
                    for method in self._methods:
                        vars(method)["_state"] = {}
                    federation = Federation(module, plan, self._methods, crew, store, folder and folder.path)  # type: ignore[arg-type]
                    self.summary = Session(federation, options, folder, saved).run()
                    self.history = federation.history
            self.history, self.summary = team.announce((self.history, self.summary))

    def _plan(self, clients: Sequence[Dataset[Any]], test: Dataset[Any] | None) -> Plan:
        if isinstance(clients, Dataset | Mapping) or not isinstance(clients, Sequence):
            raise UserError("clients must be a list with one dataset for each client; see fl_lightning.partition.")
        if len(clients) > MAX_CLIENTS:
            raise UserError(f"{len(clients):,} clients are more than the limit of {MAX_CLIENTS:,}.")
        shards = [Shard.of(dataset, f"Client {index}'s data") for index, dataset in enumerate(clients)]
        if not any(shards):
            raise UserError("No client has any data.")
        if (cohort := self._clients_per_round or len(shards)) > len(shards):
            raise UserError(f"clients_per_round is {cohort}, but there are only {len(shards)} clients.")
        test_shard = None if test is None else Shard.of(test, "The test data")
        if test_shard is not None and not len(test_shard):
            raise UserError("The test data is empty. Pass None to train without it.")
        return Plan(shards, test_shard, clients_per_round=cohort, **self._plan_settings)

    def _options(self, settings: dict[str, Any], shared: dict[str, Any]) -> Options:
        hardware = self._hardware
        own = {name: getattr(hardware, name) for name in ("accelerator", "devices", "workers_per_device", "num_nodes")}
        config = self._config | {name: value for name, value in settings.items() if name not in self._config} | own
        # A script that Fabric reran repeats its one-device fits too; only rank 0's may leave traces.
        quiet = not self.is_global_zero
        return Options(
            self._lr_schedule, self._eval_every, [] if quiet else self._callbacks, [] if quiet else self._loggers,
            self._enable_progress_bar and not quiet, config, shared | identity.server_data_of(self._methods),
        )  # fmt: skip


def _check_resumable(saved: Mapping[str, Any], options: Options, plan: Plan, out: Path | None) -> None:
    cure = "Resume with the saved settings, or choose another --out."
    if changed := identity.differences(saved["identity"], options.identity):
        raise UserError(f"Cannot resume {out}: the saved run differs from this one in {changed}. {cure}")
    if saved["round"] > plan.rounds:
        raise UserError(
            f"Cannot resume {out}: it has finished {saved['round']} rounds, more than rounds={plan.rounds}."
        )
    for number, factor in enumerate(saved["factors"], 1):
        if options.factor(number) != factor:
            raise UserError(f"Cannot resume {out}: lr_schedule now gives another rate for round {number}. {cure}")


def _check_ranks_agree(team: Team, own: dict[str, Any]) -> None:
    ranks = team.report(own)
    found = ((rank, identity.differences(ranks[0], other)) for rank, other in enumerate(ranks))
    if problem := team.announce(
        next((f"Rank 0 and rank {rank} differ in {text}" for rank, text in found if text), None)
    ):
        raise UserError(f"{problem}. Every rank needs the same settings and data; seed whatever builds them.")


@contextmanager
def _dismissing(crew: Crew) -> Iterator[None]:
    try:
        yield
    except WorkerLost:
        raise
    except BaseException as error:
        with suppress(WorkerLost):
            crew.dismiss(error)
        raise
    crew.dismiss()


@contextmanager
def _on_device(module: LightningModule, team: Team) -> Iterator[None]:
    home = next(module.parameters()).device
    module.to(team.device)
    try:
        yield
    finally:
        module.to(home)
