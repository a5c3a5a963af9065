"""The rules for stacking methods, and the mistakes in a method that would otherwise pass in silence."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, groupby
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from fl_common.errors import UserError
from fl_lightning.core import privacy_rules
from fl_lightning.core.method import HOOKS, Method, uses, uses_any
from fl_lightning.core.plan import Plan

# What each hook that returns nothing should change instead.
IN_PLACE = {
    "setup": "self.state", "start": "server.model", "aggregate": "server.update", "refine": "server.model",
    "prepare": "client.model", "adjust_gradients": "the gradients", "transform_upload": "the upload",
    "conclude": "server.model", "personalise": "client.model", "revise_uploads": "the uploads",
}  # fmt: skip
RETURNING = ("arrange", "select", "draw_cohort", "weigh", "broadcast", "survey", "combine_uploads")
ONLY_ONE = {
    "combine_uploads": "replaces the mean with another aggregation rule",
    "draw_cohort": "decides how the cohorts are drawn",
    "compress": "compresses the update",
}
ALWAYS_ORDERED = ("transform_upload", "revise_uploads", "personalise")


def stacked(methods: Iterable[Method]) -> list[Method]:
    """The methods in running order. A pair that cannot work is refused.

    Names sort the methods of one `order` only so that rounding does not hang on the listing: wherever their order
    would matter, they are refused.
    """
    methods = list(methods)
    for method in methods:
        if not isinstance(method, Method):
            raise UserError(f"methods must hold instances of Method, not {method!r}.")
        _check_spelling(type(method))
    for first, second in combinations(methods, 2):
        names = f"{type(first).__name__} and {type(second).__name__}"
        if first.name == second.name:
            raise UserError(f"{type(first).__name__} is listed twice.")
        if shared := [role for role in first.roles if role in second.roles]:
            raise UserError(f"{names} cannot be stacked: each {shared[0]}.")
        if reason := first.conflict_with(second) or second.conflict_with(first):
            raise UserError(f"{names} cannot be stacked: {reason}.")
        for one, other in ((first, second), (second, first)):
            if uses(one, "compress") and uses(other, "transform_upload") and are_tied(one, other):
                raise order_error(first, second, "change to the upload")
        for hook in (hook for hook in HOOKS if uses(first, hook) and uses(second, hook)):
            if hook in ONLY_ONE:
                raise UserError(f"{names} cannot be stacked: each {ONLY_ONE[hook]}.")
            if hook in ALWAYS_ORDERED and are_tied(first, second):
                raise order_error(first, second, hook)
    return sorted(methods, key=lambda method: (method.order, method.name))


def arranged(plan: Plan, methods: Sequence[Method], simulate: Callable[[Method, Plan], Plan]) -> Plan:
    """`simulate` lets a method change the clients' data, and returns the plan for that data."""
    changers: list[Method] = []
    for method in methods:
        earlier, plan = plan, method.arrange(plan)
        check_result(method, "arrange", plan)
        if uses(method, "simulate"):
            plan = simulate(method, plan)
        if plan != earlier:
            if tied := [other for other in changers if are_tied(other, method)]:
                raise order_error(tied[0], method, "arrange")
            changers.append(method)
    personal = [type(method).__name__ for method in methods if uses_any(method, "keep_local", "personalise")]
    by_client = plan.publication.private_method or next(iter(personal), None)
    if by_client and len(plan.clients) != len(plan.names):
        raise UserError(
            f"{type(changers[-1]).__name__} and {by_client} cannot be stacked: the first regroups the clients, and "
            "the second needs them as they were given."
        )
    _check_weights_count(plan, methods)
    privacy_rules.check_plan(plan, methods)
    return plan


def _check_weights_count(plan: Plan, methods: Sequence[Method]) -> None:
    weights = [plan.clients[client].weight for client in plan.with_data]
    if not any(weights):
        return
    if not all(weights):
        raise UserError("Only some clients have a ClientData weight. Give a weight to all of them, or to none.")
    ignoring = [type(method).__name__ for method in methods if method.weighting or uses(method, "combine_uploads")]
    if plan.weighting == "uniform" or ignoring:
        cause = ignoring[0] if ignoring else 'weighting="uniform"'
        raise UserError(
            f"ClientData's weight would have no effect, since {cause} counts all clients alike. Leave it out, or turn "
            "off the DataModule's aggregation_weight."
        )


