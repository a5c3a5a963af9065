"""Refit: AFL's closed-form head on a backbone that another method has trained."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_callbacks.maths import analytic
from fl_lightning.authoring import (
    CLASSIFIER,
    OWN_FEATURES,
    PLAIN_HEAD,
    SHARED_HEAD,
    Client,
    Display,
    Method,
    Reply,
    Server,
    check_choice,
    check_count,
    check_range,
)
from fl_lightning.methods import roles
from fl_lightning.methods.least_squares import (
    CLASSIFIERS,
    MOMENTS,
    Classifier,
    client_sums,
    pooled_moments,
    require_bias,
)

FINAL_RIDGE = 1e-3


@dataclass
class Refit(Method):
    """After the last round, replaces the head by AFL's least-squares head on all clients' features.

    Stack it on another method. The saved model and the final metrics are those after the refit, but the checkpoint is
    not, so a run can be resumed with more rounds. The logits err towards too little confidence, so `test/loss` can rise
    as accuracy improves. It logs `refit/accuracy_before` and `refit/accuracy_after`, and the same for the loss.

    - Extra traffic: at each refit, the model down to all clients, and X'X and X'Y up. These reveal the features of a
      client that has few samples. All clients answer, whatever `client_dropout` is.

    Args:
        every: Also refit after every so many rounds, and train on from that head. Lower the learning rate then, since
            the head's weights are large.
        ridge: The ridge penalty, as a share of the features' mean eigenvalue. By default it is 0.001, or 0.01 with
            `every` or "lda".
        classifier: "least_squares", or "lda" for linear discriminant analysis, for which clients also send their label
            counts.
    """

    paper = "AFL's head (He et al.), on the trained backbone"
    display = Display(panels={"Accuracy before and after": ["refit/accuracy_before", "refit/accuracy_after"]})
    needs = (CLASSIFIER, PLAIN_HEAD, OWN_FEATURES, SHARED_HEAD)
    order = roles.LAST
    roles = (roles.FITS_LAST_HEAD,)

    every: int | None = None
    ridge: float | None = None
    classifier: Classifier = "least_squares"

    def __post_init__(self) -> None:
        check_count("refit.every", 1 if self.every is None else self.every)
        check_range("refit.ridge", 1 if self.ridge is None else self.ridge, exclusive=True)
        check_choice("refit.classifier", self.classifier, CLASSIFIERS)

    def setup(self, server: Server) -> None:
        if self.classifier == "lda":
            require_bias(server.head, self.name)

    def refine(self, server: Server) -> None:
        # A round in which no client answers has no `refine`, so the next one makes up for it.
        if self.every and server.round // self.every > self.state.get("round", 0) // self.every:
            self._refit(server)

    def conclude(self, server: Server) -> None:
        if self.state.get("round") != server.round:
            self._refit(server)

    def _refit(self, server: Server) -> None:
        self.state["round"] = server.round
        _log_metrics(server, "before")
        answers = server.survey()
        gram, cross = pooled_moments(answers.summed)
        head, cure = server.head, "raise refit.ridge."
        if self.classifier == "lda":
            counts, ridge = answers.summed["counts"], self.ridge or analytic.RIDGE
            analytic.write_head(head, *analytic.discriminant(gram, cross, counts, head, ridge, cure))
        else:
            ridge = self.ridge or (analytic.RIDGE if self.every else FINAL_RIDGE)
            weight = analytic.least_squares(gram, cross, head, ridge, cure)
            samples = sum(visit.samples for visit in answers.visits) - int(answers.summed.get("ignored", 0))
            scale = analytic.scale_from_moments(cross, weight, samples)
            analytic.write_head(head, weight * scale)
        _log_metrics(server, "after")

    def survey(self, client: Client) -> Reply:
        ignored = torch.zeros((), dtype=torch.float64)  # the samples that the sums leave out

        def batches() -> Iterator[tuple[Tensor, Tensor]]:
            for features, labels in client.features():
                ignored.add_(int((labels == analytic.IGNORED_LABEL).sum()))
                yield features, labels

        sums = client_sums(batches(), client.head, with_counts=self.classifier == "lda")
        if self.classifier != "lda" and (ignored or client.is_masked):  # masks cancel only if every client sends it
            sums["ignored"] = ignored
        return Reply(summed=sums, precise=MOMENTS)


def _log_metrics(server: Server, when: str) -> None:
    metrics = server.evaluate()
    for name in ("accuracy", "loss"):
        if f"test/{name}" in metrics:
            server.log(f"{name}_{when}", metrics[f"test/{name}"])
