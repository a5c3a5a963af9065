"""From the trainer's `clock` and `local_steps` to the server's schedule, and to what identifies it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from fl_common.plain_values import digest_of, plain
from fl_lightning.core.clock import Clock, Timing
from fl_lightning.core.method import Method
from fl_lightning.core.plan import Plan
from fl_lightning.data.traces import read_trace
from fl_lightning.run.fingerprints import code_fingerprint
from fl_lightning.server.schedule import Schedule, asynchronous_method, check_schedule


def schedule_for(
    plan: Plan, methods: Sequence[Method], clock: Clock | None, local_steps: Callable[[str, int], int] | None
) -> tuple[Schedule, dict[str, Any], dict[str, str]]:
    """With the settings and fingerprints that a resumed run, and the other seeds, must share."""
    clock = clock or (Clock() if asynchronous_method(methods) else None)
    trace = read_trace(clock.trace) if clock and clock.trace else []
    schedule = Schedule(Timing(clock, plan.names, plan.seed, trace) if clock else None, local_steps)
    check_schedule(schedule, plan, methods)
    settings: dict[str, Any] = {"clock": plain(asdict(clock))} if clock else {}
    if local_steps:
        steps = [local_steps(name, 1) for name in plan.names]
        settings["local_steps"] = f"by client {digest_of([steps, code_fingerprint([local_steps])])[:8]}"
    return schedule, settings, {"the clock's data": digest_of(sorted(trace))} if trace else {}
