"""Adding uploads up as they arrive, so that no process holds a model for each client."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fl_lightning.core.messages import FROZEN, MODEL, Change, Job, Key, Reply, Upload, sent_copy
from fl_lightning.core.method import Method, holds_uploads
from fl_lightning.executors.sums import Sums, Term


def terms_of(job: Job, upload: Upload, *, with_change: bool = True) -> dict[Key, Term]:
    """What the upload adds to the cohort's sums."""
    terms: dict[Key, Term] = {}
    for method, reply in upload.replies.items():
        terms |= {(method, name): (value, 1.0) for name, value in reply.summed.items()}
    if (change := upload.change) and with_change:
        terms[MODEL, "update"] = change.update, job.aggregation_weight * _update_scale(upload)
        terms[MODEL, "statistics"] = change.statistics, job.statistics_weight
        terms |= {(FROZEN, name): (value, job.statistics_weight) for name, value in change.frozen.items()}
    return terms


def _update_scale(upload: Upload) -> float:
    return math.prod(reply.update_scale for reply in upload.replies.values())


class Collector:
    def __init__(self, methods: Sequence[Method], cohort: int, device: torch.device) -> None:
        self.sums = Sums(cohort, device)
        self._keeps_changes_whole = any(map(holds_uploads, methods))

    def add(self, job: Job, upload: Upload) -> Upload:
        """Add what can be summed to the sums, and return the rest."""
        if job.masking:
            return self._add_masked(upload)
        replies, sizes, whole = {}, dict[str, int](), None
        for method, reply in upload.replies.items():
            sizes |= {f"{method}/{name}": size for name, size in reply.sizes().items()}
            replies[method] = Reply(individual=sent_copy(reply.individual))
        is_sound = not any(value.isnan().any() for reply in replies.values() for value in reply.individual.values())
        if (change := upload.change) and self._keeps_changes_whole:
            update = _update_scale(upload) * change.update
            whole = Change(update.cpu(), change.statistics.cpu(), sent_copy(change.frozen))
            is_sound &= all(part.isfinite().all() for part in (whole.update, whole.statistics, *whole.frozen.values()))
        terms = terms_of(job, upload, with_change=not self._keeps_changes_whole)
        precise = {(method, name) for method, reply in upload.replies.items() for name in reply.precise}
        accepted = upload.accepted and is_sound and self.sums.add(terms, precise)
        return replace(upload, change=whole, replies=replies, reply_bytes=sizes, accepted=accepted)

    def _add_masked(self, upload: Upload) -> Upload:
        """As without masks, metrics do not count as traffic."""
        change_bytes, reply_bytes = 0, {}
        for term in upload.masked:
            assert term.words is not None
            self.sums.add_masked(term)
            if term.owner in (MODEL, FROZEN):
                change_bytes += term.words.nbytes
            elif term.owner in upload.replies:
                reply_bytes[f"{term.owner}/{term.name}"] = term.words.nbytes
        names = [replace(term, words=None) for term in upload.masked]
        return replace(upload, masked=names, change_bytes=change_bytes, reply_bytes=reply_bytes)
