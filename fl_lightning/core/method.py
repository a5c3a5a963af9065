"""The base class of methods."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fl_common.errors import UserError
from fl_common.plain_values import plain
from fl_lightning.core.client import Client
from fl_lightning.core.messages import Change, Message, Reply, Upload
from fl_lightning.core.plan import Plan
from fl_lightning.core.progress import Step
from fl_lightning.core.server import Server

if TYPE_CHECKING:
    from fl_lightning.data.client_data import Clients

PLAIN_AVERAGING = "fedavg"  # the name of a run without methods

# What a method may name in `needs`.
CLASSIFIER = "classifier"  # the module's logits are the output of one Linear layer, the head
PLAIN_HEAD = "plain head"  # that layer computes with the weights that are written into it, and shares them with none
OWN_FEATURES = "own features"  # a sample's features are not mixed with other samples'
LONE_FEATURES = "lone features"  # nor do they depend on its batch, or on earlier ones, in any other way
FEATURES = "features"  # it runs a Linear layer, whose input can be read
COPY = "copy"  # it can be copied, for `frozen_model`
ADAPTERS = "adapters"  # it has layers with PEFT's LoRA adapters
ONE_OPTIMISER = "one optimiser"
SHARED_WEIGHTS = "shared weights"  # not all of them are local
SHARED_HEAD = "shared head"
GLOBAL_MODEL = "global model"  # no tensor is local
AUTOMATIC_OPTIMISATION = "automatic optimisation"  # with an optimiser that takes the loss's gradient as it is


@dataclass(frozen=True)
class Display:
    """How reports show a method."""

    name: str = ""  # where its paper's spelling is not the class's
    panels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for the dashboard: columns, by title
    plots: Sequence[str] = ()  # that it writes into figures/, without .png


class Method:
    """A federated method: a class whose hooks are all optional.

    Server hooks run on rank 0 and keep what must survive a restart in `self.state`, which is checkpointed.
    Client hooks run on copies that have no `state`, on any rank, and keep theirs in `client.state`.
    """

    name: ClassVar[str] = ""  # for --method and in metrics; the class's name in lower case unless set
    paper: ClassVar[str] = ""
    order: ClassVar[int] = 0  # stacked methods run by it, however they were listed
    commutes_with: ClassVar[tuple[str, ...]] = ()  # methods of the same order, where either may run first
    needs: ClassVar[tuple[str, ...]] = ()  # of the module; one that falls short is refused before training
    roles: ClassVar[tuple[str, ...]] = ()  # what it does that no method stacked with it may also do
    weighting: ClassVar[str | None] = None  # "uniform" if the mean of the updates must ignore client sizes
    secrets: ClassVar[tuple[str, ...]] = ()  # arguments that are never stored or logged
    suits_privacy: ClassVar[bool] = False  # its replies, its clients' state and what it logs reveal nothing private
    # Its `adjust_gradients` reads no weights or gradients, so a captured step can take what it adds as an input.
    only_adds_to_gradients: ClassVar[bool] = False
    display: ClassVar[Display] = Display()

    def __init_subclass__(cls) -> None:
        cls.name = cls.__dict__.get("name", cls.__name__.lower())

    @property
    def state(self) -> dict[str, Any]:
        """Tensors, numbers, lists, dicts, and objects with `state_dict`, such as modules and optimisers."""
        if "_state" not in self.__dict__:
            raise RuntimeError(f"{type(self).__name__}.state belongs to the server. In client hooks, use client.state.")
        state: dict[str, Any] = self.__dict__["_state"]
        return state

    @property
    def uploads_per_step(self) -> int:
        """Above 0 the rounds are asynchronous: the server steps as soon as so many uploads have arrived."""
        return 0

    @property
    def idle_hooks(self) -> Collection[str]:
        """Those that do nothing with these arguments. Naming them spares the run what they cost."""
        return ()

    def conflict_with(self, other: "Method") -> str | None:
        """Why the two cannot be stacked, if they cannot."""
        return None

    def arrange(self, plan: Plan) -> Plan:
        """Before any process starts: check the plan, or return a changed one."""
        return plan

    def simulate(self, plan: Plan, clients: "Clients") -> "Clients":
        """After `arrange`: the clients' data as the simulation shall have it. Real sites refuse such a method."""
        raise NotImplementedError

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> Iterable[str]:
        """On every worker: the names of the parameters and buffers that each client keeps for itself."""
        return ()

    def setup(self, server: Server) -> None:
        """Build `self.state`. On resume, the checkpoint is loaded over it."""

    def start(self, server: Server) -> None:
        """Once before round 1, and not again on resume: survey the clients, or change the model."""

    def select(self, server: Server, clients: list[int]) -> list[int]:
        """Those of the clients that may be sampled in this round."""
        return clients

    def draw_cohort(self, server: Server, clients: list[int]) -> list[int]:
        """The round's cohort by another rule than a uniform draw from the seed."""
        raise NotImplementedError

    def weigh(self, server: Server, weights: dict[int, float]) -> dict[int, float]:
        """The cohort's weights in the mean. They are normalised afterwards."""
        return weights

    def broadcast(self, server: Server) -> Message | Callable[[int], Message]:
        """What goes down beside the model; or a function that gives each client's own message from its id. Like
        `select` and `weigh`, it must not change `self.state`."""
        return {}

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        """Change the clients' changes in place before they are combined. The server then holds them all."""

    def combine_uploads(self, server: Server, uploads: list[Upload]) -> Change | Tensor:
        """The cohort's update by another rule than the mean; or, to rule on the buffers too, its whole change. The
        server then holds every client's."""
        raise NotImplementedError

    def aggregate(self, server: Server) -> None:
        """Correct `server.update`, the mean of the clients' updates, before it is applied."""

    def refine(self, server: Server) -> None:
        """Train on the server, once the update is applied."""

    def finish(self, server: Server) -> None:
        """After the last round: write plots or files."""

    def conclude(self, server: Server) -> None:
        """Last of all: change the model that the run ends with. It is evaluated, but not checkpointed, so a run that
        is resumed with more rounds goes on as if it had never ended."""

    def survey(self, client: Client) -> Reply:
        """Answer `server.survey` without training."""
        raise NotImplementedError(f"{type(self).__name__} calls server.survey, so it needs a survey hook.")

    def prepare(self, client: Client) -> None:
        """Before local training."""

    def loss(self, client: Client, step: Step) -> Tensor | None:
        """A term to add to the step's loss."""
        return None

    def adjust_gradients(self, client: Client) -> None:
        """Between the backward pass and the optimiser's step."""

    def reply(self, client: Client) -> Reply | None:
        """After local training and the transforms: what goes up beside the model."""
        return None

    def transform_upload(self, client: Client, upload: Upload) -> None:
        """Change `upload.change` in place. The lowest `order` runs last here, as it runs first on arrival."""

    def compress(self, vector: Tensor, memory: dict[str, Any], generator: torch.Generator) -> tuple[Tensor, int]:
        """What arrives of a flat vector, and the bytes that are sent for it. `memory` is the client's state when the
        vector is its update, and else an empty dict."""
        return vector, vector.nbytes

    def personalise(self, client: Client) -> None:
        """Make `client.model` the client's own, to be scored or saved. Changes to `client.state` are not kept."""