def names_used_by(kind: type, until: Sequence[type] = ()) -> set[str]:
    """The attributes and globals that the code of a class and its bases mentions."""
    names: set[str] = set()
    members = [member for base in kind.__mro__ if base not in until for member in vars(base).values()]
    functions = [getattr(member, "fget", getattr(member, "__func__", member)) for member in members]
    codes = [inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(function)]
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return names


def _check_spelling(kind: type[Method]) -> None:
    """A public function that looks like a hook, and that nothing calls, is a hook by the wrong name."""
    used = names_used_by(kind, Method.__mro__)
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if name.startswith("_") or name in HOOKS or name in used:
            continue
        arguments = list(inspect.signature(function).parameters)
        alike = [hook for hook in HOOKS if len(inspect.signature(getattr(Method, hook)).parameters) == len(arguments)]
        if arguments[1:2] in (["server"], ["client"]) or difflib.get_close_matches(name, alike, cutoff=0.8):
            nearest = "".join(f" Did you mean {hook!r}?" for hook in difflib.get_close_matches(name, HOOKS, n=1))
            raise UserError(
                f"{kind.__name__}.{name} is not a hook, so it would never run.{nearest} The hooks are "
                f"{', '.join(HOOKS)}. If it is a helper, begin its name with an underscore."
            )


def check_result(method: Method, hook: str, result: Any, own: Sequence[Any] = ()) -> None:
    """`own` holds what the hook may hand back, as `tensor.mul_()` does."""
    name = f"{type(method).__name__}.{hook}"
    if hook in IN_PLACE and result is not None and not any(result is value for value in own):
        is_figure = isinstance(result, int | float) or (isinstance(result, Tensor) and not result.ndim)
        if not is_figure and not (hook in ("setup", "start", "prepare") and not isinstance(result, Tensor | nn.Module)):
            raise UserError(
                f"{name} returns a {type(result).__name__}, which would be ignored. Change {IN_PLACE[hook]} in place."
            )
    if hook in RETURNING and result is None:
        raise UserError(f"{name} must return its result, but it returns None.")


def are_tied(first: Method, second: Method) -> bool:
    commute = first.name in second.commutes_with or second.name in first.commutes_with
    return first is not second and first.order == second.order and not commute


def order_error(first: Method, second: Method, hook: str) -> UserError:
    return UserError(
        f"{type(first).__name__} and {type(second).__name__} have the same order, {first.order}, and it matters whose "
        f"{hook} runs first. Set the class attribute `order` on one of them; the lower runs first."
    )


def by_order(methods: Sequence[Method], hook: str) -> list[list[Method]]:
    """The methods that have the hook, in groups of one `order`."""
    having = (method for method in methods if uses(method, hook))
    return [list(group) for _, group in groupby(having, lambda method: method.order)]


class OrderWatch:
    """Runs one hook of several methods, and refuses two of one `order` if one changes what the other works on."""

    def __init__(self, methods: Sequence[Method], hook: str, read: Callable[[], Tensor]) -> None:
        self.groups, self._hook, self._read = by_order(methods, hook), hook, read
        self._before: Tensor | None = None
        self._changed = self._involved = False

    def run(self, call: Callable[[Method], Any]) -> None:
        for group in self.groups:
            if not any(are_tied(*pair) for pair in combinations(group, 2)):
                for method in group:
                    call(method)
                continue
            changers, involved = [], []
            for method in group:
                self._before, self._changed, self._involved = self._read(), False, False
                call(method)
                self._look()
                changers += [method] * self._changed
                involved += [method] * (self._changed or self._involved)
            self._before = None
            for first, second in ((first, second) for first in changers for second in involved):
                if are_tied(first, second):
                    raise order_error(first, second, self._hook)

    def _look(self) -> None:
        now = self._read()
        assert self._before is not None
        self._changed |= now.shape != self._before.shape or not torch.allclose(now, self._before, 0, 0, True)

    def involve(self) -> None:
        """The running hook depends on what is watched, though it may leave it as it is."""
        self._involved = True

    @contextmanager
    def adding(self) -> Iterator[None]:
        """Additions commute with each other, and with nothing else."""
        if self._before is not None:
            self._look()
        yield
        if self._before is not None:
            self._before, self._involved = self._read(), True


def refuse_simulation(method: Method, plan: Plan) -> Plan:
    raise UserError(f"{type(method).__name__} changes the clients' data, which only a simulation can do.")
