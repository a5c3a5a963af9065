"""Refit: AFL's closed-form head on a backbone that another method has trained."""

import logging
from dataclasses import dataclass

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

log = logging.getLogger("fl_lightning")
FINAL_RIDGE = 1e-3


@dataclass
class Refit(Method):
    """Replaces the head by the least-squares one on all clients' features, after the last round.

    Args:
        every: Also refit after every so many rounds, and train on from that head.
        ridge: As a share of the features' mean eigenvalue. By default 0.001, or 0.01 with `every`: SGD diverges
            from large weights on faint features. For LDA it is 0.01.
        classifier: "least_squares", or "lda" for linear discriminant analysis, which also takes the classes' counts.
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
        before, old_weight = _log_metrics(server, "before"), server.head.weight.detach().clone()
        answers = server.survey()
        gram, cross = pooled_moments(answers.summed)
        head, cure = server.head, "raise refit.ridge."
        if self.classifier == "lda":
            counts, ridge = answers.summed["counts"], self.ridge or analytic.RIDGE
            analytic.write_head(head, *analytic.discriminant(gram, cross, counts, head, ridge, cure))
        else:
            ridge = self.ridge or (analytic.RIDGE if self.every else FINAL_RIDGE)
            weight = analytic.least_squares(gram, cross, head, ridge, cure)
            scale = analytic.scale_from_moments(cross, weight, sum(visit.samples for visit in answers.visits))
            analytic.write_head(head, weight * scale)
        after = _log_metrics(server, "after")
        if before and after == before and not server.head.weight.allclose(old_weight):
            log.warning(
                "Refit has changed the head and no test metric. Does the module evaluate a copy, such as an EMA?"
            )

    def survey(self, client: Client) -> Reply:
        sums = client_sums(client.features(), client.head, with_counts=self.classifier == "lda")
        return Reply(summed=sums, precise=MOMENTS)


def _log_metrics(server: Server, when: str) -> dict[str, float]:
    metrics = server.evaluate()
    own = {name: metrics[f"test/{name}"] for name in ("accuracy", "loss") if f"test/{name}" in metrics}
    for name, value in own.items():
        server.log(f"{name}_{when}", value)
    return own
