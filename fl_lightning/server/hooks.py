"""Calling the methods' server hooks: in order, each with its own seed and view."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fl_common.errors import UserError
from fl_common.isolation import derive_seed, seed_all
from fl_lightning.core.masked import WORDS
from fl_lightning.core.messages import Change, Message, Upload, sent_copy
from fl_lightning.core.method import Method, holds_uploads, uses, usual_update_bytes
from fl_lightning.core.plan import normalised
from fl_lightning.core.privacy_rules import refuse_revealing
from fl_lightning.core.server import Server
from fl_lightning.core.stacking import OrderWatch, are_tied, by_order, check_result, order_error
from fl_lightning.server.current_round import CurrentRound
from fl_lightning.server.federation import Federation

T = TypeVar("T")


class Broadcast(NamedTuple):
    """The methods' messages in a round, by method."""

    common: dict[str, Message]
    by_client: dict[str, Callable[[int], Message]]

    def to(self, client: int) -> dict[str, Message]:
        return self.common | {method: message_for(client) for method, message_for in self.by_client.items()}


class ServerHooks:
    current: CurrentRound  # that the hooks act in

    def __init__(self, federation: Federation, methods: Sequence[Method]) -> None:
        self.methods, self._working = methods, federation.model.working
        self._views = {
            method.name: Server(federation, lambda: self.current, method.name, method.suits_privacy)
            for method in methods
        }
        self._rule = next((method for method in methods if uses(method, "combine_uploads")), None)
        self.has_own_rule, self.holds_uploads = self._rule is not None, any(map(holds_uploads, methods))
        self.weighting = next((method.weighting for method in methods if method.weighting), None)
        self.concludes = any(uses(method, "conclude") for method in methods)

    @cached_property
    def update_bytes(self) -> int:
        """What a client's update is expected to take."""
        if self.current.plan.masks_uploads:
            return 8 * len(self._working.update) * WORDS["wide" if self._working.update.itemsize == 8 else "narrow"]
        return usual_update_bytes(self.methods, self._working.update)

    def _call(self, method: Method, hook: str, *arguments: Any) -> Any:
        current, working = self.current, self._working
        if uses(method, hook):
            seed_all(derive_seed(current.plan.seed, current.result.round, method.name, hook), working.device)
        result = getattr(method, hook)(self._views[method.name], *arguments)
        check_result(method, hook, result, [working.module, current.change.update, current.change.statistics])
        return result

    def call_each(self, hook: str) -> None:
        """For the hooks that may change the model."""
        OrderWatch(self.methods, hook, self._model).run(lambda method: self._call(method, hook))

    def _model(self) -> Tensor:
        tensors = self._working.tensors
        return torch.cat([tensors.weights.read(), tensors.read_statistics()])

    def select(self, clients: Sequence[int]) -> list[int]:
        def step(clients: list[int], method: Method) -> list[int]:
            return list(self._call(method, "select", list(clients)))

        return self._chain("select", step, list(clients), lambda first, second: set(first) == set(second))

    def draw_cohort(self, clients: Sequence[int]) -> list[int] | None:
        """None unless a method draws them."""
        drawing = next((method for method in self.methods if uses(method, "draw_cohort")), None)
        if drawing is None:
            return None
        cohort = list(map(int, self._call(drawing, "draw_cohort", list(clients))))
        if len(set(cohort)) < len(cohort) or not set(cohort) <= set(clients):
            raise UserError(f"{type(drawing).__name__}.draw_cohort must return some of the clients given, each once.")
        return cohort

    def weigh(self, weights: dict[int, float]) -> dict[int, float]:
        def agree(first: dict[int, float], second: dict[int, float]) -> bool:
            return all(math.isclose(first[client], second[client], abs_tol=1e-12) for client in weights)

        def step(weights: dict[int, float], method: Method) -> dict[int, float]:
            given = self._call(method, "weigh", dict(weights))
            if not isinstance(given, dict) or given.keys() != weights.keys():
                raise UserError(
                    f"{type(method).__name__}.weigh must return a dict with a weight for each client of the cohort. "
                    "To leave a client out, give it 0."
                )
            return normalised(given)

        weights = self._chain("weigh", step, weights, agree)
        if any(uses(method, "weigh") for method in self.methods):  # the one hook that runs after the broadcast
            self.current.federation.model.refresh()
        return weights

    def _chain(self, hook: str, step: Callable[[T, Method], T], value: T, agree: Callable[[T, T], bool]) -> T:
        """These hooks change no state, so two of one `order` can be tried both ways round."""
        for group in by_order(self.methods, hook):
            for pair in combinations(group, 2):
                if are_tied(*pair) and not agree(reduce(step, pair, value), reduce(step, pair[::-1], value)):
                    raise order_error(*pair, hook)
        return reduce(step, self.methods, value)

    def broadcast(self) -> Broadcast:
        """It also fixes the version of the model that this round's clients train."""
        found = Broadcast({}, {})
        for method in self.methods:
            message = self._call(method, "broadcast")
            if callable(message):
                refuse_revealing(self.current.plan, method, "sends each client a different message")
                if self.current.plan.masks_uploads:
                    raise UserError(
                        f"SecureAggregation and {type(method).__name__} cannot be stacked: a message to one client "
                        "alone could single out its upload."
                    )
                found.by_client[method.name] = partial(self._message_for, method, message)
            else:
                found.common[method.name] = sent_copy(message)
        self.current.federation.model.refresh()
        return found

    def _message_for(self, method: Method, message_for: Callable[[int], Message], client: int) -> Message:
        current = self.current
        seed_all(derive_seed(current.plan.seed, current.result.round, method.name, client), self._working.device)
        return sent_copy(message_for(client))

    def revise(self, uploads: list[Upload]) -> None:
        for method in self.methods:
            if uses(method, "revise_uploads"):
                before = {upload.client for upload in uploads}
                self._call(method, "revise_uploads", uploads)
                after = [upload.client for upload in uploads]
                if len(set(after)) < len(after) or not before.issuperset(after):
                    raise UserError(
                        f"{type(method).__name__}.revise_uploads may change or remove uploads, but not add any."
                    )

    def combine(self, uploads: list[Upload]) -> Change | Tensor:
        assert self._rule is not None
        change = self._call(self._rule, "combine_uploads", uploads)
        if isinstance(change, Change):
            return change
        if not isinstance(change, Tensor) or change.shape != self._working.update.shape:
            raise UserError(f"{type(self._rule).__name__}.combine_uploads must return one flat update, or a Change.")
        return change

    @torch.no_grad()
    def aggregate(self, change: Change) -> None:
        current = self.current
        current.change = change
        watch = OrderWatch(self.methods, "aggregate", lambda: torch.cat([change.update, change.statistics]))

        def call(method: Method) -> None:
            reads = current.update_reads
            self._call(method, "aggregate")
            if current.update_reads > reads:  # a clip depends on the update even when it leaves it alone
                watch.involve()

        watch.run(call)

    def refine(self) -> None:
        self.call_each("refine")
        self.current.answers = {}
