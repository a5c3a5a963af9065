"""The module as one client has it for one job."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from fl_common.attributes import Attributes
from fl_common.isolation import derive_seed, own_randomness, seed_all
from fl_lightning.core.client import Client
from fl_lightning.core.messages import Job
from fl_lightning.core.method import Method
from fl_lightning.core.progress import Progress
from fl_lightning.core.stacking import OrderWatch, check_result
from fl_lightning.data.shard import Shard
from fl_lightning.site.lean_loop import train_lean
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.state_files import LOCAL, States
from fl_lightning.site.trainer_loop import TrainerLoop


class ClientModule:
    """What it does depends on nothing but the job, the client's data and the client's states."""

    def __init__(self, prepared: Prepared, job: Job, shard: Shard, states: States, *, lean: bool = False) -> None:
        self.prepared, self.job, self.shard, self.states, self.lean = prepared, job, shard, states, lean
        self.working = prepared.working
        self.working.start.own = states.get(LOCAL, {})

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

    def training(self, epochs: int | None = None, lr_factor: float = 1.0) -> LocalTraining:
        factor = self.job.lr_factor * lr_factor
        return LocalTraining(self.working, self.shard, self.seed, factor, round_number=self.job.round, epochs=epochs)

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
            train_lean(training)
        else:
            TrainerLoop(training, self.prepared.hooks_done).run()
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
            training = self.training(epochs, factor)
            free = set(tensors.names if only is None else only)
            training.progress.freeze([tensors[name] for name in tensors.names if name not in free])
            self.train(training, methods, {})
            training.drop_gradients()
            trained = {name: tensors[name] for name in free if name not in tensors.parameters}
        for name, value in trained.items():  # a module may replace a buffer, and the old one is back by now
            if tensors[name] is not value:
                tensors[name].copy_(value.detach())
