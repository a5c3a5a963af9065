"""The base class of methods, and the rules for stacking them."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.utils.data import Dataset

from fl_callbacks._helpers.errors import UserError

if TYPE_CHECKING:
    from fl_lightning.client.local import Step
    from fl_lightning.core.client import Client, Message, Reply
    from fl_lightning.core.plan import Plan
    from fl_lightning.core.server import Server


class Method:
    """A federated method: a class whose hooks are all optional.

    Server hooks run on rank 0 and keep what must survive a restart in `self.state`, which is checkpointed.
    Client hooks run on copies that have no `state`, on any rank, and keep theirs in `client.state`.
    """

    name: ClassVar[str] = ""  # for --method and in metrics; the class's name in lower case unless set
    paper: ClassVar[str] = ""
    order: ClassVar[int] = 0  # stacked methods run by order and then by name, however they were listed
    roles: ClassVar[tuple[str, ...]] = ()  # what it does that no method stacked with it may also do
    weighting: ClassVar[str | None] = None  # "uniform" if the mean of the updates must ignore client sizes

    def __init_subclass__(cls) -> None:
        cls.name = cls.__dict__.get("name", cls.__name__.lower())

    @property
    def state(self) -> dict[str, Any]:
        """Tensors, numbers, lists, dicts, and objects with `state_dict`, such as modules and optimisers."""
        if "_state" not in self.__dict__:
            raise RuntimeError(f"{type(self).__name__}.state belongs to the server. In client hooks, use client.state.")
        state: dict[str, Any] = self.__dict__["_state"]
        return state

    def arrange(self, plan: "Plan") -> "Plan":
        """Before any process starts: check the plan, or return a changed one."""
        return plan

    def setup(self, server: "Server") -> None:
        """Build `self.state`. On resume, the checkpoint is loaded over it."""

    def start(self, server: "Server") -> None:
        """Once before round 1, and not again on resume: survey the clients, or change the model."""

    def select(self, server: "Server", clients: list[int]) -> list[int]:
        """Those of the clients that may be sampled in this round."""
        return clients

    def weigh(self, server: "Server", weights: dict[int, float]) -> dict[int, float]:
        """The cohort's weights in the mean. They are normalised afterwards."""
        return weights

    def broadcast(self, server: "Server") -> "Message":
        """What goes down beside the model. Like `select` and `weigh`, it must not change `self.state`."""
        return {}

    def aggregate(self, server: "Server") -> None:
        """Correct `server.update`, the mean of the clients' updates, before it is applied."""

    def refine(self, server: "Server") -> None:
        """Train on the server, once the update is applied."""

    def finish(self, server: "Server") -> None:
        """After the last round: write figures or files."""

    def survey(self, client: "Client") -> "Reply":
        """Answer `server.survey` without training."""
        raise NotImplementedError(f"{type(self).__name__} calls server.survey, so it needs a survey hook.")

    def prepare(self, client: "Client") -> None:
        """Before local training."""

    def loss(self, client: "Client", step: "Step") -> Tensor | None:
        """A term to add to the step's loss."""
        return None

    def adjust_gradients(self, client: "Client") -> None:
        """Between the backward pass and the optimiser's step."""

    def reply(self, client: "Client") -> "Reply | None":
        """After local training: what goes up beside the model."""
        return None


def uses(method: Method, hook: str) -> bool:
    return getattr(type(method), hook) is not getattr(Method, hook)


def arguments_of(method: Method) -> dict[str, Any]:
    """The constructor's arguments, where they are kept under their own names."""
    return {name: getattr(method, name) for name in inspect.signature(type(method)).parameters if name in vars(method)}


def stacked(methods: Iterable[Method]) -> list[Method]:
    """The methods in running order. A pair that cannot work is refused."""
    methods = list(methods)
    for method in methods:
        if not isinstance(method, Method):
            raise UserError(f"methods must hold instances such as FedProx(), not {method!r}.")
    for first, second in combinations(methods, 2):
        names = f"{type(first).__name__} and {type(second).__name__}"
        if first.name == second.name:
            raise UserError(f"{type(first).__name__} is listed twice.")
        if shared := [role for role in first.roles if role in second.roles]:
            raise UserError(f"{names} cannot be stacked: each {shared[0]}.")
    return sorted(methods, key=lambda method: (method.order, method.name))


def client_copies(methods: Sequence[Method]) -> list[Method]:
    """Copies without the server's state or its datasets."""
    copies = []
    for method in methods:
        twin = object.__new__(type(method))
        kept = {key: value for key, value in vars(method).items() if key != "_state" and not isinstance(value, Dataset)}
        vars(twin).update(copy.deepcopy(kept))
        copies.append(twin)
    return copies


def saved_state(method: Method) -> dict[str, Any]:
    return {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in method.state.items()}


def restore_state(method: Method, saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        if hasattr(method.state.get(key), "load_state_dict"):
            method.state[key].load_state_dict(value)
        else:
            method.state[key] = value
