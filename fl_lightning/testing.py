"""The checks that every built-in method passes. Run them on your methods too:

    @pytest.mark.parametrize("check", fl_lightning.testing.CHECKS)
    def test_my_method(check):
        check(MyMethod)

Each check takes a function that makes the method, trains a small model on CPU workers, and raises AssertionError if the
method fails. For a method that needs adapters, the model has one.
"""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from fl_common import capture
from fl_common.isolation import own_randomness, patched
from fl_lightning.core.method import ADAPTERS, HOOKS, holds_uploads, uses, uses_any
from fl_lightning.data import catalog, partition
from fl_lightning.data.client_data import ClientData
from fl_lightning.guiding import rendered_digits
from fl_lightning.methods import AFL, Centralised, Client, DiLoCo, FedEGG, Method, Reply, SecureAggregation, roles
from fl_lightning.site.captured_loop import why_not_served
from fl_lightning.trainer import FederatedTrainer

__all__ = ["CHECKS", "check_uploads", "guiding_data"]
Make = Callable[[], Method]
BATCH_SIZE = 16


class _Network(LightningModule):
    """BatchNorm and dropout; frozen, tied and unused parameters; integer and boolean buffers."""

    counter: Tensor
    mask: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.first, self.frozen, self.tied, self.twin = nn.Linear(64, 32), *(nn.Linear(32, 32) for _ in range(3))
        self.norm, self.head, self.unused = nn.BatchNorm1d(32), nn.Linear(32, 10), nn.Linear(3, 3)
        self.frozen.requires_grad_(False)
        self.twin.weight = self.tied.weight
        self.register_buffer("counter", torch.tensor(7))
        self.register_buffer("mask", torch.ones(32, dtype=torch.bool))

    def forward(self, images: Tensor) -> Any:
        x = self.norm(self.first(images.flatten(1))).relu() * self.mask
        return self.head(F.dropout(x + self.frozen(x) + self.twin(self.tied(x).relu()), 0.1, self.training))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.02)


@cache
def _digits() -> Any:
    return catalog.load("digits")


@cache
def guiding_data() -> Any:
    """Return guiding data that fits the checks' model, for a method that needs some."""
    return rendered_digits(per_class=8)


@cache
def _pretrained() -> _Network:
    """A backbone trained on digits that no client has, under a new head: what FedEGG and AFL are meant for."""
    with own_randomness(0):
        network = _Network()
        optimizer = network.configure_optimizers()
        for _ in range(300):
            batch = _digits().train.batch(torch.randint(600, 1400, (32,)).numpy(), torch.device("cpu"), training=True)
            network.training_step(batch, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
        network.head.reset_parameters()
    return network


def _network(*methods: Method) -> _Network:
    """For a method that needs adapters, the frozen layer has one."""
    network = copy.deepcopy(_pretrained())
    if any(ADAPTERS in method.needs for method in methods):
        import peft

        with own_randomness(0):
            holder: Any = nn.Sequential(network.frozen)  # PEFT would freeze all the rest of the network
            peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=4, target_modules=["0"]), holder)
        network.frozen = holder[0]
    return network


def _is_private(method: Method) -> bool:
    return roles.PROMISES_PRIVACY in method.roles


def _local_names(method: Method) -> set[str]:
    network = _network(method)
    return set(copy.copy(method).keep_local(network, network.head))


