"""Adding uploads up as they arrive, so that no process holds a model for each client."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fl_lightning.core.messages import FROZEN, MODEL, Change, Job, Key, Reply, Upload, sent_copy
from fl_lightning.core.method import Method, holds_uploads
from fl_lightning.executors.sums import Sums, Term


class Collector:
    def __init__(self, methods: Sequence[Method], cohort: int, device: torch.device) -> None:
        self.sums = Sums(cohort, device)
        self._keeps_changes_whole = any(map(holds_uploads, methods))

    def add(self, job: Job, upload: Upload) -> Upload:
        """Add what can be summed to the sums, and return the rest."""
        terms: dict[Key, Term] = {}
        replies, sizes, whole = {}, dict[str, int](), None
        for method, reply in upload.replies.items():
            terms |= {(method, name): (value, 1.0) for name, value in reply.summed.items()}
            sizes |= {f"{method}/{name}": size for name, size in reply.sizes().items()}
            replies[method] = Reply(individual=sent_copy(reply.individual))
        is_sound = not any(value.isnan().any() for reply in replies.values() for value in reply.individual.values())
        scale = math.prod(reply.update_scale for reply in upload.replies.values())
        if (change := upload.change) and self._keeps_changes_whole:
            whole = Change((scale * change.update).cpu(), change.statistics.cpu(), sent_copy(change.frozen))
            is_sound &= all(part.isfinite().all() for part in (whole.update, whole.statistics, *whole.frozen.values()))
        elif change:
            terms[MODEL, "update"] = change.update, job.aggregation_weight * scale
            terms[MODEL, "statistics"] = change.statistics, job.statistics_weight
            terms |= {(FROZEN, name): (value, job.statistics_weight) for name, value in change.frozen.items()}
        precise = {(method, name) for method, reply in upload.replies.items() for name in reply.precise}
        accepted = upload.accepted and is_sound and self.sums.add(terms, precise)
        return replace(upload, change=whole, replies=replies, reply_bytes=sizes, accepted=accepted)
