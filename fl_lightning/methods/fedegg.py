"""FedEGG: Zhai, Gao, Zou, Ye, Chen, Ma and Jiang, "Federated Learning with Explicit Global Guidance"."""

import logging
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch.utils.data import Dataset

from fl_callbacks.maths.guidance import Guide, log_similarity, mean_feature, threshold
from fl_common.capture import LOOSE_TOLERANCE, TOLERANCE, NotCapturable
from fl_lightning.authoring import (
    FEATURES,
    OWN_FEATURES,
    SCORES,
    Client,
    Display,
    Method,
    Plan,
    Reply,
    Server,
    Shard,
    UserError,
    check_choice,
    check_count,
    check_range,
)
from fl_lightning.methods import roles
from fl_lightning.methods.method_plots import draw_gate

log = logging.getLogger("fl_lightning")
NO_LOSS = "FedEGG's gate needs the clients' loss, and a client's training_step gave none."


def _for_a_mean(client: Client, name: str, value: float) -> Reply:
    """Masked uploads can only be summed, and those of asynchronous rounds cannot."""
    entry = torch.tensor(value, dtype=torch.float64)
    return Reply(summed={name: entry}) if client.is_masked else Reply(individual={name: entry})


def _mean_of(answers: Any, name: str) -> float:
    if name in answers.summed:
        return float(answers.summed[name]) / len(answers.visits)
    return math.fsum(float(visit.sent[name]) for visit in answers.visits) / len(answers.visits)


