"""The plan of a run that promises privacy."""

import logging
from dataclasses import replace

from fl_lightning.authoring import Plan, Publication

log = logging.getLogger("fl_lightning")


def private_plan(plan: Plan, method: str) -> Plan:
    if plan.held_out:
        log.warning(
            f"The clients' held-out data is not scored, since the privacy guarantee of {method} would not cover those "
            "metrics."
        )
    return replace(plan, publication=Publication(method), held_out={})
