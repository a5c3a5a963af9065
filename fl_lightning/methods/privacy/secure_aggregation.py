"""Secure aggregation by pairwise masks: Bonawitz et al., CCS 2017."""

from dataclasses import dataclass, replace

from fl_lightning.authoring import LEAST_COHORT, Method, Plan, UserError, uses
from fl_lightning.methods import roles

SINGLE_UPDATES = "reads each client's update separately"
REFUSED_HOOKS = {
    "revise_uploads": SINGLE_UPDATES,
    "combine_uploads": SINGLE_UPDATES,
    "weigh": "weighs the clients, and could give one of them all the weight",
    "compress": "compresses the update, but a masked update cannot be compressed",
}
# These are refused before training. Any other method is refused as its first `individual` reply is about to leave.
READ_SINGLE_REPLIES = ("fedcl", "feddisco", "fedftg", "fedgen", "fednova", "powerofchoice", "qfedavg")


@dataclass
class SecureAggregation(Method):
    """Clients add pairwise masks to what they upload, so that the server can read only the cohort's sum.

    A cohort needs at least three clients. The server still learns each client's number of samples and learning rate,
    but no client's scores. With DP, all clients must train in every round. A simulation shows the cost and the result,
    but protects nothing. The protocol has had no outside audit.

    - Extra traffic: a masked float32 update takes twice its usual bytes.
    - Differences: there is no recovery from dropouts. If a client fails after the masks are agreed, the run stops or
      waits.
    """

    paper = "Bonawitz et al., Practical Secure Aggregation for Privacy-Preserving Machine Learning, CCS 2017"
    order = roles.MASKING
    suits_privacy = True

    def conflict_with(self, other: Method) -> str | None:
        reasons = [reason for hook, reason in REFUSED_HOOKS.items() if uses(other, hook)]
        if other.uploads_per_step:
            reasons.append("takes the uploads one by one as they arrive")
        if any(getattr(kind, "name", "") in READ_SINGLE_REPLIES for kind in type(other).__mro__):
            reasons.append("reads each client's reply separately")
        return f"{type(other).__name__} {reasons[0]}" if reasons else None

    def arrange(self, plan: Plan) -> Plan:
        cohort = min(plan.clients_per_round, plan.population) if plan.rounds else plan.population
        if cohort < LEAST_COHORT:
            raise UserError(
                f"SecureAggregation needs at least {LEAST_COHORT} clients with data in a round, but has {cohort}. With "
                "two, each could work out the other's upload from the sum. Add clients, or raise clients_per_round."
            )
        if 0 < len(plan.held_out) < LEAST_COHORT:
            raise UserError(
                f"SecureAggregation cannot hide the scores of {len(plan.held_out)} clients in their sum. Give held-out "
                f"data to at least {LEAST_COHORT}, or to none."
            )
        if plan.has_secret_cohorts and plan.rounds and cohort < len(plan.clients):
            raise UserError(
                f"{plan.publication.private_method} keeps cohorts secret, but under SecureAggregation each client must "
                "know who else is in its cohort. Set clients_per_round to the number of clients, and give every "
                "client data."
            )
        return replace(plan, masks_uploads=True)
