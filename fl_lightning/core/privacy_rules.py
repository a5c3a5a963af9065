"""What a private run refuses, because its guarantee would not cover it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fl_common.errors import UserError
from fl_lightning.core.method import Method, uses
from fl_lightning.core.plan import Plan
from fl_lightning.core.tensors import ModelTensors

# Hooks that a method may have only if it says `suits_privacy`.
REVEALING = {
    "survey": "asks the clients about their data",
    "reply": "has clients send more than their update, or remember earlier rounds",
    "select": "chooses the clients",
    "weigh": "weighs the clients",
    "draw_cohort": "chooses the clients",
    "revise_uploads": "sees each client's update",
    "combine_uploads": "sees each client's update, where the noise is made for their sum",
}


def check_plan(plan: Plan, methods: Sequence[Method]) -> None:
    if not plan.publication.private_method:
        return
    if plan.local_state == "keep":
        refuse_memory(plan, 'local_state="keep" makes each client continue its fit')
    for method in methods:
        for hook in (hook for hook in REVEALING if uses(method, hook)):
            refuse_revealing(plan, method, REVEALING[hook])


def refuse_revealing(plan: Plan, method: Method, deed: str) -> None:
    if (private := plan.publication.private_method) and not method.suits_privacy:
        name = type(method).__name__
        raise UserError(
            f"{private} and {name} cannot be stacked: {name} {deed}, which the privacy guarantee does not cover."
        )


def check_tensors(plan: Plan, tensors: ModelTensors, optimizers: Sequence[Any]) -> None:
    if not ((private := plan.publication.private_method) and plan.rounds):
        return
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    trained = {parameter for group in groups for parameter in group["params"]}
    idle = [name for name in tensors.weight_names if tensors[name] not in trained]
    if trained and idle:
        raise UserError(f"{private} would add noise to {idle[0]}, which no optimiser trains. Freeze it.")
    for name in tensors.local:
        refuse_memory(plan, f"{tensors.keepers[name]} keeps {name} local")


def check_client_states(plan: Plan, methods: Sequence[Method], states: Mapping[str, Any]) -> None:
    for method in methods:
        if states.get(method.name) and not method.suits_privacy:
            refuse_memory(plan, f"{type(method).__name__} keeps a state for each client")


def forbids_memory(plan: Plan) -> bool:
    """Secret cohorts add privacy only if an update does not show when its client last trained."""
    return bool(plan.publication.private_method) and plan.clients_per_round < len(plan.clients)


def refuse_memory(plan: Plan, cause: str) -> None:
    """Raise a `UserError` that ends in `cause` if the run of this `plan` is private and samples its clients.

    Call it in `arrange` if clients remember earlier rounds, since sampling would then not hide them.
    """
    if forbids_memory(plan):
        private = plan.publication.private_method
        raise UserError(
            f"{private} needs clients that remember nothing, unless all of them train in every round, but {cause}. "
            "Remove that, or raise clients_per_round to the number of clients."
        )
