"""Simulated faulty clients, for benchmarks of the robust rules."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import ndtri
from torch import Tensor

from fl_lightning.authoring import (
    SHARED_HEAD,
    Client,
    Clients,
    Method,
    Plan,
    Server,
    Upload,
    UserError,
    check_choice,
    check_count,
    check_range,
    derive_seed,
    uses,
)
from fl_lightning.methods import roles
from fl_lightning.methods.robust.rule import by_coordinate, changes_of

log = logging.getLogger("fl_lightning")
HOOK_OF = {"label-flip": "simulate", "sign-flip": "transform_upload", "ipm": "revise_uploads", "alie": "revise_uploads"}
KINDS = tuple(HOOK_OF)
IPM_STRENGTH = 0.1


def alie_strength(cohort: int, faulty: int) -> float:
    """The z at which enough honest clients lie further from the mean than the faulty ones to hide them."""
    honest, supporters = cohort - faulty, max(cohort // 2 + 1 - faulty, 1)
    return float(ndtri(max(honest - supporters, 0.5) / honest))


@dataclass
class Faults(Method):
    """Makes some clients faulty, to test the robust rules. They are drawn once, from the seed.

    Buffers, and what a client reports about its data, stay honest. The column `faults/in_cohort` counts a round's
    faulty clients. "sign-flip", "ipm" and "alie" are refused with SCAFFOLD and FedDC, whose control variates would stay
    honest. "ipm" and "alie" are also refused with compression, FedDyn, FedGen, FedCL and FedFTG. They stop the run in a
    round that has a faulty client and too few honest ones to imitate: none for "ipm", or fewer than two for "alie".

    Args:
        kind: Under "label-flip", a faulty client trains on the label classes - 1 - y. Under "sign-flip" it negates its
            update. Under "ipm" it sends -strength * mu, and under "alie" mu - strength * sd, for the mean mu and the
            standard deviation sd of the round's honest updates.
        clients: How many of all clients are faulty. A cohort holds those of them that are sampled.
        strength: The strength of "ipm" or "alie". By default it is 0.1 for "ipm", and for "alie" the paper's z for the
            round's cohort.
    """

    paper = "Xie et al., UAI 2019 (IPM); Baruch et al., NeurIPS 2019 (ALIE)"
    order = roles.FAULTS

    kind: Literal["label-flip", "sign-flip", "ipm", "alie"] = "sign-flip"
    clients: int = 1
    strength: float | None = None

    def __post_init__(self) -> None:
        check_choice("faults.kind", self.kind, KINDS)
        check_count("faults.clients", self.clients, 0)
        check_range("faults.strength", self.strength or 0, -np.inf)
        if self.strength is not None and self.kind not in ("ipm", "alie"):
            raise UserError(f"faults.strength would have no effect on {self.kind}.")

    @property
    def idle_hooks(self) -> set[str]:
        """Only the kinds that collude make the server hold every update."""
        return set(HOOK_OF.values()) - {HOOK_OF[self.kind]}

    def conflict_with(self, other: Method) -> str | None:
        if roles.POOLS_DATA in other.roles:
            return "pooled training has no clients to be faulty"
        if uses(self, "revise_uploads") and uses(other, "compress"):
            return f"the updates that {self.kind} makes up are not compressed"
        if uses(self, "revise_uploads") and roles.GENERATES_FEATURES in other.roles and SHARED_HEAD in other.needs:
            return f"{self.kind} cannot falsify the heads from which the generator learns, so these would stay honest"
        return None

    def arrange(self, plan: Plan) -> Plan:
        with_data = plan.with_data
        if self.clients >= len(with_data):
            raise UserError(f"faults.clients is {self.clients}, which leaves none of {len(with_data)} clients honest.")
        order = np.random.default_rng(derive_seed(plan.seed, "faults")).permutation(with_data)
        self._faulty = set(order[: self.clients].tolist())
        return plan

    def simulate(self, plan: Plan, clients: Clients) -> Clients:
        if not self._faulty:
            return clients
        classes = 1 + max(int(clients.train[client].labels().max()) for client in plan.with_data)
        train = [replace(own, flipped=classes) if c in self._faulty else own for c, own in enumerate(clients.train)]
        return replace(clients, train=train)

    def setup(self, server: Server) -> None:
        names = ", ".join(server.plan.name_of(client) for client in sorted(self._faulty)[:20])
        log.info(f"Faulty clients ({self.kind}): {names or 'none'}{', ...' * (self.clients > 20)}.")

    def transform_upload(self, client: Client, upload: Upload) -> None:
        if self.kind == "sign-flip" and client.id in self._faulty and upload.change:
            upload.change.update = -upload.change.update

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        faulty = changes_of([upload for upload in uploads if upload.client in self._faulty])
        honest = [change.update for change in changes_of([own for own in uploads if own.client not in self._faulty])]
        if not faulty:
            return
        if len(honest) < (needed := 2 if self.kind == "alie" else 1):
            raise UserError(
                f"The fault {self.kind} is computed from at least {needed} of a round's honest updates, but round "
                f"{server.round} has {len(honest)}. Lower faults.clients, or raise clients_per_round."
            )
        made_up = by_coordinate(lambda rows: self._made_up(rows, len(faulty)), honest)
        for change in faulty:
            change.update.copy_(made_up)

    def _made_up(self, honest: Tensor, faulty: int) -> Tensor:
        if self.kind == "ipm":
            return -(IPM_STRENGTH if self.strength is None else self.strength) * honest.mean(0)
        strength = alie_strength(len(honest) + faulty, faulty) if self.strength is None else self.strength
        return honest.mean(0) - strength * honest.std(0)

    def refine(self, server: Server) -> None:
        server.log("in_cohort", sum(visit.client in self._faulty for visit in server.visits))
