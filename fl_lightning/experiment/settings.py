"""Every setting of an experiment. This module imports nothing heavy, so that --help is quick."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal


def about(default: Any, text: str, *, section: str | None = None) -> Any:
    return field(default=default, metadata={"help": text, "section": section})


@dataclass
class Settings:
    """The defaults are those of `fl-lightning train`."""

    method: str = about(
        "fedavg", "a name, names joined by + (scaffold+fedegg), or package.module:Class", section="method"
    )
    extra_methods: str | None = about(None, "built-in methods to stack on any --method that trains, as refit; or none")
    rounds: int = about(40, "rounds of training")
    clients_per_round: int | None = about(
        10, "clients sampled in a round; none for all, which `sites:` have by default"
    )
    local_epochs: int | None = about(1, "passes over its data that a client makes in a round")
    local_steps: int | None = about(None, "optimiser steps that a client takes in a round, instead of --local-epochs")
    local_state: Literal["keep", "reset"] | None = about(
        None, "keep or reset a client's optimisers, schedulers and counters between rounds (default: reset, or ask)"
    )
    batch_size: int = about(32, "the clients' batch size")
    eval_batch_size: int | None = about(None, "the batch size of evaluation (default: by the size of the images)")
    lr: float = about(0.02, "the clients' learning rate")
    momentum: float = about(0.0, "the clients' SGD momentum")
    weight_decay: float = about(0.0, "the clients' weight decay")
    gradient_clip_val: float | None = about(None, "clip the norm of the clients' gradients")
    accumulate_grad_batches: int = about(1, "batches whose gradients make one step of a client")
    lr_decay: float = about(1.0, "multiplies the learning rate after each round")
    lr_milestones: tuple[int, ...] = about((), "rounds after which --lr-gamma multiplies the learning rate, as 33,66")
    lr_gamma: float = about(0.1, "see --lr-milestones")
    weighting: Literal["size", "uniform"] = about("size", "a client's weight in the mean: size or uniform")
    batchnorm: Literal["average", "frozen"] = about("average", "running statistics: average or frozen")
    client_dropout: float = about(0.0, "the chance that a sampled client does not answer")
    seed: int = about(0, "seeds the split, the initial weights, the cohorts and all training")

    dataset: str | None = about(
        None,
        "cifar10, cifar100, tiny-imagenet, mnist, fashion-mnist, emnist, digits; the path of a folder, CSV, "
        "Parquet or .npz file, or archive, of images; or a LightningDataModule as package.module:Class",
        section="data",
    )
    data: str | None = about(
        None, "a dataset's folder, or one that holds datasets (default: $FL_LIGHTNING_DATA, else a cache)"
    )
    path_column: str = about("auto", "the column of a CSV or Parquet file that holds the images or their paths")
    label_column: str = about("auto", "the column of labels")
    client_column: str = about("auto", "the column that says whose an image is, or none")
    split_column: str = about("auto", "the column that marks rows as train, val or test, or none")
    classes: tuple[str, ...] = about((), "the classes in order, as cat,dog (default: the data's; not in a private run)")
    public_data: bool = about(False, "your data is public, so a private method may take classes and a holdout from it")
    image_size: int | None = about(32, "the side that images are resized to")
    resize: Literal["torch", "pillow"] = about("torch", "who resizes: torch on the device, or pillow as in torchvision")
    normalise: str = about(
        "model", "of pixels from 0 to 1: the model's own; or MEAN,STD, each once or for every channel; or 0.5 for both"
    )
    augment: bool = about(False, "shift and mirror training images at random")
    partition: str = about("dirichlet", "iid, dirichlet, shards, client (as the data says), or a saved partition.json")
    clients: int = about(100, "the number of clients")
    alpha: float = about(0.01, "of the Dirichlet partition; smaller is more skewed")
    min_size: int = about(1, "the fewest samples a client gets from the Dirichlet partition")
    dirichlet_cap: bool = about(False, "a client that has its even share gets no further class, as in NIID-Bench")
    shards_per_client: int = about(2, "of the shards partition")
    train_fraction: float = about(1.0, "the share of the training data to use")
    holdout: float = about(0.0, "evaluate on this share of the training data instead of the test set, for tuning")
    client_holdout: float = about(0.0, "set this share of each client's data aside, and score each client on its own")
    test_samples: int | None = about(None, "evaluate on this many test samples instead of all")

    model: str = about(
        "resnet18.a1_in1k", "a timm name, cnn, lenet5, cifar-cnn, mlp, or package.module:Class", section="model"
    )
    pretrained: bool = about(True, "load a timm model's weights from the hub")
    weights: str | None = about(None, "a local file of initial weights, instead of the hub's")
    freeze_backbone: bool = about(False, "train only the head")
    projection: int | None = about(None, "put MOON's projection of this width before the head")
    head: str | None = about(None, "the model's last layer (default: the Linear layer that gives the logits)")
    trim: bool = about(True, "skip convolution taps that only ever meet padding")

    guide_data: str = about(
        "tiny-imagenet",
        "tiny-imagenet, imagenet, imagenet-or-tiny (the first if --data has it), generated, fonts, or a dataset's path",
        section="FedEGG",
    )
    guide_level: Literal["low", "medium", "high"] = about("low", "task heterogeneity: low, medium or high")
    guide_source: str = about(
        "auto", "who picks the classes: auto (shipped if it fits, else text), llm, shipped, text, or a JSON file"
    )
    guide_classes: int | None = about(None, "the number of guiding classes (default: the paper's)")
    guide_images: int | None = about(32, "images of each class from a public set; none takes all")
    llm_model: str | None = about(None, "the LLM's name (default: $OPENAI_MODEL, else gpt-5.4-mini)")
    image_model: str | None = about(None, "the image model's name, for --guide-data generated")

    accelerator: str = about("auto", "auto, cpu or gpu", section="hardware")
    devices: int | Literal["auto"] = about("auto", "GPUs on each node, or else CPU workers (default: all)")
    workers_per_device: int = about(1, "processes that share a device")
    num_nodes: int = about(1, "machines, under torchrun or SLURM")
    compile: bool = about(False, "capture the training step: compiled on a CPU, a CUDA graph on a GPU")
    precision: str = about("32-true", "32-true or bf16-mixed")

    preset: str | None = about(None, "paper or laptop (default: laptop; in a recipe, paper on a GPU)", section="run")
    out: str | None = about(None, "the run's folder (default: a new one under runs/)")
    resume: bool = about(False, "go on from the checkpoint in --out, or start afresh if there is none")
    allow_changes: bool = about(False, "resume, or count a sweep's run as done, though its data or code has changed")
    name: str | None = about(None, "the run's label in W&B and in comparisons (default: the method)")
    eval_every: int = about(1, "evaluate after every so many rounds")
    eval_train_fraction: float = about(0.0, "also score the model on this share of each client's training data")
    landscape: bool = about(True, "draw the loss landscape at the end")
    wandb: Literal["auto", "online", "offline", "disabled"] = about(
        "auto", "online, offline or disabled (default: online with a key)"
    )
    wandb_project: str = about("fl-lightning", "the W&B project (default: $WANDB_PROJECT, else fl-lightning)")

    # Flat arguments by section, as {"fedprox": {"mu": 0.1}, "model": {"class_path": ..., "init_args.lr": 0.1}}.
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    secrets: frozenset[str] = frozenset()  # those of them that are never stored, as "dp.key"
    given: frozenset[str] = frozenset()  # the names that did not come from a preset
    flagged: frozenset[str] = frozenset()  # those of them that were flags
    stands_for: dict[str, str] = field(default_factory=dict)  # as {"lr": "model.init_args.lr"}

    @property
    def replaced(self) -> tuple[str, ...]:
        """The settings whose place the arguments of the user's own classes take."""
        has_module, has_datamodule = ("model" in self.arguments), ("data" in self.arguments)
        return (*(OF_OUR_MODELS if has_module else ()), *(OF_IMAGES if has_datamodule else ()))


TYPES = {setting.name: setting.type for setting in fields(Settings) if setting.metadata}
OF_OUR_MODELS = ("lr", "momentum", "weight_decay", "pretrained", "freeze_backbone", "projection", "trim")
OF_IMAGES = (
    "data", "batch_size", "path_column", "label_column", "client_column", "split_column", "classes", "image_size",
    "resize", "normalise", "augment",
)  # fmt: skip


def default_project() -> str:
    return os.environ.get("WANDB_PROJECT") or Settings.wandb_project


# The setting of FedEGG's paper.
_PAPER = {
    "model": "resnet18.tv_in1k",
    "image_size": 224,
    "rounds": 300,
    "clients_per_round": 20,
    "local_epochs": 5,
    "lr": 0.01,
    "lr_milestones": (33, 66, 100),
    "weighting": "uniform",
    "batchnorm": "average",
    "guide_images": None,
}
PRESETS: dict[str, dict[str, Any]] = {"paper": _PAPER, "laptop": {"fedegg.steps": 3}}  # of `fl-lightning train`
