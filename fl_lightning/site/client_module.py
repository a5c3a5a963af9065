"""The module as one client has it for one job."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.isolation import derive_seed, own_randomness, seed_all
from fl_common.steps import overrides
from fl_lightning.core.client import Client
from fl_lightning.core.messages import Job
from fl_lightning.core.method import Method
from fl_lightning.core.privacy_rules import forbids_memory
from fl_lightning.core.progress import Progress
from fl_lightning.core.stacking import OrderWatch, check_result
from fl_lightning.data.client_data import SiteData
from fl_lightning.site.continued_fit import take_kept_attributes
from fl_lightning.site.fresh_start import rate_is_still_rising
from fl_lightning.site.lean_loop import train_lean
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.preparation import Prepared, begin_a_fit
from fl_lightning.site.state_files import DATASETS, FIT, LOCAL, States
from fl_lightning.site.trainer_loop import TrainerLoop

# What these leave on the module may depend on the client's data.
STARTING_HOOKS = ("setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "configure_callbacks")


class ClientModule:
    """What it does depends on nothing but the job, the client's data and the client's states."""

    def __init__(
        self,
        prepared: Prepared,
        job: Job,
        data: SiteData,
        states: States,
        site_tensors: Mapping[str, Tensor],
        *,
        lean: bool,
    ) -> None:
        """`site_tensors` are those to which this site's `setup` gives values of its own."""
        self.prepared, self.job, self.data, self.states, self.lean = prepared, job, data, states, lean
        self.working, self.shard = prepared.working, data.train
        kept = move_data_to_device(states.get(FIT, {}).get("tensors", {}), self.working.device)
        self.working.start.own = {**site_tensors, **kept, **states.get(LOCAL, {})}

    def make_ready(self) -> None:
        """For work outside a fit: the ready module is the one that this client's own fit begins, and has kept."""
        working, module = self.working, self.working.module
        self.begin_own_fit()
        if kept := self.states.get(FIT):
            working.reset(working.ready)
            take_kept_attributes(module, kept, working.device)
            working.ready = Attributes(module)

    def begin_own_fit(self) -> None:
        working, module = self.working, self.working.module
        if len(self.shard) and (self.prepared.setup.unbuilt or any(overrides(module, hook) for hook in STARTING_HOOKS)):
            working.reset(working.fresh)
            with torch.enable_grad():
                begin_a_fit(working, self.prepared.setup, self.shard)

    def begin(self, purpose: str) -> None:
        """Put the module as the client gets it, and seed everything."""
        working = self.working
        self.seed = derive_seed(working.plan.seed, self.job.round, self.job.client, purpose)
        seed_all(self.seed, working.device)
        working.reset(working.fresh, head_only=working.trains_head_only)

    def view(self, method: Method, progress: Progress, states: States, **options: Any) -> Client:
        job, working = self.job, self.working
        message = move_data_to_device(job.messages.get(method.name, {}), working.device)
        return Client(
            job.client, job.round, method.name, working=working, shard=self.shard, message=message,
            state=states.setdefault(method.name, {}), progress=progress, **options,
        )  # fmt: skip

    def _training(self, lr_factor: float = 1.0, **options: Any) -> LocalTraining:
        job, validation = self.job, self.data.validation
        factor, options = job.lr_factor * lr_factor, options | {"local_steps": job.local_steps}
        return LocalTraining(
            self.working, self.shard, self.seed, factor, round_number=job.round, validation=validation, **options
        )

    def round_of_training(self) -> LocalTraining:
        plan = self.working.plan
        if plan.local_state != "keep":
            return self._training()
        return self._training(fit_seed=derive_seed(plan.seed, self.job.client, "fit"), kept=self.states.get(FIT))

    def train(self, training: LocalTraining, methods: Sequence[Method], states: States) -> dict[str, Client]:
        """The methods' `prepare`, then local training. Returns each method's view of the client."""
        working = self.working
        clients = {
            method.name: self.view(method, training.progress, states, train=self.train_auxiliary) for method in methods
        }
        training.join([(method, clients[method.name]) for method in methods])
        OrderWatch(methods, "prepare", working.tensors.weights.read).run(
            lambda method: check_result(method, "prepare", method.prepare(clients[method.name]), [working.module])  # type: ignore[func-returns-value]
        )
        if self.lean:
            captured = self.prepared.captured
            if not (captured and captured.train(training, methods)):
                train_lean(training)
        else:
            loop = TrainerLoop(training, self.prepared.setup.hooks_done, self.states.get(DATASETS))
            loop.run()
            _keep_dataset_changes(loop, states)
            if loop.continued:
                states[FIT] = loop.continued.left
        return clients

    def train_auxiliary(
        self, epochs: int | None, only: Collection[str] | None, methods: Sequence[Method], factor: float
    ) -> None:
        """`Client.train`. Keeps the trained parameters and buffers; restores the random state and the attributes."""
        working, tensors = self.working, self.working.tensors
        if epochs == 0 or not len(self.shard):
            return
        with ExitStack() as stack:
            stack.enter_context(own_randomness(self.seed, working.device))
            stack.callback(Attributes(working.module).restore)
            for parameter in tensors.parameters.values():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
            stack.enter_context(torch.enable_grad())
            working.take_attributes(working.fresh)
            training = self._training(factor, epochs=epochs)
            free = set(tensors.names if only is None else only)
            training.progress.freeze([tensors[name] for name in tensors.names if name not in free])
            self.train(training, methods, {})
            if working.plan.local_state != "reset" and rate_is_still_rising(training):
                raise UserError(
                    "A method trains the client's personalised model in a separate fit, and the learning rate is still "
                    'warming up when that fit ends. Shorten the warm-up, or accept it with local_state="reset".'
                )
            training.drop_gradients()
            trained = {name: tensors[name] for name in free if name not in tensors.parameters}
        for name, value in trained.items():  # a module may replace a buffer, and the old one is back by now
            if tensors[name] is not value:
                tensors[name].copy_(value.detach())


def _keep_dataset_changes(loop: TrainerLoop, states: States) -> None:
    """A change that cannot reach the client's next round is lost only where local_state="reset" asks for that."""
    plan, changes = loop.training.plan, loop.dataset_changes
    may_be_lost = plan.local_state == "reset" or (plan.local_state is None and plan.rounds <= 1)
    or_reset = 'Or give local_state="reset" (--local-state reset) to undo the change after each round.'
    if changes.unstorable and not may_be_lost:
        raise UserError(
            f"A hook sets {changes.unstorable[0]} to an object that cannot be stored for the client's next round. "
            f"Let the hook set a number or a string, and let the dataset choose the object by that. {or_reset}"
        )
    if changes.changed and not forbids_memory(plan):
        states[DATASETS] = changes.changed
    elif changes.changed and not may_be_lost:
        raise UserError(
            f"A hook changes the client's dataset or sampler, and {plan.publication.private_method} does not let a "
            f"client remember that unless all clients train in every round. Raise clients_per_round. {or_reset}"
        )
