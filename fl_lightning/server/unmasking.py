"""The server's side of secure aggregation: naming the cohort, and keeping only the sums whose masks have cancelled."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fl_common.errors import UserError
from fl_lightning.core.masked import CHECK, LEAST_COHORT, METRICS, Masking
from fl_lightning.core.messages import Job, Uploads
from fl_lightning.core.plan import Plan


class Pooled(NamedTuple):
    """A metric over the clients."""

    mean: float
    weighted: float  # the weighted mean; or the sum, of a metric that is logged as one


def with_masking(jobs: Sequence[Job], plan: Plan) -> list[Job]:
    cohort = sorted(job.client for job in jobs)
    if len(cohort) < LEAST_COHORT:
        raise UserError(
            f"A method asks only {len(cohort)} of the clients, but SecureAggregation needs {LEAST_COHORT} or more."
        )
    masking = Masking(secrets.token_hex(16), cohort, float(sum(map(plan.weight_of, cohort))))
    return [replace(job, masking=masking) for job in jobs]


def unmasked(uploads: Uploads, jobs: Sequence[Job], plan: Plan) -> tuple[Uploads, list[str]]:
    """Also returns notices for the user."""
    when = f"In round {jobs[0].round}" if jobs[0].round else "Before round 1"
    if diverged := [plan.name_of(upload.client) for upload in uploads.each if not upload.accepted]:
        # To ask the others again without it would allow a server to take the difference of two sums.
        raise UserError(
            f"{when}, client {diverged[0]} returned NaN, infinite or overflowing values, and SecureAggregation cannot "
            "leave a client out. Lower the learning rate, or check its data."
        )
    if len(uploads.each) < len(jobs) or (check := uploads.totals.get((CHECK, "zero"))) is None or check.any():
        raise UserError(f"{when}, the masks do not cancel: the clients did not all work on the same model and message.")
    senders = Counter((term.owner, term.name) for upload in uploads.each for term in upload.masked)
    notices, totals = [], dict(uploads.totals)
    for (owner, name), count in senders.items():
        if count == len(jobs):
            continue
        if owner != METRICS:
            raise UserError(f"{when}, only some clients sent {name} of {owner}. SecureAggregation needs it from all.")
        notices.append(f"{name.partition(' ')[2]} is withheld whenever a client has no value for it.")
        del totals[owner, name]
    return replace(uploads, totals=totals), notices


def pooled_metrics(uploads: Uploads) -> dict[str, Pooled]:
    found = {}
    for label, sums in uploads.sums_of(METRICS).items():
        (reduction, _, name), (total, weighted_total, weight) = label.partition(" "), sums.tolist()
        found[name] = Pooled(total / len(uploads.each), total if reduction == "sum" else weighted_total / weight)
    return found
