"""DP-FedAvg: McMahan, Ramage, Talwar and Zhang, ICLR 2018; with the adaptive clip of Andrew et al., NeurIPS 2021."""

import logging
import math
from dataclasses import dataclass, field

import torch

from fl_common.isolation import norm_layers
from fl_lightning.authoring import Client, Display, Message, Method, Plan, Server, Upload, UserError, check_range
from fl_lightning.methods import roles
from fl_lightning.methods.privacy import accounting
from fl_lightning.methods.privacy.private_plan import private_plan

log = logging.getLogger("fl_lightning")
ROUNDING_MARGIN = 1 - 1e-6  # so that rounding to float32 leaves no update longer than the clip
COUNT_NOISE = 1 / 20  # of the expected cohort
USUAL_DELTA = 1e-5


def default_delta(clients: int) -> float:
    """At 1 / clients, publishing one client whole would keep the promise."""
    digits = len(str(clients))
    return min(USUAL_DELTA, 1 / 10**digits)


def update_noise(noise: float, cohort: int) -> float:
    """The multiplier for the updates, such that they and the noised count together cost what `noise` would."""
    return (noise**-2 - (2 * COUNT_NOISE * cohort) ** -2) ** -0.5 if noise else 0.0


@dataclass
class _Budget:
    """The rounds that epsilon was shared out over. A resume with others is refused as the checkpoint is loaded."""

    rounds: int

    def state_dict(self) -> dict[str, int]:
        return {"rounds": self.rounds}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["rounds"] != self.rounds:
            raise UserError(
                f"DP has spread its epsilon over {state['rounds']} rounds. Resume with that number of rounds."
            )


