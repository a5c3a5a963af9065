"""Who trains in a round, with what weight, and from what message."""

from dataclasses import dataclass

from fl_lightning.core.messages import Job, size_of
from fl_lightning.server.current_round import CurrentRound
from fl_lightning.server.hooks import ServerHooks


@dataclass
class Invitation:
    """What goes down, to the clients that drop out too."""

    clients: int
    message_bytes: int


def sample(current: CurrentRound, hooks: ServerHooks) -> tuple[Invitation, list[Job]]:
    plan = current.plan
    eligible = hooks.select(plan.with_data)
    invited, cohort = plan.draw_cohort(current.result.round, eligible, hooks.draw_cohort(eligible))
    messages = hooks.broadcast()
    weighting = next((method.weighting for method in hooks.methods if method.weighting), None)
    for_updates = hooks.weigh(plan.base_weights(cohort, weighting)) if cohort else {}
    if plan.has_secret_cohorts:  # no client's aggregation weight may depend on who else has come
        for_updates = dict.fromkeys(cohort, 1 / plan.clients_per_round)
    details = {
        client: {"messages": messages, "aggregation_weight": for_updates[client], "statistics_weight": for_statistics}
        for client, for_statistics in plan.base_weights(cohort).items()
    }
    return Invitation(len(invited), sum(map(size_of, messages.values()))), current.jobs("train", details)
