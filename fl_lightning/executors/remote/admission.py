"""A site holds every job against its own experiment, so that the coordinator cannot ask for more than that."""

import re
from collections import defaultdict

from fl_lightning.core.global_model import Extras
from fl_lightning.core.messages import Job
from fl_lightning.core.method import uses
from fl_lightning.data.shard import hash_tensors
from fl_lightning.executors.masking import why_not_safe
from fl_lightning.executors.remote.agreement import Agreement, printable
from fl_lightning.executors.remote.checks import check_like, require
from fl_lightning.executors.remote.requests import Refused, Work
from fl_lightning.site.preparation import Prepared

# A round is trained once. It may be scored again once a method or callback has changed the final model.
MOST_JOBS_A_ROUND = {"train": 1, "survey": 10, "evaluate": 5, "export": 5}


class Admission:
    def __init__(self, agreement: Agreement, client: int, prepared: Prepared) -> None:
        self._agreement, self._client, self._prepared = agreement, client, prepared
        self._requires_grad = dict(prepared.working.start.requires_grad)
        self._answered: dict[tuple[str, int], set[str]] = defaultdict(set)  # hashes of jobs, by kind and round
        self._other_tensors = ""  # their hash
        self._cohorts: dict[tuple[object, ...], list[int]] = {}  # with which it has masked, by occasion

    def admit(self, work: Work) -> None:
        """Take the model that comes with the job, or refuse the job."""
        working = self._prepared.working
        start = working.start
        require(re.fullmatch("[0-9a-f]{32}", work.run), "the run's id has the wrong form")
        for version in (work.job.state, work.checkpointed):
            require(version is None or re.fullmatch("job[0-9]{1,18}", version), "a state's version has the wrong form")
        require(0 <= work.job.id < 10**18, "the job's id is out of range")
        self._check_job(work.job)
        self._check_masking(work.job)
        if work.extras:
            self._check_extras(work.extras)
        require((work.weights is None) == (work.statistics is None), "half of the model is missing")
        if work.weights is not None and work.statistics is not None:
            check_like(work.weights, start.weights.shape, start.weights.dtype, "the vector of weights")
            check_like(work.statistics, start.statistics.shape, start.statistics.dtype, "the vector of statistics")
            start.weights.copy_(work.weights)
            start.statistics.copy_(work.statistics)
        if work.extras:
            work.extras.apply_to(working)
            self._other_tensors = hash_tensors(start.others.values())

    def _check_job(self, job: Job) -> None:
        agreement, plan = self._agreement, self._prepared.working.plan
        methods = {method.name: method for method in agreement.methods}
        _agreed(job.client == self._client, "it is meant for another site")
        first = 1 if job.kind == "train" else 0
        _agreed(first <= job.round <= plan.rounds, f"it is for round {job.round}, and rounds is {plan.rounds}")
        factor, steps = agreement.lr_factor(max(job.round, 1)), None
        _agreed(job.lr_factor == factor, f"it multiplies the learning rate by {job.lr_factor}, and not by {factor}")
        if agreement.local_steps and job.kind != "survey":
            steps = agreement.local_steps(plan.names[self._client], max(job.round, 1))
        _agreed(job.local_steps == steps, f"it asks for {job.local_steps} local steps")
        for name in job.messages:
            _agreed(name in methods, f"it has a message for the method {printable(name)}")
        if job.kind == "survey":
            is_known = len(job.messages) == 1 and uses(methods[next(iter(job.messages))], "survey")
            _agreed(is_known, "it is a survey that none of the methods makes")
        _agreed(job.kind != "evaluate" or self._client in plan.held_out, "it asks for scores")

    def _check_masking(self, job: Job) -> None:
        plan = self._prepared.working.plan
        if not plan.masks_uploads or job.kind == "export":
            _agreed(job.masking is None, "it asks for masks")
            return
        if fault := why_not_safe(job, plan, self._agreement.methods):
            raise Refused("not agreed", fault)
        assert job.masking is not None
        # The difference of two cohorts' sums would be single sites' terms. A survey may be the same in any round.
        occasion = (job.kind, *job.messages) if job.kind == "survey" else (job.kind, job.round)
        cohort = sorted(job.masking.cohort)
        _agreed(self._cohorts.setdefault(occasion, cohort) == cohort, "the site has answered it in another cohort")

    def _check_extras(self, extras: Extras) -> None:
        others = self._prepared.working.start.others
        for _, name in extras.settings:
            _agreed(False, f"it sets the module's attribute {printable(name)}, as a callback on the coordinator may")
        _agreed(extras.requires_grad == self._requires_grad, "it freezes or unfreezes a parameter")
        _agreed(extras.bypassed in ([], list(self._prepared.head_only_layers)), "it skips layers of the model")
        if extras.embedding_head or extras.predicting_head:
            _agreed(any(uses(method, "survey") for method in self._agreement.methods), "it brings another head")
        require(extras.tensors.keys() <= others.keys(), "it has a tensor that the model does not have")
        for name, value in extras.tensors.items():
            check_like(value, others[name].shape, others[name].dtype, name)

    def count(self, work: Work) -> None:
        """A job that is repeated, as after a resume, gets the same answer. It tells nothing new, and counts once."""
        job, working = work.job, self._prepared.working
        tensors = [working.start.weights, working.start.statistics]
        tensors += [value for message in job.messages.values() for value in message.values()]
        for head in filter(None, (working.embedding_head, working.predicting_head)):
            tensors += [own for own in (head.projection, head.weight) if own is not None]
        names = {method: list(message) for method, message in job.messages.items()}
        digest = repr((hash_tensors(tensors), self._other_tensors, names, job.state, job.embedded))
        answered = self._answered[job.kind, job.round]
        if digest not in answered and len(answered) >= MOST_JOBS_A_ROUND[job.kind]:
            raise Refused("too often", f"it has had {len(answered)} other '{job.kind}' jobs in round {job.round}")
        answered.add(digest)


def _agreed(condition: bool, fault: str) -> None:
    if not condition:
        raise Refused("not agreed", fault)