@dataclass
class DP(Method):
    """DP-FedAvg: differential privacy for all of one client's data. It needs the extra `[privacy]`.

    Each of N clients joins a round in secret, with the probability q = `clients_per_round` / N. It clips its update.
    The server, which is trusted, adds Gaussian noise to the sum and divides by qN. The run withholds whatever the
    guarantee does not cover, such as the clients' losses and scores.

    BatchNorm's statistics must be frozen or local. Methods whose clients remember earlier rounds, such as FedBN, FedPer
    and TopK with feedback, are allowed only if all clients train in every round.

    Args:
        clip: The largest L2 norm of an update. With `adaptive`, it is that of the first round.
        epsilon: The budget, which is spent by the last round. Such a run cannot be resumed with another number of
            rounds. Give either this or `noise_multiplier`.
        noise_multiplier: The standard deviation of the noise on the sum, as a multiple of `clip`. Below 0.01, epsilon
            counts as infinite.
        delta: The delta of the guarantee. By default it is 1e-5, or from 100,000 clients on the next power of ten below
            1 / N.
        key: Makes the noise and the cohorts repeatable. By default the operating system draws it. It is never stored in
            the run's folder or logged. Use a long random one, and keep it secret.
        adaptive: Whether the clip follows a quantile of the updates' norms (Andrew et al., 2021). `clients_per_round`
            must then be above ten times the noise multiplier.
        quantile: The quantile that the adaptive clip follows.
        clip_lr: The rate at which the adaptive clip moves.
    """

    paper = "McMahan et al., ICLR 2018; Andrew et al., NeurIPS 2021"
    display = Display(panels={"Epsilon spent": ["dp/epsilon"], "Clipping norm": ["dp/clip"]})
    order = roles.PRIVACY
    roles = (roles.PROMISES_PRIVACY,)
    weighting = "uniform"
    secrets = ("key",)
    suits_privacy = True

    clip: float = 1.0
    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None
    key: int | str | None = field(default=None, repr=False)
    adaptive: bool = False
    quantile: float = 0.5
    clip_lr: float = 0.2

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise UserError("DP needs dp.epsilon or dp.noise_multiplier, and only one of them.")
        check_range("dp.clip", self.clip, exclusive=True)
        check_range("dp.epsilon", 1 if self.epsilon is None else self.epsilon, 0, 1000, exclusive=True)
        check_range("dp.noise_multiplier", self.noise_multiplier or 0)
        check_range("dp.delta", USUAL_DELTA if self.delta is None else self.delta, 1e-12, 0.5)
        check_range("dp.quantile", self.quantile, 0, 1)
        check_range("dp.clip_lr", self.clip_lr)
        accounting.library()

    def arrange(self, plan: Plan) -> Plan:
        return private_plan(plan, type(self).__name__)

    def setup(self, server: Server) -> None:
        plan = server.plan
        _refuse_averaged_statistics(server)
        self._rate = plan.clients_per_round / len(plan.clients)
        self._delta = self.delta or default_delta(len(plan.clients))
        noise = self.noise_multiplier
        if noise is None:
            noise = accounting.noise_for(self.epsilon or 0, self._rate, plan.rounds, self._delta)
        if self.adaptive and noise >= 2 * COUNT_NOISE * plan.clients_per_round:
            raise UserError(
                f"DP's adaptive clip needs a cohort above ten times the noise multiplier, which is {noise:.3g}, but "
                f"clients_per_round is {plan.clients_per_round}. Raise it, or turn dp.adaptive off."
            )
        if self._delta >= 1 / len(plan.clients):
            log.warning(
                f"dp.delta={self.delta:g} would allow all of one client's data to be published. Set it well below 1 / "
                "(number of clients)."
            )
        self._noise, self._secret, self.state["clip"] = noise, server.secret(self.key, noise), self.clip
        if self.epsilon is not None:
            self.state["budget"] = _Budget(plan.rounds)

    def broadcast(self, server: Server) -> Message:
        return {"clip": torch.tensor(self.state["clip"], dtype=torch.float64)} if self.adaptive else {}

    def draw_cohort(self, server: Server, clients: list[int]) -> list[int]:
        draws = self._secret.uniform(len(server.plan.clients), "cohort", server.round).tolist()
        return [client for client in clients if draws[client] < self._rate]

    def transform_upload(self, client: Client, upload: Upload) -> None:
        change = upload.change
        assert change is not None
        if change.frozen or change.statistics.any():
            what = next(iter(change.frozen), "a buffer")
            raise UserError(f"DP protects only trainable parameters, but training has changed {what}. Keep it fixed.")
        clip, length = float(client.message.get("clip", self.clip)), float(change.update.double().norm())
        if length > clip * ROUNDING_MARGIN:
            change.update = change.update * (clip * ROUNDING_MARGIN / length)
        if self.adaptive:
            vote = torch.tensor(0.5 if length <= clip else -0.5, dtype=torch.float64)
            upload.replies[self.name].summed["unclipped"] = vote

    def aggregate(self, server: Server) -> None:
        clip, noise, cohort = self.state["clip"], self._noise, server.plan.clients_per_round
        deviation = (update_noise(noise, cohort) if self.adaptive else noise) * clip / cohort
        if deviation:
            draws = self._secret.normal(len(server.update), "noise", server.round)
            server.update.add_((deviation * draws).to(server.update))
        server.log("epsilon", self._spent(server.round))
        server.log("clip", clip)
        if self.adaptive:
            count_noise = COUNT_NOISE * cohort * float(self._secret.normal(1, "count", server.round)) if noise else 0
            share = 0.5 + (float(server.summed.get("unclipped", 0)) + count_noise) / cohort
            self.state["clip"] = clip * math.exp(-self.clip_lr * (share - self.quantile))

    def _spent(self, rounds: int) -> float:
        return accounting.epsilon_of(self._noise, self._rate, rounds, self._delta)

    def finish(self, server: Server) -> None:
        epsilon, noise = self._spent(server.round), self._noise
        server.summarise(epsilon=epsilon if math.isfinite(epsilon) else None, delta=self._delta, noise_multiplier=noise)
        log.info(
            f"DP has spent epsilon {epsilon:.3g} at delta {self._delta:g}, with a noise multiplier of {noise:.3g}."
        )


def _refuse_averaged_statistics(server: Server) -> None:
    model = server.model
    adapting = {layer for layer in norm_layers(model) if layer.training}
    for name, layer in model.named_modules() if server.plan.batchnorm == "average" else ():
        if layer in adapting and f"{name}.running_mean" not in server.local_names:
            raise UserError(
                f"DP does not cover the averaged BatchNorm statistics of {name!r}. "
                'Give batchnorm="frozen" (--batchnorm frozen), keep them local with FedBN, or use GroupNorm.'
            )
