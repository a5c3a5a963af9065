"""What FedGen, FedCL and FedFTG share: generators, and the losses that train them against clients' models."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.authoring import Client, Message

GENERATED_BATCH = 32


def class_weights(counts: Tensor) -> Tensor:
    """Each client's share of each class, from counts of clients by classes."""
    return counts / counts.sum(0).clamp(min=1)


def teachers_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy under each teacher (teachers, batch, classes), weighted by its share of the sample's class."""
    losses = F.cross_entropy(logits.transpose(1, 2), labels.expand(len(logits), -1), reduction="none")
    return (weights[:, labels] * losses).mean(1).sum()


def diversity_loss(outputs: Tensor, noise: Tensor) -> Tensor:
    outputs = outputs.flatten(1)
    apart = torch.cdist(outputs, outputs, p=1) / outputs.shape[1]
    return torch.exp(-(apart * (noise[:, None] - noise).square().mean(2)).mean())


def head_of(client: Client) -> Tensor:
    """The head's weight, with its bias as a last column."""
    weight, bias = client.head.weight, client.head.bias
    return torch.cat([weight, (weight.new_zeros(len(weight)) if bias is None else bias)[:, None]], 1)


class FeatureGenerator(nn.Module):
    """From noise, a label and `conditions` more numbers to an input of the head."""

    def __init__(self, head: nn.Linear, conditions: int = 0) -> None:
        super().__init__()
        self.classes = head.out_features
        self.noise_size, hidden = (32, 256) if head.in_features <= 64 else (64, 512)
        self.layers: Any = nn.Sequential(
            nn.Linear(self.noise_size + self.classes + conditions, hidden),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Linear(hidden, head.in_features),
        ).to(head.weight)

    def forward(self, noise: Tensor, labels: Tensor, *conditions: Tensor) -> Tensor:
        features: Tensor = self.layers(_joined(noise, labels, self.classes, conditions))
        return features

    def learn(
        self, optimizer: Any, heads: Tensor, weights: Tensor, noise: Tensor, labels: Tensor, *conditions: Tensor
    ) -> float:
        """One step against frozen heads, stacked as `head_of` gives them."""
        noise, labels = noise.to(heads), labels.to(heads.device)
        features = self(noise, labels, *conditions)
        logits = torch.einsum("bf,tcf->tbc", features, heads[..., :-1]) + heads[:, None, :, -1]
        loss = teachers_loss(logits, labels, weights) + diversity_loss(features, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    @torch.no_grad()
    def as_message(self) -> Message:
        """The generator in eval mode as two affine maps, for `generate`."""
        first, norm, _, last = self.layers
        weight, bias = nn.utils.fusion.fuse_linear_bn_weights(
            first.weight,
            first.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        return {"hidden_weight": weight, "hidden_bias": bias, "output_weight": last.weight, "output_bias": last.bias}


def generate(client: Client, labels: Tensor, draw: Any, *conditions: Tensor) -> Tensor:
    """Features from the generator in the client's message. `draw` is torch.rand or torch.randn."""
    message, classes = client.message, client.head.out_features
    size = message["hidden_weight"].shape[1] - classes - len(conditions)
    noise = draw(len(labels), size, generator=client.generator).to(message["hidden_weight"])
    hidden = F.linear(_joined(noise, labels, classes, conditions), message["hidden_weight"], message["hidden_bias"])
    return F.linear(hidden.relu(), message["output_weight"], message["output_bias"])


def _joined(noise: Tensor, labels: Tensor, classes: int, conditions: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [noise, F.one_hot(labels, classes).to(noise), *(part.to(noise)[:, None] for part in conditions)], 1
    )


def classify(client: Client, features: Tensor) -> Tensor:
    return F.linear(features, client.head.weight, client.head.bias)


def distillation_loss(client: Client, generated: Tensor, logits: Tensor) -> Tensor:
    """FedGen's KL term: a sample should be classified as the features that were generated for its label are."""
    with torch.no_grad():
        target = classify(client, generated).softmax(1)
    return F.kl_div(F.log_softmax(logits, 1), target, reduction="batchmean")


class ImageGenerator(nn.Module):
    """FedFTG's generator of images of a given (channels, height, width)."""

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        self.shape, self.classes, self.noise_size = tuple(shape), classes, 256 if classes >= 100 else 100
        self.start = (64, -(-shape[1] // 4), -(-shape[2] // 4))
        self.from_noise, self.from_label = (
            nn.Linear(size, 64 * self.start[1] * self.start[2]) for size in (self.noise_size, classes)
        )
        stages = [
            (nn.Upsample(scale_factor=2), nn.Conv2d(128, width, 3, padding=1), nn.BatchNorm2d(width), nn.LeakyReLU(0.2))
            for width in (128, 64)
        ]
        self.layers = nn.Sequential(
            nn.BatchNorm2d(128), *stages[0], *stages[1],
            nn.Conv2d(64, shape[0], 3, padding=1), nn.Tanh(), nn.BatchNorm2d(shape[0], affine=False),
        )  # fmt: skip

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        parts = (self.from_noise(noise), self.from_label(F.one_hot(labels, self.classes).to(noise)))
        images: Tensor = self.layers(torch.cat([part.view(-1, *self.start) for part in parts], 1))
        return images[:, :, : self.shape[1], : self.shape[2]].contiguous()
