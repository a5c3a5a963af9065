"""FedGen: Zhu, Hong and Zhou, ICML 2021, as in the authors' code."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.authoring import (
    CLASSIFIER,
    SHARED_HEAD,
    Client,
    Message,
    Method,
    Reply,
    Server,
    Step,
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


@dataclass
class FedGen(Method):
    """The server learns to generate features on which the clients' heads agree, and clients train on them.

    - Extra traffic: the generator down, and the client's label counts up.
    - State: the generator, on the server.
    - Differences: the teachers are weighted for each sample, the label counts are the true ones, the loss terms act on
      every step, and BatchNorm's statistics are averaged.

    Args:
        alpha: The weight of the cross-entropy on generated features.
        beta: The weight of the KL term, which draws a sample's prediction towards that for a generated feature of its
            class.
        decay: Multiplies `alpha`, `beta` and `generator_lr` after each round.
        generator_steps: The generator's training steps in each round.
        generator_lr: The learning rate of the generator's Adam.
    """

    paper = "Zhu et al., ICML 2021"
    needs = (CLASSIFIER, SHARED_HEAD)
    roles = (roles.GENERATES_FEATURES,)

    alpha: float = 10.0
    beta: float = 10.0
    decay: float = 0.98
    generator_steps: int = 50
    generator_lr: float = 3e-4

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "decay", "generator_lr"):
            check_range(f"fedgen.{name}", getattr(self, name))
        check_count("fedgen.generator_steps", self.generator_steps, 0)

    def setup(self, server: Server) -> None:
        generator = self.state["generator"] = FeatureGenerator(server.head)
        self.state["optimizer"] = torch.optim.Adam(
            generator.parameters(), self.generator_lr, weight_decay=0.01, fused=True
        )

    def broadcast(self, server: Server) -> Message:
        return self.state["generator"].as_message() | {"seen": self.state["seen"]} if "seen" in self.state else {}

    def loss(self, client: Client, step: Step) -> Tensor | None:
        if not client.message:
            return None
        alpha, beta = (
            value and max(1e-4, value * self.decay ** (client.round - 1)) for value in (self.alpha, self.beta)
        )
        drawn = torch.multinomial(
            client.message["seen"].float().cpu(), GENERATED_BATCH, True, generator=client.generator
        )
        drawn = drawn.to(client.device)
        synthetic = F.cross_entropy(classify(client, generate(client, drawn, torch.rand)), drawn)
        distilled = distillation_loss(client, generate(client, labels_of(step.batch), torch.rand), step.logits)
        return alpha * GENERATED_BATCH / client.batch_size * synthetic + beta * distilled

    def reply(self, client: Client) -> Reply:
        with client.as_sent():
            head = head_of(client)
        return Reply(individual={"label_counts": client.label_counts(), "head": head}, from_model=("head",))

    def refine(self, server: Server) -> None:
        generator, optimizer = self.state["generator"], self.state["optimizer"]
        heads, counts = (
            torch.stack([visit.sent[name] for visit in server.visits]) for name in ("head", "label_counts")
        )
        present = counts.sum(0) > 0
        self.state["seen"] = present | self.state.get("seen", present)
        optimizer.param_groups[0]["lr"] = self.generator_lr * self.decay ** (server.round - 1)
        for _ in range(self.generator_steps):
            labels = torch.multinomial(present.float().cpu(), GENERATED_BATCH, True)
            noise = torch.rand(GENERATED_BATCH, generator.noise_size)
            server.log("generator_loss", generator.learn(optimizer, heads, class_weights(counts), noise, labels))
