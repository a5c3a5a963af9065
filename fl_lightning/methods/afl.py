"""AFL: He et al., "A Single-Round Analytic Approach for Federated Learning with Pre-trained Models"."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fl_callbacks.maths import analytic
from fl_callbacks.maths.wide_head import WideHead
from fl_common.files import load_tree, save_tree
from fl_common.isolation import evaluating
from fl_lightning.authoring import (
    CLASSIFIER,
    GRAM_MAX_ROWS,
    LONE_FEATURES,
    OWN_FEATURES,
    PLAIN_HEAD,
    Client,
    Gram,
    Message,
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
from fl_lightning.methods import late_clients, roles
from fl_lightning.methods.least_squares import CLASSIFIERS, MOMENTS, client_sums, pooled_moments, require_bias
from fl_lightning.methods.privacy import accounting, private_head, private_lda
from fl_lightning.methods.privacy.private_plan import private_plan

MAX_WIDTH = 32_768
EXPANSION_ROWS = 64


@dataclass
class AFL(Method):
    """Fits the head by least squares on the features of a frozen backbone, in one exchange.

    The result is the solution on the pooled data, however that is partitioned. If the features are so nearly dependent
    that rounding would decide the head, the run is refused; standardise the inputs, or use a ridge. Least-squares
    outputs are not logits, so `test/loss` means little. If rounds follow, as in `afl+fedavg`, the head is scaled and
    training starts from it. This warm start is meant for a pretrained backbone.

    Without rounds, give the trainer `rounds=0`. On the command line, `--method afl` does that.

    - Extra traffic: X'X and X'Y up, once, for the features X and the one-hot labels Y. These reveal the features of a
      client that has few samples. A run that can take late clients adds a checksum of the features, and a warm start
      adds a second exchange to find the scale.
    - Differences: the server adds the clients' sums, which equals the paper's way of adding a ridge and removing it at
      the end.

    Args:
        width: If above 0, also fit a `WideHead` with this many random features, at most 32,768, and predict with it. A
            wide head cannot be combined with rounds, Refit, `epsilon` or late clients.
        stages: The names of the layers whose outputs the wide head reads, besides the head's input. By default they are
            the later blocks of a timm network.
        ridge: The ridge penalty, as a share of the mean eigenvalue. It applies to a wide head, a warm start, and the
            classifiers "ridge" and "lda".
        scale: Multiplies the head in a warm start. By default it is the factor with the lowest training cross-entropy.
        epsilon: Makes the head differentially private for each sample, with this epsilon. No rounds may follow, and the
            backbone must not have been trained on the clients' data.
        delta: The delta of that guarantee. It must be below one over the number of samples.
        key: Makes the private noise repeatable. By default the operating system draws it. Keep it secret.
        classifier: "least_squares" is the paper's, without a ridge. "ridge" adds one. "lda" is linear discriminant
            analysis, whose outputs are logits; without `epsilon`, it needs a head with a bias. The default is
            "least_squares", or "lda" with `epsilon`.
    """

    paper = "He et al., A Single-Round Analytic Approach for Federated Learning with Pre-trained Models"
    needs = (CLASSIFIER, PLAIN_HEAD, OWN_FEATURES)
    order = roles.FIRST
    secrets = ("key",)

    width: int = 0
    stages: tuple[str, ...] | None = None
    ridge: float = analytic.RIDGE
    scale: float | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    key: int | str | None = field(default=None, repr=False)
    classifier: Literal["least_squares", "ridge", "lda"] | None = None

    def __post_init__(self) -> None:
        check_count("afl.width", self.width, 0)
        check_range("afl.width", self.width, 0, MAX_WIDTH)
        check_range("afl.ridge", self.ridge, exclusive=True)
        check_range("afl.scale", 1 if self.scale is None else self.scale, exclusive=True)
        check_choice("afl.classifier", self.classifier or "lda", (*CLASSIFIERS, "ridge"))
        if self._is_lda and self.scale is not None:
            raise UserError("afl.scale would have no effect, since LDA's outputs are already logits.")
        if self.width:
            vars(self)["roles"] = (roles.FITS_LAST_HEAD,)
        if self.epsilon is None and self.key is not None:
            raise UserError("afl.key would have no effect without afl.epsilon.")
        if self.epsilon is not None:
            check_range("afl.epsilon", self.epsilon, exclusive=True)
            check_range("afl.delta", self.delta, 1e-12, 0.5)
            if self.width:
                raise UserError("AFL's wide head cannot be made private. Drop afl.width or afl.epsilon.")
            if self.classifier == "ridge":
                raise UserError(
                    "With afl.epsilon, the ridge follows from the noise. Set afl.classifier to least_squares or lda."
                )
            vars(self).update(roles=(roles.PROMISES_PRIVACY,), suits_privacy=True, needs=(*self.needs, LONE_FEATURES))
            self._noise = accounting.single_release_noise(self.epsilon, self.delta)

    @property
    def _is_lda(self) -> bool:
        return self.epsilon is not None if self.classifier is None else self.classifier == "lda"

    @property
    def _final_ridge(self) -> float:
        """Of a least-squares head that no rounds follow."""
        return self.ridge if self.classifier == "ridge" else 0.0

    def _leaves_a_solution(self, plan: Plan) -> bool:
        return self.epsilon is None and not (plan.rounds or self._is_lda)

    def arrange(self, plan: Plan) -> Plan:
        if self.width and plan.rounds:
            raise UserError(
                "AFL's wide head cannot be a warm start, since the rounds would train the model's usual head. Drop "
                "afl.width, or set rounds to 0."
            )
        if self.width and plan.samples > GRAM_MAX_ROWS:
            raise UserError(f"AFL's wide head takes at most {GRAM_MAX_ROWS:,} samples.")
        if self.epsilon is None:
            return plan
        if plan.rounds:
            raise UserError("afl.epsilon covers the head alone, and not the rounds after it. Set rounds to 0.")
        # A delta that shrank with the number of samples would publish that number.
        if self.delta * plan.samples >= 1:
            raise UserError(
                f"afl.delta={self.delta:g} would allow a sample to be published. It must be below 1 / (number of "
                "samples)."
            )
        return private_plan(plan, "Private AFL")

    def setup(self, server: Server) -> None:
        if self.epsilon is not None:
            self._secret = server.secret(self.key, self._noise)
        elif self._is_lda:
            require_bias(server.head, self.name)

    def start(self, server: Server) -> None:
        if self.epsilon is not None:
            self._fit_privately(server)
            server.log("epsilon", self.epsilon, prefix="dp")
            return
        wide = self._wide_head(server)
        server.embed(wide)
        # A client gets the seed; the layout of the stages is part of the architecture.
        question = {"sizes": torch.tensor(wide.sizes), "seed": torch.tensor(wide.seed)} if wide else {}
        wants_checksums = self._leaves_a_solution(server.plan) and not server.plan.masks_uploads
        if wants_checksums:
            question["send_checksum"] = torch.zeros(0)
        answers = server.survey(question, embedded=True)
        sums = answers.summed
        self._fit_own_head(server, sums)
        if wants_checksums:
            self.state["checksums"] = tuple(int(visit.sent["checksum"]) for visit in answers.visits)
        server.log("scale", self.state["scale"] or 1)
        if wide:
            wide.fit(sums["wide_gram"], self.ridge)
            self.state["wide_weight"] = wide.weight
            server.evaluate_with(wide)

    def _fit_privately(self, server: Server) -> None:
        if is_plain := all(info.is_repeatable for info in server.plan.clients):
            server.embed()

        def ask(question: Message) -> Message:
            return server.survey(question, embedded=is_plain).summed

        if self._is_lda:
            weight = private_lda.solve(ask, self._noise, self._secret)
        else:
            weight = private_head.solve(ask({}), self._noise, self._secret)
        analytic.write_head(server.head, weight)
        self.state["scale"] = None

    def _fit_own_head(self, server: Server, sums: Message) -> None:
        gram, cross = self.state["moments"] = pooled_moments(sums)
        head, cure = server.head, "raise afl.ridge."
        if self._is_lda:
            analytic.write_head(head, *analytic.discriminant(gram, cross, sums["counts"], head, self.ridge, cure))
            self.state["scale"] = 1.0
        elif server.plan.rounds:
            weight = analytic.least_squares(gram, cross, head, self.ridge, cure)
            self.state["scale"] = self._scale(server, weight)
            analytic.write_head(head, weight * self.state["scale"])
        else:
            if not self._final_ridge:
                cure = "set afl.classifier to ridge, which adds afl.ridge."
            analytic.write_head(head, analytic.least_squares(gram, cross, head, self._final_ridge, cure))
            self.state["scale"] = None

    def _wide_head(self, server: Server) -> WideHead | None:
        if not self.width:
            return None
        with torch.no_grad(), evaluating(server.model):
            return WideHead.for_model(server.probe, server.example, self.stages, self.width, server.plan.seed)

    def _scale(self, server: Server, weight: Tensor) -> float:
        return self.scale or analytic.best_scale(server.survey({"weight": weight}, embedded=True).summed["losses"])

    def survey(self, client: Client) -> Reply:
        if "weight" in client.message:
            losses = [analytic.losses_by_scale(x.double() @ client.message["weight"], y) for x, y in client.features()]
            return Reply(summed={"losses": torch.stack(losses).sum(0)})
        if self.epsilon is not None and self._is_lda:
            sums = private_lda.client_sums(client.lone_features(), client.message, client.head.out_features)
            return Reply(summed=dict(sums))
        if self.epsilon is not None:
            return Reply(summed=client_sums(map(private_head.of_length_one, client.lone_features()), client.head))
        summed = client_sums(client.features(), client.head, with_counts=self._is_lda)
        if self.width:
            classes = client.head.out_features
            rows = [torch.cat([self._expanded(client, x), F.one_hot(y, classes)], 1) for x, y in client.features()]
            summed["wide_gram"] = Gram(torch.cat(rows))
        reply = Reply(summed=summed, precise=MOMENTS)
        if "send_checksum" in client.message:
            own_features = ((x[:, -client.head.in_features :], y) for x, y in client.features())
            reply.individual["checksum"] = torch.tensor(analytic.checksum(own_features))
        return reply

    def _expanded(self, client: Client, features: Tensor) -> Tensor:
        if "_wide" not in vars(self):
            self._wide = WideHead("", [], client.message["sizes"].tolist(), self.width, int(client.message["seed"]))
        # In blocks of one shape, so that a sample's rounding does not depend on how many others its client has.
        blocks = F.pad(features, (0, 0, 0, -len(features) % EXPANSION_ROWS)).split(EXPANSION_ROWS)
        return torch.cat([self._wide.expand(block) for block in blocks])[: len(features)]

    def select(self, server: Server, clients: list[int]) -> list[int]:
        if self.state["scale"] is None:
            raise UserError(
                "This run finished as AFL without rounds, so its head is not scaled for training. Start a new run "
                "with rounds."
            )
        return clients

    def finish(self, server: Server) -> None:
        if self.epsilon is not None:
            server.summarise(epsilon=self.epsilon, delta=self.delta, noise_multiplier=self._noise)
        elif server.folder and self._leaves_a_solution(server.plan):
            eps, checksums = analytic.precision_of(server.head.weight), self.state.get("checksums", ())
            batching = server.eval_batch_size, any(client.prepares_batches for client in server.plan.clients)
            parts = (*self.state["moments"], eps, self._final_ridge, checksums, *batching)
            save_tree(server.folder / "analytic.safetensors", parts)
        if wide := self._wide_head(server):
            wide.weight = self.state["wide_weight"]
            wide.attach(server.model)
            if server.folder:
                wide.save(
                    server.folder / "wide_head.safetensors", strip_prefix=getattr(server.model, "export_prefix", "")
                )

    @staticmethod
    def load_solution(run: str | Path) -> analytic.Solution:
        """Load the clients' sums from the folder `run`, for `add_client` and `remove_client`.

        The run must have finished, without rounds, `epsilon` or "lda".
        """
        if not (file := Path(run) / "analytic.safetensors").exists():
            raise UserError(f"There is no {file}. Only AFL by least squares, without rounds or epsilon, leaves one.")
        return analytic.Solution(*load_tree(file))

    @staticmethod
    def add_client(
        module: nn.Module,
        solution: analytic.Solution,
        dataset: Dataset[Any] | DataLoader[Any],
        head: str | None = None,
        *,
        ridge: float | None = None,
    ) -> analytic.Solution:
        """Refit the head as if a client had been there from the start, and return the new solution.

        Args:
            module: The module, whose head is changed in place.
            solution: What `load_solution`, `add_client` or `remove_client` returned.
            dataset: The new client's training data. If the run used a `collate_fn`, give a DataLoader that has it.
            head: The name of the head. By default it is the Linear layer that gives the logits.
            ridge: Replaces the ridge that the solution was fitted with.
        """
        return late_clients.add(module, solution, Shard.of(dataset, "The late client's data"), head, ridge)

    @staticmethod
    def remove_client(
        module: nn.Module,
        solution: analytic.Solution,
        dataset: Dataset[Any] | DataLoader[Any],
        head: str | None = None,
        *,
        ridge: float | None = None,
    ) -> analytic.Solution:
        """Refit the head as if a client had never been there, and return the new solution.

        The run's folder is not changed, so it still holds that client's share of the sums.

        Args:
            module: The module, whose head is changed in place.
            solution: What `load_solution`, `add_client` or `remove_client` returned.
            dataset: The samples that the client joined with. Other samples are refused only if the sums show the
                mistake. If the run used a `collate_fn`, give a DataLoader that has it.
            head: The name of the head. By default it is the Linear layer that gives the logits.
            ridge: Replaces the ridge that the solution was fitted with.
        """
        return late_clients.remove(module, solution, Shard.of(dataset, "The withdrawing client's data"), head, ridge)
