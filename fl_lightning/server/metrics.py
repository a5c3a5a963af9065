"""A round's row of metrics."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fl_lightning.core.executor import Evaluation
from fl_lightning.core.logged import Logged, reduced, weighted_mean
from fl_lightning.core.messages import FROZEN, Uploads
from fl_lightning.core.method import Method, update_size
from fl_lightning.server.current_round import CurrentRound
from fl_lightning.server.sampling import Invitation


def record_time(current: CurrentRound, uploads: Uploads, seconds: float) -> None:
    current.result.costs.seconds["clients"] += uploads.busy_seconds
    current.result.costs.seconds["waiting"] += seconds - uploads.busy_seconds


def record_cohort(current: CurrentRound, methods: Sequence[Method], invited: Invitation, uploads: Uploads) -> None:
    plan, row, costs = current.plan, current.result.metrics, current.result.costs
    if plan.has_secret_cohorts:
        _record_private_cohort(current, methods, invited)
        return
    accepted, tensors = uploads.accepted, current.federation.model.working.tensors
    model_bytes = tensors.shared_bytes + sum(tensors[name].nbytes for name in uploads.sums_of(FROZEN))
    costs.bytes_down += invited.clients * (model_bytes + invited.message_bytes)
    for upload in uploads.each:
        costs.samples["workers"] += plan.samples_for(plan.clients[upload.client])
    row |= {"clients/trained": len(accepted), "clients/left_out": len(uploads.each) - len(accepted)}
    if not accepted:
        return
    logged: dict[str, list[tuple[Logged, int]]] = defaultdict(list)
    for upload in accepted:
        for name, entry in upload.logged.items():
            logged[name if "/" in name else f"train/{name}"].append((entry, plan.sizes[upload.client]))
    for name, entries in logged.items():
        row[name] = reduced([(entry.value, size) for entry, size in entries], entries[0][0].reduction)
    losses = [(upload.loss, plan.sizes[upload.client]) for upload in accepted if not math.isnan(upload.loss)]
    row["train/loss"] = weighted_mean(losses) if losses else math.nan
    row.setdefault("train/lr", current.lr)
    row["clients/drift"] = math.fsum(upload.drift for upload in accepted) / len(accepted)


def _record_private_cohort(current: CurrentRound, methods: Sequence[Method], invited: Invitation) -> None:
    """The traffic is that of a cohort of the expected size, since the real one is secret."""
    working, clients, costs = current.federation.model.working, current.plan.clients_per_round, current.result.costs
    costs.bytes_down = clients * (working.tensors.shared_bytes + invited.message_bytes)
    costs.bytes_up = clients * update_size(methods, working.update)
    current.record({"train/lr": current.lr})


def record_clients(current: CurrentRound, uploads: Uploads) -> None:
    """The clients' own metrics, and the spread of each."""
    plan, notice = current.plan, current.federation.notice
    by_metric: dict[str, dict[int, float]] = defaultdict(dict)
    current.result.client_metrics = {}
    for upload in uploads.each:
        notice(upload.notices)
        current.result.client_metrics[upload.client] = {name: own.value for name, own in upload.logged.items()}
        for name, own in upload.logged.items():
            by_metric[name][upload.client] = own.value
    for name, values in by_metric.items():
        split = name.partition("/")[0]
        counted = {client: value for client, value in values.items() if not math.isnan(value)}
        if lacking := [plan.names[c] for c, parts in plan.held_out.items() if split in parts and c not in counted]:
            notice([f"clients/{name} leaves out the clients that have no value: {_some(lacking)}."])
        if counted:
            scores, sizes = np.array(list(counted.values())), [plan.held_out[client][split] for client in counted]
            spread = {"": scores.mean(), "_weighted": np.average(scores, weights=sizes), "_min": scores.min()}
            spread |= {"_p10": np.quantile(scores, 0.1), "_max": scores.max()}
            current.record({f"clients/{name}{suffix}": float(value) for suffix, value in spread.items()})


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:5])
    return f"{shown} and {len(names) - 5:,} more" if len(names) > 5 else shown


def record_evaluation(current: CurrentRound, evaluation: Evaluation) -> None:
    current.federation.notice(evaluation.notices)
    current.record(evaluation.metrics)
    counts, by_class = current.federation.label_counts, evaluation.class_accuracy
    if by_class is None or counts is None or counts.shape[1] > len(by_class):
        return
    # What each client would score on test data with its own mix of labels.
    by_class = by_class[: counts.shape[1]]
    mix = counts[current.plan.with_data] * ~np.isnan(by_class)
    if len(mix := mix[mix.sum(1) > 0]):
        scores = (mix * np.nan_to_num(by_class)).sum(1) / mix.sum(1)
        spread = {"clients/accuracy_std": scores.std(), "clients/accuracy_p10": np.quantile(scores, 0.1)}
        current.record({name: float(value) for name, value in spread.items()})
