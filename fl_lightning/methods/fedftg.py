"""FedFTG: Zhang, Shen, Ding, Tao and Duan, CVPR 2022, as in the authors' code."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_common.isolation import differentiable_in_eval_mode
from fl_lightning.authoring import (
    AUTOMATIC_OPTIMISATION,
    CLASSIFIER,
    COPY,
    GLOBAL_MODEL,
    Client,
    Method,
    Probe,
    Reply,
    Server,
    UserError,
    check_count,
    check_range,
)
from fl_lightning.methods import roles
from fl_lightning.methods.generators import ImageGenerator, class_weights, diversity_loss, teachers_loss


def disagreement(student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
    return (weights * (student - teacher.detach()).abs().mean(1)).mean()


@dataclass
class FedFTG(Method):
    """The server generates images on which the global model and the clients' models disagree, and distils on them.

    The paper's headline result is `scaffold+fedftg`. Batches must be (image, label) pairs.

    - Extra traffic: the client's label counts up.
    - State: the generator, on the server. During a round, the server also holds every model of the cohort.
    - Differences: the teachers are weighted for each sample, and the global model's BatchNorm statistics stay fixed
      while it learns from them.

    Args:
        iterations: The batches of images that are generated in each round.
        student_steps: The global model's SGD steps on each batch.
        student_lr: The learning rate of those steps.
        generator_lr: The learning rate of the generator's Adam.
        decay: Multiplies both learning rates after each round.
    """

    paper = "Zhang et al., CVPR 2022"
    needs = (CLASSIFIER, COPY, AUTOMATIC_OPTIMISATION, GLOBAL_MODEL)
    order = roles.DISTILLING

    iterations: int = 10
    student_steps: int = 5
    student_lr: float = 0.1
    generator_lr: float = 0.01
    decay: float = 0.998

    def __post_init__(self) -> None:
        for name in ("student_lr", "generator_lr", "decay"):
            check_range(f"fedftg.{name}", getattr(self, name))
        check_count("fedftg.iterations", self.iterations, 0)
        check_count("fedftg.student_steps", self.student_steps, 0)

    def setup(self, server: Server) -> None:
        if not (isinstance(server.example, Sequence) and server.example[0].ndim == 4):
            raise UserError("FedFTG generates images, so it needs (image, label) pairs with images of shape (C, H, W).")
        self.state["generator"] = ImageGenerator(server.example[0].shape[1:], server.head.out_features).to(
            server.head.weight
        )

    def reply(self, client: Client) -> Reply:
        with client.as_sent():
            model = {"weights": client.weights(), "statistics": client.statistics()}
        return Reply(individual={"label_counts": client.label_counts(), **model}, from_model=tuple(model))

    def refine(self, server: Server) -> None:
        generator, student = self.state["generator"], server.probe
        teachers = [server.frozen_model(visit.sent["weights"], visit.sent["statistics"]) for visit in server.visits]
        counts = torch.stack([visit.sent["label_counts"] for visit in server.visits])
        weights, decay, size = class_weights(counts), self.decay ** (server.round - 1), max(2, server.plan.batch_size)
        adam = torch.optim.Adam(generator.parameters(), self.generator_lr * decay, fused=True)
        sgd = torch.optim.SGD(server.model.parameters(), self.student_lr * decay, weight_decay=1e-3)
        with ExitStack() as stack:
            for probe in (student, *teachers):  # synthetic images must not reach BatchNorm's statistics
                stack.enter_context(differentiable_in_eval_mode(probe.module))
            for _ in range(self.iterations):
                labels = torch.multinomial(counts.sum(0).float().cpu(), size, True).to(server.device)
                noise = torch.randn(size, generator.noise_size).to(server.head.weight)
                generator.train()
                for teacher, shares in zip(teachers, weights, strict=True):
                    images = generator(noise, labels)
                    logits = _logits(teacher, images, labels)
                    loss = teachers_loss(logits[None], labels, shares[None]) + diversity_loss(images, noise) / len(
                        teachers
                    )
                    adam.zero_grad()
                    loss = loss - disagreement(_logits(student, images, labels), logits, shares[labels])
                    loss.backward(inputs=list(generator.parameters()))
                    adam.step()
                with torch.no_grad():
                    images = generator.eval()(noise, labels)
                    opinions = torch.stack([_logits(teacher, images, labels).softmax(1) for teacher in teachers])
                    target = (weights[:, labels, None] * opinions).sum(0)
                for _ in range(self.student_steps):
                    loss = F.cross_entropy(_logits(student, images, labels), target) / target.shape[1]
                    sgd.zero_grad()
                    loss.backward()
                    sgd.step()
                    server.log("distillation_loss", float(loss.detach()))
        sgd.zero_grad()


def _logits(model: Probe, images: Tensor, labels: Tensor) -> Tensor:
    return model.activity([images, labels]).logits