HOOKS = tuple(name for name, member in vars(Method).items() if inspect.isfunction(member) and name[0] != "_")


def uses(method: Method, hook: str) -> bool:
    is_written = hook in vars(method) or getattr(type(method), hook) is not getattr(Method, hook)
    return is_written and hook not in method.idle_hooks


def only_adds_to_gradients(method: Method) -> bool:
    """A subclass with an `adjust_gradients` of its own must say so again."""
    kind = next(
        kind for kind in type(method).__mro__ if vars(kind).keys() & {"adjust_gradients", "only_adds_to_gradients"}
    )
    return bool(vars(kind).get("only_adds_to_gradients"))


def uses_any(method: Method, *hooks: str) -> bool:
    return any(uses(method, hook) for hook in hooks)


def holds_uploads(method: Method) -> bool:
    """Whether the server must get each client's change, and not only their sum."""
    return uses_any(method, "revise_uploads", "combine_uploads") or bool(method.uploads_per_step)


def works_on_shared_weights(method: Method) -> bool:
    hooks = ("weigh", "broadcast", "transform_upload", "compress", "aggregate", "refine")
    return holds_uploads(method) or uses_any(method, *hooks)


def uses_vectors(method: Method) -> bool:
    """Whether it may work on the flat vector of the weights."""
    hooks = ("prepare", "adjust_gradients", "reply", "transform_upload", "compress", "aggregate", "refine")
    return holds_uploads(method) or uses_any(method, *hooks)


def compressed(
    method: Method, vector: Tensor, memory: dict[str, Any], generator: torch.Generator
) -> tuple[Tensor, int]:
    match method.compress(vector.clone(), memory, generator):
        case (Tensor() as arrived, size) if arrived.shape == vector.shape and size >= 0:
            return arrived.to(vector), math.ceil(size)
    raise UserError(f"{type(method).__name__}.compress must return a vector of the same length, and its size in bytes.")


def usual_update_bytes(methods: Sequence[Method], like: Tensor) -> int:
    """Where the real update is not at hand, a random one stands for it."""
    compressor = next((method for method in methods if uses(method, "compress")), None)
    if compressor is None:
        return like.nbytes
    generator = torch.Generator().manual_seed(0)
    return compressed(compressor, torch.randn(len(like), generator=generator).to(like), {}, generator)[1]


def arguments_of(method: Method) -> dict[str, Any]:
    """The constructor's arguments, where they are kept under their own names."""
    names = inspect.signature(type(method)).parameters
    return {name: getattr(method, name) for name in names if name in vars(method) and name not in method.secrets}


def is_data(value: Any) -> bool:
    return isinstance(value, Dataset | DataLoader)


def is_data_argument(name: str, value: Any) -> bool:
    return name == "dataset" or is_data(value)


def stored_arguments(method: Method) -> dict[str, Any]:
    """As a run's settings hold them."""
    return {name: plain(value) for name, value in arguments_of(method).items() if not is_data_argument(name, value)}


def client_copies(methods: Sequence[Method]) -> list[Method]:
    """Copies without the server's state or its datasets."""
    copies = []
    for method in methods:
        twin = object.__new__(type(method))
        kept = {key: value for key, value in vars(method).items() if key != "_state" and not is_data(value)}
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
