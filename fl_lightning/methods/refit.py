"""Refit: AFL's closed-form head on a backbone that another method has trained."""

from dataclasses import dataclass

from fl_callbacks._helpers.errors import check_count, check_range
from fl_callbacks.maths import analytic
from fl_lightning.core.client import Client
from fl_lightning.core.messages import Reply
from fl_lightning.core.method import CLASSIFIER, Method
from fl_lightning.core.server import Server
from fl_lightning.methods import roles
from fl_lightning.methods.least_squares import client_sums, pooled_moments


@dataclass
class Refit(Method):
    """Replaces the head by the least-squares one on all clients' features, after the last round.

    Args:
        every: Also refit after every so many rounds, and train on from that head.
        ridge: As a share of the features' mean eigenvalue.
    """

    paper = "AFL's head (He et al.), on the trained backbone"
    needs = (CLASSIFIER,)
    order = roles.LAST
    roles = (roles.FITS_LAST_HEAD,)

    every: int | None = None
    ridge: float = 1e-3

    def __post_init__(self) -> None:
        check_count("refit.every", 1 if self.every is None else self.every)
        check_range("refit.ridge", self.ridge, exclusive=True)

    def refine(self, server: Server) -> None:
        # A round in which no client answers has no `refine`, so the next one makes up for it.
        if self.every and server.round // self.every > self.state.get("round", 0) // self.every:
            self._refit(server)

    def conclude(self, server: Server) -> None:
        if self.state.get("round") != server.round:
            self._refit(server)

    def _refit(self, server: Server) -> None:
        self.state["round"] = server.round
        _log_figures(server, "before")
        answers = server.survey()
        gram, cross = pooled_moments(answers.summed)
        weight = analytic.solve_for_training(gram, cross, self.ridge)
        scale = analytic.scale_from_moments(cross, weight, sum(visit.samples for visit in answers.visits))
        analytic.write_head(server.head, weight * scale)
        _log_figures(server, "after")

    def survey(self, client: Client) -> Reply:
        return Reply(summed=client_sums(client.features(), client.head))


def _log_figures(server: Server, when: str) -> None:
    figures = server.evaluate()
    for name in ("accuracy", "loss"):
        if f"test/{name}" in figures:
            server.log(f"{name}_{when}", figures[f"test/{name}"])
