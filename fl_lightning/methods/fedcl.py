"""FedCL: Wang, Guo and Jia, "Federated Multi-Phase Curriculum Learning", arXiv 2211.07248."""

import logging
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_callbacks.maths.curriculum import curriculum_loss, difficulty, fit_mixture, sample_mixture
from fl_lightning.authoring import (
    CLASSIFIER,
    SHARED_HEAD,
    Client,
    Display,
    Message,
    Method,
    Reply,
    Server,
    Step,
    UserError,
    check_count,
    check_range,
    labels_of,
)
from fl_lightning.methods import roles
from fl_lightning.methods.generators import (
    GENERATED_BATCH,
    FeatureGenerator,
    class_weights,
    classify,
    distillation_loss,
    generate,
    head_of,
)
from fl_lightning.methods.method_plots import draw_difficulty, draw_frozen
from fl_lightning.methods.phases import Phases, quantiles

log = logging.getLogger("fl_lightning")
POOL_POINTS = 256  # evenly spaced quantiles stand for the pool on the way down
MAX_FROZEN_TEACHERS = 64
IDLE, TRAINED, FROZEN = range(3)


@dataclass
class FedCL(Method):
    """Combines a curriculum loss, a feature generator, and phases in which clients with easy data are frozen.

    Each client fits a Gaussian mixture to the difficulty of its samples. The server draws from all the mixtures, and
    these draws are the pool. In each phase, a client whose draws are mostly easy is frozen: it is not sampled, but its
    last model stays in the mean. Easy samples get up to e times the usual gradient, so tune the learning rate
    separately from FedAvg's. `train/loss` stays the module's loss.

    - Extra traffic: the generator and 256 quantiles of the pool down; the label counts, and three numbers for each
      component of the mixture, up.
    - State: the generator, and on disk each client's last model, both on the server.
    - Differences: the paper gives no thresholds, `v` or number of components, and has no KL term. The authors' code has
      that term, sends every sample's difficulty, and freezes no client.

    Args:
        curriculum: Whether `fl_callbacks.curriculum_loss` replaces the module's loss.
        generator: Whether the server learns to generate features from a label and a difficulty, for clients to train
            on. This needs a head that the clients share.
        freezing: Whether clients with easy data are frozen.
        lam: The curriculum loss's `lam`. By default it is 1, or 0.25 from 100 classes on.
        tau: The cross-entropy below which the curriculum loss counts a sample as easy. By default it is ln(classes).
        components: The components of a client's mixture. A client uses at most half as many as it has distinct
            difficulties.
        thresholds: For each phase, the quantile of the pool up to which a draw is easy.
        v: A client is frozen when more than this share of its draws is easy.
        phase_rounds: A phase ends after this many rounds at the latest, and all clients are then unfrozen.
        frozen_share: A phase also ends when this share of the clients is frozen.
        stop_after_phases: Whether the run ends with the last phase, instead of going on without freezing.
        alpha: The weight of the cross-entropy on generated features.
        decay: Multiplies `alpha`, `kl` and `generator_lr` after each round.
        generator_steps: The generator's training steps in each round.
        generator_lr: The learning rate of the generator's Adam.
        kl: The weight of FedGen's KL term. It is 0 in the paper, and 10 in the authors' code.
    """

    paper = "Wang et al., arXiv 2211.07248"
    display = Display(
        panels={
            "Phase": ["fedcl/phase"],
            "Frozen clients": ["fedcl/frozen"],
            "Difficulty against its threshold": ["fedcl/difficulty_median", "fedcl/threshold"],
        },
        plots=["fedcl_difficulty", "fedcl_frozen"],
    )
    needs = (CLASSIFIER,)
    order = roles.MIXING
    roles = (roles.GENERATES_FEATURES,)

    curriculum: bool = True
    generator: bool = True
    freezing: bool = True
    lam: float | None = None
    tau: float | None = None
    components: int = 3
    thresholds: tuple[float, ...] = (0.9, 0.7, 0.5, 0.3)
    v: float = 0.5
    phase_rounds: int = 3
    frozen_share: float = 1.0
    stop_after_phases: bool = False
    alpha: float = 10.0
    decay: float = 0.98
    generator_steps: int = 50
    generator_lr: float = 3e-4
    kl: float = 1.0

    def __post_init__(self) -> None:
        if (
            not all(0 < value < 1 for value in self.thresholds)
            or list(self.thresholds) != sorted(self.thresholds)[::-1]
        ):
            raise UserError(f"fedcl.thresholds must lie between 0 and 1 and never rise, not {self.thresholds}.")
        check_range("fedcl.lam", 1 if self.lam is None else self.lam, exclusive=True)
        check_range("fedcl.v", self.v, 0, 1)
        check_range("fedcl.frozen_share", self.frozen_share, 0, 1, exclusive=True)
        for name in ("components", "phase_rounds", "generator_steps"):
            check_count(f"fedcl.{name}", getattr(self, name))
        for name in ("alpha", "decay", "generator_lr", "kl"):
            check_range(f"fedcl.{name}", getattr(self, name))
        if self.generator:  # it learns from the clients' heads
            vars(self)["needs"] = (*self.needs, SHARED_HEAD)
        if self.freezing:
            vars(self)["roles"] = (*self.roles, roles.MIXES_MODELS)

    def loss(self, client: Client, step: Step) -> Tensor | None:
        term = None
        if self.curriculum:  # in place of the module's own loss
            term = curriculum_loss(step.logits, labels_of(step.batch), self.lam, self.tau) - step.loss
        if client.message:
            labels, scores = _draw(client.message["prior"], client.message["pool"], client.generator)
            synthetic = F.cross_entropy(classify(client, generate(client, labels, torch.randn, scores)), labels)
            fading = self.decay ** (client.round - 1)
            term = self.alpha * fading * synthetic + (0 if term is None else term)
            if self.kl:
                own_labels = labels_of(step.batch)
                scores = _draw_scores(client.message["pool"], len(own_labels), client.generator)
                generated = generate(client, own_labels, torch.randn, scores)
                term = term + self.kl * fading * distillation_loss(client, generated, step.logits)
        return term

    def reply(self, client: Client) -> Reply:
        scores = torch.cat(
            [difficulty(classify(client, x), labels, self.lam, self.tau) for x, labels in client.features()]
        )
        with client.as_sent():
            model = {"head": head_of(client)} if self.generator else {}
            model |= {"weights": client.weights(), "statistics": client.statistics()} if self.freezing else {}
        sent = {"mixture": fit_mixture(scores, self.components), "label_counts": client.label_counts()}
        return Reply(individual=sent | model, from_model=tuple(model))

    def setup(self, server: Server) -> None:
        thresholds = self.thresholds if self.freezing else ()
        self.state["phases"] = Phases(thresholds, self.v, self.phase_rounds, self.frozen_share, len(server.clients))
        self.state["counts"] = torch.zeros(len(server.sizes), server.head.out_features, device=server.device)
        self.state.update(mixtures={}, frozen_sums=None, quantiles=[], status={})
        if self.generator:
            generator = self.state["generator"] = FeatureGenerator(server.head, conditions=1)
            self.state["optimizer"] = torch.optim.Adam(
                generator.parameters(), self.generator_lr, weight_decay=0.01, fused=True
            )

    def select(self, server: Server, clients: list[int]) -> list[int]:
        unfrozen = [client for client in clients if client not in self.state["phases"].frozen]
        # Clients that return NaN can never freeze, and alone they would hold up the phase for good.
        return clients if server.left_out.issuperset(unfrozen) else unfrozen

    def broadcast(self, server: Server) -> Message:
        if not (self.generator and "pool" in self.state):
            return {}
        return {
            **self.state["generator"].as_message(),
            "prior": self.state["counts"].sum(0),
            "pool": self.state["pool"],
        }

    def aggregate(self, server: Server) -> None:
        """The frozen clients' last models join the mean."""
        frozen = sorted(self.state["phases"].frozen)
        if frozen and not any(visit.client in frozen for visit in server.visits):
            weights = server.base_weights([*frozen, *(visit.client for visit in server.visits)])
            share = sum(weights[client] for client in frozen)
            total, *sums = self.state["frozen_sums"]
            updates, current = (server.update, server.statistics_update), (server.weights(), server.statistics())
            for update, summed, value in zip(updates, sums, current, strict=True):
                update.lerp_((summed / total - value).to(update), share)

    def refine(self, server: Server) -> None:
        state, phases = self.state, self.state["phases"]
        status = state["status"][server.round] = torch.full((len(server.sizes),), IDLE, dtype=torch.uint8)
        status[sorted(phases.frozen)] = FROZEN
        for visit in server.visits:
            status[visit.client] = TRAINED
            state["mixtures"][visit.client], state["counts"][visit.client] = (
                visit.sent["mixture"],
                visit.sent["label_counts"],
            )
            if phases.running:
                server.keep(f"model-{visit.client}", [visit.sent["weights"], visit.sent["statistics"]])
                server.keep(f"head-{visit.client}", visit.sent.get("head"))
        draws = {
            client: sample_mixture(mixture, server.sizes[client])
            for client, mixture in sorted(state["mixtures"].items())
        }
        pool = torch.cat(list(draws.values())).sort().values
        state["pool"] = quantiles(pool, (torch.arange(POOL_POINTS) + 0.5) / POOL_POINTS).float()
        state["quantiles"].append(quantiles(pool, torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])).tolist())
        server.log("difficulty_median", state["quantiles"][-1][2])
        if self.generator:
            self._train_generator(server)
        self._freeze(server, draws, pool)

    def _train_generator(self, server: Server) -> None:
        generator, optimizer, counts = self.state["generator"], self.state["optimizer"], self.state["counts"]
        frozen = sorted(self.state["phases"].frozen)
        frozen = [frozen[index] for index in torch.randperm(len(frozen))[:MAX_FROZEN_TEACHERS]]
        heads = torch.stack(
            [visit.sent["head"] for visit in server.visits] + [server.recall(f"head-{c}") for c in frozen]
        )
        weights = class_weights(counts[[visit.client for visit in server.visits] + frozen])
        optimizer.param_groups[0]["lr"] = self.generator_lr * self.decay ** (server.round - 1)
        for _ in range(self.generator_steps):
            labels, scores = _draw(counts.sum(0), self.state["pool"], None)
            noise = torch.randn(GENERATED_BATCH, generator.noise_size)
            server.log("generator_loss", generator.learn(optimizer, heads, weights, noise, labels, scores))

    def _freeze(self, server: Server, draws: dict[int, Tensor], pool: Tensor) -> None:
        phases = self.state["phases"]
        server.log("phase", phases.index + 1)
        if not phases.running:
            server.log("frozen", 0)
            return
        outcome = phases.advance(draws, pool, server.left_out)
        server.log("threshold", outcome.threshold)
        server.log("frozen", outcome.frozen)
        for reason in ("share", "cap"):
            server.log(f"ended_by_{reason}", outcome.ended_by == reason)
        if outcome.ended_by:
            why = (
                f"{outcome.frozen} clients were frozen"
                if outcome.ended_by == "share"
                else f"it had run {self.phase_rounds} rounds"
            )
            log.info(f"FedCL's phase {phases.index} ended in round {server.round}: {why}.")
            self.state["frozen_sums"] = None
            if self.stop_after_phases and not phases.running:
                server.stop()
            return
        for client in outcome.newly_frozen:
            weight = server.plan.weight_of(client) if server.plan.weighting == "size" else 1
            terms = [weight, *(weight * part.double() for part in server.recall(f"model-{client}"))]
            self.state["frozen_sums"] = [
                a + b for a, b in zip(terms, self.state["frozen_sums"] or [0, 0, 0], strict=True)
            ]

    def finish(self, server: Server) -> None:
        if server.folder and self.state["quantiles"]:
            plots = server.folder / "figures"
            draw_difficulty(
                plots / "fedcl_difficulty.png", server.history, torch.tensor(self.state["quantiles"]).numpy()
            )
            idle = torch.zeros(len(server.sizes), dtype=torch.uint8)
            status = [self.state["status"].get(number, idle).cpu() for number in range(1, server.round + 1)]
            if self.freezing:
                draw_frozen(plots / "fedcl_frozen.png", server.history, torch.stack(status).numpy())


def _draw(prior: Tensor, pool: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    labels = torch.multinomial(prior.cpu(), GENERATED_BATCH, True, generator=generator)
    return labels.to(prior.device), _draw_scores(pool, GENERATED_BATCH, generator)


def _draw_scores(pool: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    return pool[torch.randint(len(pool), (count,), generator=generator)]
