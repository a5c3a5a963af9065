"""Calling the methods' server hooks: in order, each with its own seed and view."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor

from fl_common.isolation import derive_seed, seed_all
from fl_lightning.core.federation import Federation
from fl_lightning.core.messages import Answers, Change, Message, Upload, sent_copy
from fl_lightning.core.method import Method, holds_uploads, uses
from fl_lightning.core.plan import normalised
from fl_lightning.core.server import Server
from fl_lightning.core.stacking import OrderWatch, are_tied, by_order, check_result, order_error

T = TypeVar("T")


class ServerHooks:
    def __init__(self, federation: Federation, methods: Sequence[Method]) -> None:
        self.federation, self.methods = federation, methods
        self._views = {method.name: Server(federation, method.name, method.suits_privacy) for method in methods}
        self._rule = next((method for method in methods if uses(method, "combine_uploads")), None)
        self.has_own_rule, self.holds_uploads = self._rule is not None, any(map(holds_uploads, methods))
        self.concludes = any(uses(method, "conclude") for method in methods)

    def _call(self, method: Method, hook: str, *arguments: Any) -> Any:
        federation = self.federation
        if uses(method, hook):
            seed_all(derive_seed(federation.plan.seed, federation.round, method.name, hook), federation.device)
        result = getattr(method, hook)(self._views[method.name], *arguments)
        check_result(method, hook, result, [federation.module, federation.change.update, federation.change.statistics])
        return result

    def call_each(self, hook: str) -> None:
        """For the hooks that may change the model."""
        OrderWatch(self.methods, hook, self._model).run(lambda method: self._call(method, hook))

    def _model(self) -> Tensor:
        tensors = self.federation.working.tensors
        return torch.cat([tensors.weights.read(), tensors.read_statistics()])

    def select(self, clients: Sequence[int]) -> list[int]:
        def step(clients: list[int], method: Method) -> list[int]:
            return list(self._call(method, "select", list(clients)))

        return self._chain("select", step, list(clients), lambda first, second: set(first) == set(second))

    def draw_cohort(self, clients: Sequence[int]) -> list[int] | None:
        """None unless a method draws them."""
        drawing = next((method for method in self.methods if uses(method, "draw_cohort")), None)
        return None if drawing is None else list(self._call(drawing, "draw_cohort", list(clients)))

    def weigh(self, weights: dict[int, float]) -> dict[int, float]:
        def agree(first: dict[int, float], second: dict[int, float]) -> bool:
            return all(math.isclose(first[client], second[client], abs_tol=1e-12) for client in weights)

        def step(weights: dict[int, float], method: Method) -> dict[int, float]:
            return normalised(self._call(method, "weigh", dict(weights)))

        return self._chain("weigh", step, weights, agree)

    def _chain(self, hook: str, step: Callable[[T, Method], T], value: T, agree: Callable[[T, T], bool]) -> T:
        """These hooks change no state, so two of one `order` can be tried both ways round."""
        for group in by_order(self.methods, hook):
            for pair in combinations(group, 2):
                if are_tied(*pair) and not agree(reduce(step, pair, value), reduce(step, pair[::-1], value)):
                    raise order_error(*pair, hook)
        return reduce(step, self.methods, value)

    def broadcast(self) -> dict[str, Message]:
        return {method.name: sent_copy(self._call(method, "broadcast")) for method in self.methods}

    def revise(self, uploads: list[Upload], answers: dict[str, Answers]) -> None:
        self.federation.answers = answers
        for method in self.methods:
            if uses(method, "revise_uploads"):
                self._call(method, "revise_uploads", uploads)

    def combine(self, uploads: list[Upload]) -> Change:
        assert self._rule is not None
        change: Change = self._call(self._rule, "combine_uploads", uploads)
        return change

    @torch.no_grad()
    def aggregate(self, change: Change, answers: dict[str, Answers]) -> None:
        federation = self.federation
        federation.change, federation.answers = change, answers
        watch = OrderWatch(self.methods, "aggregate", lambda: torch.cat([change.update, change.statistics]))

        def call(method: Method) -> None:
            reads = federation.update_reads
            self._call(method, "aggregate")
            if federation.update_reads > reads:  # a clip depends on the update even when it leaves it alone
                watch.involve()

        watch.run(call)

    def refine(self, answers: dict[str, Answers]) -> None:
        self.federation.answers = answers
        self.call_each("refine")
        self.federation.answers = {}
