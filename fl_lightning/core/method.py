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

# What a method may name in `needs`. The docstring of `fl_lightning.authoring` explains each.
CLASSIFIER = "classifier"
PLAIN_HEAD = "plain head"
OWN_FEATURES = "own features"
LONE_FEATURES = "lone features"
FEATURES = "features"
COPY = "copy"
ADAPTERS = "adapters"
ONE_OPTIMISER = "one optimiser"
SHARED_WEIGHTS = "shared weights"
SHARED_HEAD = "shared head"
GLOBAL_MODEL = "global model"
AUTOMATIC_OPTIMISATION = "automatic optimisation"


@dataclass(frozen=True)
class Display:
    """How reports show a method.

    Args:
        name: The name in tables, if the paper spells it differently from the class.
        panels: The method's panels in the W&B dashboard, as lists of columns by title.
        plots: The names of the plots that the method writes into figures/, without .png.
    """

    name: str = ""
    panels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    plots: Sequence[str] = ()


class Method:
    """The base class of federated methods. Import it from `fl_lightning.methods`, and override any of its hooks.

    Server hooks run on rank 0, and keep in `self.state` whatever must survive a restart. Client hooks run on copies of
    the method in any worker, and keep what a client must remember in `client.state`. Whatever they store on `self` must
    be set again in each `prepare`.

    Two mistakes are refused: a public function that looks like a hook but that nothing calls, and a tensor that is
    returned by a hook that must work in place.

    Attributes:
        name: The name for `--method` and in metrics. By default it is the class's name in lower case.
        paper: The citation that `fl-lightning methods` shows.
        order: Stacked methods run from the lowest order to the highest. The default is 0; the built-in compressors have
            -50, and the server optimisers 20. Two methods of the same order are refused if it matters which runs first.
            Adding to the loss, `add_to_gradients` and `pull_to_start` need no order.
        commutes_with: The names of methods of the same order that may run either before or after this one.
        needs: What the method needs of the module, as constants of `fl_lightning.authoring` such as `CLASSIFIER`. A
            module that lacks one is refused before training.
        roles: Jobs that only one method in a stack may do. Two methods that share an entry are refused together.
        weighting: "uniform" if the mean of the updates must ignore the clients' sizes.
        secrets: The names of arguments that are never stored or logged.
        suits_privacy: Whether the method's replies, its clients' state and its logged values reveal nothing private.
            Otherwise a private run refuses or withholds them.
        only_adds_to_gradients: Whether `adjust_gradients` only calls `add_to_gradients` and `pull_to_start`, and reads
            no weights or gradients. The training step can then still be captured under `compile=True`.
        display: A `Display`, which says how reports show the method.
    """

    name: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    order: ClassVar[int] = 0
    commutes_with: ClassVar[tuple[str, ...]] = ()
    needs: ClassVar[tuple[str, ...]] = ()
    roles: ClassVar[tuple[str, ...]] = ()
    weighting: ClassVar[str | None] = None
    secrets: ClassVar[tuple[str, ...]] = ()
    suits_privacy: ClassVar[bool] = False
    only_adds_to_gradients: ClassVar[bool] = False
    display: ClassVar[Display] = Display()

    def __init_subclass__(cls) -> None:
        cls.name = cls.__dict__.get("name", cls.__name__.lower())

    @property
    def state(self) -> dict[str, Any]:
        """The server's state for this method, as a dict that is checkpointed.

        It may hold tensors, numbers, lists, dicts, and objects with a `state_dict`, such as modules and optimisers.
        """
        if "_state" not in self.__dict__:
            raise RuntimeError(f"{type(self).__name__}.state belongs to the server. In client hooks, use client.state.")
        state: dict[str, Any] = self.__dict__["_state"]
        return state

    @property
    def uploads_per_step(self) -> int:
        """Override this with a number above 0 to make rounds asynchronous.

        The server then steps as soon as so many uploads have arrived, and each has a `staleness`. It takes their mean,
        unless the method has `combine_uploads`.
        """
        return 0

    @property
    def idle_hooks(self) -> Collection[str]:
        """Override this to name the hooks that do nothing under the present arguments, so that the run skips them."""
        return ()

    def conflict_with(self, other: "Method") -> str | None:
        """When the stack is built, return the reason why this method cannot be stacked with `other`, or None."""
        return None

    def arrange(self, plan: Plan) -> Plan:
        """Before any worker starts, check the run's `plan`, and return it or a changed copy."""
        return plan

    def simulate(self, plan: Plan, clients: "Clients") -> "Clients":
        """After `arrange` has made the `plan`, return a changed copy of `clients`, which holds all clients' data.

        Only a simulation can do this, so real sites refuse a method with this hook.
        """
        raise NotImplementedError

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> Iterable[str]:
        """In every worker, return the names of the parameters and buffers of `model` that never leave a client.

        `head` is the model's last layer, or None if that is not known.
        """
        return ()

    def setup(self, server: Server) -> None:
        """On the server, build `self.state`. When a run is resumed, the checkpoint is then loaded over it."""

    def start(self, server: Server) -> None:
        """On the server, before round 1, survey the clients or change the model. It is not run again on resume."""

    def survey(self, client: Client) -> Reply:
        """On a client, answer `server.survey` with a `Reply`, without training.

        It may change `client.state`. Changes to the model are undone.
        """
        raise NotImplementedError(f"{type(self).__name__} calls server.survey, so it needs a survey hook.")

    def select(self, server: Server, clients: list[int]) -> list[int]:
        """On the server, return those of the ids in `clients` that may be sampled in this round.

        It must not change `self.state`, since an interrupted round runs it again.
        """
        return clients

    def draw_cohort(self, server: Server, clients: list[int]) -> list[int]:
        """On the server, return the round's cohort from the ids in `clients`, in place of a uniform draw."""
        raise NotImplementedError

    def broadcast(self, server: Server) -> Message | Callable[[int], Message]:
        """On the server, return a dict of tensors to send with the model. It arrives as `client.message`.

        To send each client something else, return a function from the client's id to such a dict. Like `select`, it
        must not change `self.state`.
        """
        return {}

    def weigh(self, server: Server, weights: dict[int, float]) -> dict[int, float]:
        """On the server, return the cohort's weights in the mean, given the usual `weights` by client id.

        They are normalised afterwards. Like `select`, it must not change `self.state`.
        """
        return weights

    def prepare(self, client: Client) -> None:
        """On a client, prepare for local training."""

    def loss(self, client: Client, step: Step) -> Tensor | None:
        """On a client, return a term to add to the loss of this training `step`, or None.

        A method with this hook needs automatic optimisation.
        """
        return None

    def adjust_gradients(self, client: Client) -> None:
        """On a client, change the gradients between the backward pass and each optimiser's step."""

    def transform_upload(self, client: Client, upload: Upload) -> None:
        """On a client, after local training, change `upload.change` in place, and set `upload.change_bytes` to match.

        In this hook and in `compress`, the method with the highest `order` runs first. Where a clock must know an
        upload's size before training, as for a deadline, only `compress` may make it smaller.
        """

    def compress(self, vector: Tensor, memory: dict[str, Any], generator: torch.Generator) -> tuple[Tensor, int]:
        """On a client, compress a flat vector. Return the vector as it arrives, and the number of bytes that are sent.

        Args:
            vector: The client's update, or a vector that another method has passed to `client.compress`.
            memory: For an update, the client's state, which lasts from round to round, as error feedback needs. For any
                other vector it is an empty dict.
            generator: The source of random numbers.
        """
        return vector, vector.nbytes

    def reply(self, client: Client) -> Reply | None:
        """On a client, last of all in its round, return a `Reply` to send with the update, or None.

        Faults and compression would miss an update that travels in a reply, so they refuse a reply as large as the
        model. There are three exceptions:

        - An entry that can be read off the uploaded model: read it inside `client.as_sent()`, and name it in
          `from_model`. Compression and `transform_upload` reach it, but a method with `revise_uploads` refuses it.
        - Another vector, such as a control variate: pass it through `client.compress`, and give its bytes in
          `compressed`. Compression reaches it, and faults refuse it.
        - An entry that must be exact: name it in `from_model`, or have a `broadcast` that it answers. Compression
          leaves it alone and counts it in full, and faults refuse it.
        """
        return None

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        """On the server, change the `uploads` in place before they are combined, or remove some from the list.

        With this hook or `combine_uploads`, the server holds every upload of the cohort in memory.
        """

    def combine_uploads(self, server: Server, uploads: list[Upload]) -> Change | Tensor:
        """On the server, return the update that is made of the cohort's `uploads`, in place of their mean.

        A flat vector decides only the weights. Return a `Change` to decide the buffers too.
        """
        raise NotImplementedError

    def aggregate(self, server: Server) -> None:
        """On the server, change `server.update` in place, before it is added to the global model."""

    def refine(self, server: Server) -> None:
        """On the server, train `server.model`, after the round's update has been added to it."""

    def personalise(self, client: Client) -> None:
        """On a client, turn `client.model` into its personal model, which is then scored or saved.

        Changes to `client.state` are not kept.
        """

    def finish(self, server: Server) -> None:
        """On the server, after the last round, write plots or files into `server.folder`."""

    def conclude(self, server: Server) -> None:
        """On the server, last of all, change the model that the run ends with.

        That model is evaluated and saved, but not checkpointed. A run that is resumed with more rounds thus goes on as
        if it had never ended.
        """


HOOKS = tuple(name for name, member in vars(Method).items() if inspect.isfunction(member) and name[0] != "_")


def uses(method: Method, hook: str) -> bool:
    """Whether `method` overrides the hook whose name is `hook`, and does not list it in `idle_hooks`."""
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
    try:
        return compressed(compressor, torch.randn(len(like), generator=generator).to(like), {}, generator)[1]
    except AttributeError as error:
        raise UserError(
            f"The server calls {type(compressor).__name__}.compress on a random vector to learn an upload's size, and "
            f"that failed: {error}. If `prepare` sets this attribute, set it in `setup` too."
        ) from error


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