@dataclass
class FedEGG(Method):
    """After aggregation, the server trains the model on an easy guiding task that is made from public data.

    It guides in the rounds in which log2(clients' loss / guiding loss) is below a threshold; this test is called the
    gate. Guiding is SGD at the clients' learning rate. While the gate is shut, the run is exactly that of the other
    methods. The backbone must not be frozen. With DP, give `until`, `offline` or `tau`; with `tau`, ln(classes) then
    stands for the clients' loss.

    FedDyn and FedDC learn to cancel a steady push, so guidance is weak under them at a small `alpha`. Server momentum
    amplifies the clients' updates, but not the guidance.

    - Extra traffic: one number up; and before round 1, a mean feature down and one number up.
    - State: a linear head for the guiding task, on the server.
    - Differences: the paper leaves BatchNorm open. Here guiding runs in eval mode, so the statistics do not change.

    Args:
        dataset: The guiding data, in the clients' format. Its classes need not be theirs. On the command line,
            `--guide-data` chooses it.
        tau: A fixed threshold. By default it is rho * s + iota, where s is the clients' mean log2 cosine similarity
            between their mean feature and the guiding data's.
        rho: The scale of the computed threshold.
        iota: The offset of the computed threshold.
        beta: The weight of the past in the running mean of the clients' loss, which starts at the first round's mean.
        epochs: The passes over the guiding data in a guided round.
        steps: The batches in a guided round, instead of `epochs`.
        batch_size: The batch size of guiding.
        offline: Whether to guide once before round 1, and never again.
        until: Guide in every round up to this one, without the gate. The clients then send nothing extra.
        client_loss: "trained" is the loss of a client's trained model on its data, as in the paper's Eq. 4. "running"
            is the mean over the steps of its last epoch, which costs no further pass but includes steps from before it
            has adapted. Under manual optimisation, the gate needs "running".
        client_samples: A client measures its loss and its mean feature on a fixed sample of this size. By default it
            uses all its data.
        guiding_samples: The guiding loss and mean feature are measured on a fixed sample of this size, which the
            workers share. With None, rank 0 alone measures them on all the guiding data.
    """

    paper = "Zhai et al., Federated Learning with Explicit Global Guidance"
    display = Display(
        panels={"Loss ratio against its threshold": ["fedegg/loss_ratio", "fedegg/tau"], "Guided": ["fedegg/guided"]},
        plots=["fedegg_gate"],
    )
    needs = (FEATURES, OWN_FEATURES)
    order = roles.GUIDING
    suits_privacy = True  # see `arrange`

    dataset: Dataset[Any] | None
    _: KW_ONLY
    tau: float | None = None
    rho: float = 2.0
    iota: float = -0.5
    beta: float = 0.9
    epochs: int = 1
    steps: int | None = None
    batch_size: int = 64
    offline: bool = False
    until: int | None = None
    client_loss: Literal["trained", "running"] = "trained"
    client_samples: int | None = None
    guiding_samples: int | None = 2048

    def __post_init__(self) -> None:
        if self.dataset is not None and not len(Shard.of(self.dataset, "The guiding data")):
            raise UserError("The guiding data is empty.")
        if self.tau is not None and math.isnan(self.tau):
            raise UserError("fedegg.tau must be a number, not NaN.")
        check_range("fedegg.rho", self.rho, -math.inf)
        check_range("fedegg.iota", self.iota, -math.inf)
        check_range("fedegg.beta", self.beta, 0, 1)
        check_count("fedegg.epochs", self.epochs, 0)
        check_count("fedegg.steps", self.steps or 0, 0)
        check_count("fedegg.until", self.until or 0, 0)
        if self.until is not None and (self.offline or self.tau is not None):
            raise UserError(
                "fedegg.until fixes the guided rounds, so it cannot be combined with fedegg.tau or fedegg.offline."
            )
        check_count("fedegg.batch_size", self.batch_size)
        check_choice("fedegg.client_loss", self.client_loss, ("trained", "running"))
        check_count("fedegg.client_samples", 1 if self.client_samples is None else self.client_samples)
        check_count("fedegg.guiding_samples", 1 if self.guiding_samples is None else self.guiding_samples)

    def arrange(self, plan: Plan) -> Plan:
        self._is_private = not plan.publication.allows("fact", SCORES)
        if self._is_private and self.tau is None and self.until is None and not self.offline:
            raise UserError(
                "FedEGG computes its threshold from the clients' features, which the privacy guarantee of "
                f"{plan.publication.private_method} does not cover. Give fedegg.until or a fixed fedegg.tau."
            )
        return plan

    @property
    def _asks_for_loss(self) -> bool:
        return not (self.offline or self._is_private) and self.until is None

    def setup(self, server: Server) -> None:
        if {p for p in server.model.parameters() if p.requires_grad} <= set(server.head.parameters()):
            raise UserError(
                "FedEGG guides the layers before the head, and this model trains none. Unfreeze the backbone."
            )
        if server.plan.masks_uploads and self.client_loss == "running" and self._asks_for_loss:
            raise UserError(
                "SecureAggregation hides the running loss that FedEGG's gate would read. Give fedegg.until."
            )
        if self.client_loss == "trained" and not server.model.automatic_optimization and self._asks_for_loss:
            raise UserError(
                "FedEGG cannot measure the trained model's loss under manual optimisation, since training_step would "
                'train it further. Set fedegg.client_loss to "running".'
            )
        if self._is_private and self.tau is not None and not self.offline:
            log.info("The clients' loss is private, so FedEGG's gate uses ln(classes), the loss of a uniform guess.")
        labels = Shard.of(self.dataset, "The guiding data", server.plan.collate).labels()
        batches = server.batches(self.dataset, self.batch_size)
        shared = server.share(self.dataset, self.guiding_samples) if self.guiding_samples and not self.offline else None
        self.state["guide"] = Guide(server.probe, batches, labels, server.autocast, shared)
        if server.plan.compile and server.plan.rounds:
            tolerance = TOLERANCE if server.plan.precision == "32-true" else LOOSE_TOLERANCE
            try:
                self.state["guide"].capture(server.lr or 1e-3, tolerance)
            except NotCapturable as reason:
                log.warning(f"FedEGG's guiding step runs eagerly, since {reason}.")

    def start(self, server: Server) -> None:
        guide = self.state["guide"]
        if self.offline:
            guide.train(server.lr, self.epochs, self.steps)
            return
        guide.measure()
        guide.gate.tau = self.tau
        if self.tau is None and self.until is None:
            answers = server.survey({"feature": guide.mean_feature()})
            guide.gate.tau = threshold([_mean_of(answers, "log_similarity")], self.rho, self.iota)

    def survey(self, client: Client) -> Reply:
        value = log_similarity(mean_feature(client.features(self.client_samples)), client.message["feature"])
        return _for_a_mean(client, "log_similarity", value)

    def reply(self, client: Client) -> Reply | None:
        if not self._asks_for_loss or self.client_loss == "running":
            return None
        if (loss := client.task_loss(self.client_samples)) is None:
            raise UserError(NO_LOSS)
        # An infinite loss would shut the gate for good. As NaN it has the client left out, like any that diverges.
        return _for_a_mean(client, "loss", math.nan if math.isinf(loss) else loss)

    def refine(self, server: Server) -> None:
        if self.offline:
            return
        guide = self.state["guide"]
        if self.until is None:
            metrics = guide.consider(self._clients_loss(server), self.beta, server.lr, self.epochs, self.steps)
        else:
            if is_due := server.round <= self.until and bool(self.epochs if self.steps is None else self.steps):
                guide.train(server.lr, self.epochs, self.steps)
                guide.measure()
            metrics = {"guided": is_due, "guiding_loss": guide.gate.guiding_loss}
        for name, value in metrics.items():
            server.log(name, value)

    def _clients_loss(self, server: Server) -> float:
        if self._is_private:
            return math.log(max(server.head.out_features, 2))
        if self.client_loss == "trained":
            return _mean_of(server, "loss")
        losses = [visit.loss for visit in server.visits]
        if math.isnan(loss := math.fsum(losses) / len(losses)):
            raise UserError(NO_LOSS)
        return loss

    def finish(self, server: Server) -> None:
        if self.offline or not server.round:
            return
        if guided := int(sum(row.get("fedegg/guided", 0) for row in server.history)):
            log.info(f"FedEGG guided in {guided} of {server.round} rounds.")
        else:
            log.warning(
                f"FedEGG guided in 0 of {server.round} rounds, so it had no effect on this run. With a higher "
                "fedegg.tau, it guides more often."
            )
        if server.folder and self.until is None:
            draw_gate(server.folder / "figures" / "fedegg_gate.png", server.history)