def _clients(*, with_tests: bool) -> list[ClientData]:
    train = _digits().train
    parts = [part.tolist() for part in partition.dirichlet(train.targets[:600], 6, 1.0)]
    if with_tests:
        return [
            ClientData(Subset(train, part[: -len(part) // 5]), test=Subset(train, part[-len(part) // 5 :]))
            for part in parts
        ]
    return [ClientData(Subset(train, part)) for part in parts]


def _fit(
    methods: list[Method], *, clients: Any = None, resume: bool = False, **options: Any
) -> tuple[FederatedTrainer, _Network]:
    """Personal methods are scored by their clients, robust rules get a larger cohort, and privacy frozen statistics."""
    network, is_personal = _network(*methods), any(uses_any(method, "keep_local", "personalise") for method in methods)
    defaults: dict[str, Any] = {"rounds": 4, "batch_size": BATCH_SIZE, "devices": 1}
    defaults |= {"clients_per_round": 5 if any(map(holds_uploads, methods)) else 3}
    defaults |= {"batchnorm": "frozen" if any(map(_is_private, methods)) else "average"}
    defaults |= {"accelerator": "cpu", "strategy": "ddp_fork", "enable_progress_bar": False}
    trainer = FederatedTrainer(methods=methods, **defaults | options)
    trainer.fit(network, clients or _clients(with_tests=is_personal), _digits().test, resume=resume)
    return trainer, network


def _figure(row: Mapping[str, float], name: str) -> float:
    return row[f"clients/test/{name}"] if f"clients/test/{name}" in row else row[f"test/{name}"]


def _outcome(trainer: FederatedTrainer) -> Any:
    rows = [
        {name: repr(value) for name, value in row.items() if not name.startswith("time/")} for row in trainer.history
    ]
    return trainer.summary["weights_sha256"], rows, trainer.client_metrics


def check_learns(make: Make) -> None:
    """The method reaches an accuracy above 70% on handwritten digits."""
    rounds = 60 if make().uploads_per_step == 1 else 12  # a round of one upload is a fifth of a cohort's
    accuracy = _figure(_fit([make()], rounds=rounds, eval_every=rounds)[0].history[-1], "accuracy")
    assert accuracy > 0.7, f"only {accuracy:.0%} of digits are right after {rounds} rounds"


def check_same_bits_on_two_devices(make: Make) -> None:
    """One worker and two give bit-identical results. This finds client state that is kept on `self`."""
    one, two = (_fit([make()], rounds=5, devices=devices)[0] for devices in (1, 2))
    assert _outcome(one) == _outcome(two), (
        "the results on one device and on two differ; keep what a client must remember in client.state"
    )


class _Preempted(Exception):
    pass


class _Preempt(Callback):
    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.current_epoch == 2:
            raise _Preempted


def check_resumes(make: Make) -> None:
    """A run that is interrupted and resumed ends as one that was not. This finds state outside `self.state`."""
    with tempfile.TemporaryDirectory() as out:
        with suppress(_Preempted):
            _fit([make()], out=out, callbacks=[_Preempt()], devices=2)
        resumed = _fit([make()], out=out, resume=True)[0]
    unbroken = _fit([make()])[0]
    assert _outcome(resumed) == _outcome(unbroken), "a resumed run differs; keep the server's state in self.state"


def check_stacks_with_fedegg(make: Make) -> None:
    """Stacked with FedEGG, the method is unchanged while the gate is shut, and learns while it is open."""
    if isinstance(make(), FedEGG):
        return check_stacks_after_afl(make)
    if "first.weight" in _local_names(make()):
        return None  # there is no shared backbone to guide
    alone = _fit([make()], eval_every=4)[0]
    closed, opened = (_fit([FedEGG(guiding_data(), tau=tau), make()], eval_every=4)[0] for tau in (-100, 100))
    if _is_private(make()):  # each run has noise of its own, so the weights cannot be compared
        assert [any(row["fedegg/guided"] for row in run.history) for run in (closed, opened)] == [False, True]
    else:
        assert closed.summary["weights_sha256"] == alone.summary["weights_sha256"], "a closed gate changes the method"
        assert opened.summary["weights_sha256"] != alone.summary["weights_sha256"], "guiding has no effect"
    assert _figure(opened.history[-1], "loss") < 2.3, "the stack does not learn"


def check_stacks_after_afl(make: Make) -> None:
    """The method trains on from AFL's head without losing its accuracy."""
    method = make()
    if _is_private(method):
        return  # the warm start would break the guarantee, and is refused
    # A fitted head needs a lower rate.
    gentle: dict[str, Any] = {"rounds": 2, "batchnorm": "frozen", "lr_schedule": lambda _: 0.1}
    history = _fit([method] if isinstance(method, AFL) else [method, AFL()], **gentle)[0].history
    assert history[0]["round"] == 0 and _figure(history[0], "accuracy") > 0.7, "AFL's head is not accurate"
    assert _figure(history[-1], "accuracy") > 0.3, "training has lost the accuracy of AFL's head"


def check_awkward_model_and_tiny_clients(make: Make) -> None:
    """The method copes with frozen, tied and unused parameters, and with clients of 0, 1 or 2 samples."""
    images, labels = _digits().train.batch(torch.arange(100).numpy(), torch.device("cpu"), training=False)
    sizes = [0, 1, 2, BATCH_SIZE - 1, BATCH_SIZE + 1, 65]
    clients = [TensorDataset(x, y) for x, y in zip(images.split(sizes), labels.split(sizes), strict=True)]
    trainer, network = _fit([method := make()], clients=clients, clients_per_round=None, rounds=3, eval_every=3)
    network = trainer.client_model(len(sizes) - 1) if uses_any(method, "keep_local", "personalise") else network
    before, after = _network(method).state_dict(), network.state_dict()
    assert not any(row.get("clients/left_out") for row in trainer.history), "a tiny client returned NaN"
    assert all(value.isfinite().all() for value in after.values()), "the model is not finite"
    assert (after["norm.running_var"] >= 0).all(), "a variance is negative"
    assert not torch.equal(before["tied.weight"], after["tied.weight"]), "the tied weights did not train"
    assert network.tied.weight is network.twin.weight, "the tied weights came apart"
    # A method for adapters may add to the matrix under them.
    unchanged = ["frozen.base_layer.bias"] if ADAPTERS in method.needs else ["frozen.weight", "frozen.bias"]
    if not _is_private(method):
        unchanged.append("unused.weight")
    for name in (*unchanged, "counter", "mask"):
        assert torch.equal(before[name], after[name]), f"{name} has changed"


def _frozen_parameters(network: Any) -> list[Tensor]:
    return [own.clone() for name, own in network.frozen.named_parameters() if "lora_" not in name]


def _metered(method: Method) -> Counter[str]:
    """Measures the method's messages where clients get and send them, apart from the engine's own count."""
    sizes: Counter[str] = Counter()

    def measure(client: Client, reply: Reply | None) -> Any:
        entries = {} if reply is None else {**reply.summed, **reply.individual}
        sizes["down"] += sum(value.nbytes for value in client.message.values())
        sizes["up"] += sum(value.nbytes for name, value in entries.items() if reply and name not in reply.from_model)
        return reply

    first_base = _frozen_parameters(_network(method))
    bases: dict[int, list[Tensor]] = {}

    def measure_base(client: Client) -> None:
        """A frozen parameter that differs from the one that the client last had must have been sent."""
        base, last = _frozen_parameters(client.model), bases.get(client.id, first_base)
        sizes["down"] += sum(now.nbytes for now, then in zip(base, last, strict=True) if not now.equal(then))
        bases[client.id] = base

    hooks, candidates = {hook for hook in HOOKS if uses(method, hook)}, set[Any]()

    class Metered(type(method)):  # type: ignore[misc]
        name = method.name
        idle_hooks = set(HOOKS) - hooks

        def survey(self, client: Client) -> Any:
            measure_base(client)
            # A candidate that goes on to train has the model already.
            sizes["models down"] += client.round > 0
            candidates.add((client.id, client.round) if "draw_cohort" in hooks else None)
            return measure(client, super().survey(client))

        def reply(self, client: Client) -> Any:
            measure_base(client)
            sizes["models down"] += (client.id, client.round) not in candidates
            sizes["up"] -= sizes.pop("last saved", 0)
            return measure(client, super().reply(client))

        def compress(self, vector: Tensor, memory: dict[str, Any], generator: torch.Generator) -> Any:
            arrived, size = super().compress(vector, memory, generator)
            sizes["last saved"] = vector.nbytes - math.ceil(size)  # an update is compressed just before its reply
            return arrived, size

    method.__class__ = Metered
    return sizes


def check_uploads(make: Make, expected: Mapping[str, int] | None = None) -> None:
    """The counted traffic equals the size of the models and the method's messages.

    The checks' model has 3,574 trainable parameters, 32 features and 10 classes. An adapter adds 128 parameters.

    Args:
        make: A function that makes the method, such as its class.
        expected: If given, the bytes that a client must upload besides the model, by "method/entry".
    """
    method = make()
    sizes = _metered(method)
    trainer, network = _fit([method], eval_every=4)
    uploads, local = trainer.summary["upload_bytes"] or {}, _local_names(method)
    assert expected is None or uploads == expected, f"clients upload {uploads}, not {expected}"
    shared = [p.flatten() for name, p in network.named_parameters() if p.requires_grad and name not in local]
    weights = torch.cat([torch.zeros(0), *shared])
    statistics = sum(b.nbytes for name, b in network.named_buffers() if b.is_floating_point() and name not in local)
    sizes["models up"] = int(sum(row.get("clients/trained", 0) for row in trainer.history))
    for direction in ("down", "up"):
        due = sizes[f"models {direction}"] * (weights.nbytes + statistics) + sizes[direction]
        if direction == "up" and isinstance(method, SecureAggregation):  # 8 bytes a weight, and 16 a statistic
            due = sizes["models up"] * (2 * weights.nbytes + 4 * statistics)
        counted = trainer.summary["traffic"][direction]
        if _is_private(method):
            assert len({row[f"comm/bytes_{direction}"] for row in trainer.history}) == 1, "traffic shows the cohort"
        else:
            due *= not isinstance(method, Centralised)
            assert counted == due, f"the bytes {direction} are miscounted: {counted} for {due}"


def check_captured_step(make: Make) -> None:
    """The method gives the same result with `compile=True` as without, up to rounding."""
    if _is_private(make()):  # each run has noise of its own
        return
    # Inductor takes half a minute for each network. The traced step, which it and a CUDA graph begin from, does not.
    with patched(capture, compiled_by_inductor=lambda graph, _: graph):
        (eager, first), (captured, second) = (_fit([make()], rounds=2, compile=flag) for flag in (False, True))
    is_served = why_not_served([make()]) is None and not isinstance(make(), DiLoCo)  # whose clients keep their fits
    assert captured.summary["captured_step"] == is_served, "the step was not captured"
    start = _network(make()).state_dict()
    expected, found = (
        torch.cat(
            [(value - start[name]).flatten() for name, value in own.state_dict().items() if value.is_floating_point()]
        )
        for own in (first, second)
    )
    assert (found - expected).norm() <= 1e-3 * expected.norm(), "a captured step gives different weights"
    losses = [_figure(own.history[-1], "loss") for own in (eager, captured)]
    assert abs(losses[0] - losses[1]) < 1e-3, "a captured step gives different scores"


CHECKS: tuple[Callable[[Make], None], ...] = (
    check_learns,
    check_same_bits_on_two_devices,
    check_resumes,
    check_stacks_with_fedegg,
    check_stacks_after_afl,
    check_awkward_model_and_tiny_clients,
    check_uploads,
    check_captured_step,
)
