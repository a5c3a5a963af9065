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
        "fedavg",
        "a method's name, several joined by + as in scaffold+fedegg, or package.module:Class",
        section="training",
    )
    extra_methods: str | None = about(
        None, "built-in methods to stack on any --method that trains, such as refit; none removes a preset's"
    )
    rounds: int = about(40, "the number of rounds")
    clients_per_round: int | None = about(
        10, "the clients that are sampled in a round; none means all, which is the default with `sites:`"
    )
    local_epochs: int | None = about(1, "the passes that a client makes over its data in a round")
    local_steps: int | None = about(
        None, "the optimiser steps that a client takes in a round, instead of --local-epochs"
    )
    local_state: Literal["keep", "reset"] | None = about(
        None,
        "whether to keep or reset a client's optimisers, schedulers and counters between rounds (default: reset, but "
        "the run asks if that would lose a warm-up, a counter or a privacy accountant)",
    )
    batch_size: int = about(32, "the clients' batch size")
    eval_batch_size: int | None = about(
        None, "the batch size of evaluation (default: follows from the size of the inputs)"
    )
    lr: float = about(0.02, "the clients' learning rate")
    momentum: float = about(0.0, "the clients' SGD momentum")
    weight_decay: float = about(0.0, "the clients' weight decay")
    gradient_clip_val: float | None = about(None, "clip the norm of the clients' gradients to this value")
    accumulate_grad_batches: int = about(1, "the batches whose gradients make one step of a client")
    lr_decay: float = about(1.0, "multiplies the learning rate after each round")
    lr_milestones: tuple[int, ...] = about(
        (), "the rounds after which --lr-gamma multiplies the learning rate, as in 33,66"
    )
    lr_gamma: float = about(0.1, "multiplies the learning rate at each of --lr-milestones")
    weighting: Literal["size", "uniform"] = about("size", "how clients count in the mean: by size, or uniform")
    batchnorm: Literal["average", "frozen"] = about(
        "average", "what happens to BatchNorm's running statistics: average, or frozen"
    )
    client_dropout: float = about(0.0, "the probability that a sampled client does not answer")
    seed: int = about(0, "seeds the partition, the initial weights, the cohorts and all training")

    dataset: str | None = about(
        None,
        "one of cifar10, cifar100, tiny-imagenet, imagenet, mnist, fashion-mnist, emnist and digits; the path of a "
        "folder, archive, or CSV, Parquet or .npz file of images; or a LightningDataModule as package.module:Class "
        "(default: the dataset that --data is, or else cifar100)",
        section="data",
    )
    data: str | None = about(
        None,
        "a dataset's folder, or a folder of datasets, into which a missing one is downloaded (default: "
        "$FL_LIGHTNING_DATA, or else the cache)",
    )
    path_column: str = about(
        "auto",
        "the column of a CSV or Parquet file that holds the images or their paths; auto looks for names such as path,"
        " file_name and image",
    )
    label_column: str = about(
        "auto", "the column of labels; auto looks for names such as label, class, category and target"
    )
    client_column: str = about(
        "auto",
        "the column that says which client an image belongs to, or none; auto looks for names such as client, user_id"
        " and hospital",
    )
    split_column: str = about(
        "auto",
        "the column that marks rows as train, val or test, or none; auto looks for the name split, for a column of "
        "such values, and at the images' folders",
    )
    classes: tuple[str, ...] = about(
        (), "the classes in order, as in cat,dog; a private run on your data needs this (default: those in the data)"
    )
    public_data: bool = about(
        False, "say that your data is public, so that a private method may take its classes and a holdout from it"
    )
    image_size: int | None = about(32, "the side that images are resized to")
    resize: Literal["torch", "pillow"] = about(
        "torch", "how to resize: torch does it on the device, and pillow on the CPU as torchvision's Resize does"
    )
    normalise: str = about(
        "model",
        "how to normalise pixels that run from 0 to 1: MEAN,STD, or the channels' means and then their deviations, or"
        " one number for both; model takes a timm model's values, and 0.5 for any other model",
    )
    augment: bool = about(False, "shift and mirror training images at random")
    partition: str = about(
        "dirichlet",
        "how to split the data among clients: iid, dirichlet, shards, client (as the data says), or the path of a "
        "JSON file; a client column in the data decides, unless you give this flag, --clients or --alpha",
    )
    clients: int = about(100, "the number of clients")
    alpha: float = about(
        0.01, "the concentration of the Dirichlet partition; a smaller value gives more skewed clients"
    )
    min_size: int = about(1, "the fewest samples that a client gets from the Dirichlet partition")
    dirichlet_cap: bool = about(
        False, "give no further class to a client that has its even share of the samples, as in NIID-Bench"
    )
    shards_per_client: int = about(2, "the shards that each client gets under `--partition shards`")
    train_fraction: float = about(1.0, "the share of the training data to use")
    holdout: float = about(
        0.0, "for tuning, keep this share of the training data from the clients, and use it in place of the test set"
    )
    client_holdout: float = about(0.0, "set this share of each client's data aside, and score that client on it")
    test_samples: int | None = about(None, "evaluate on this many test samples instead of all")

    model: str = about(
        "resnet18.a1_in1k",
        "a timm model's name; cnn (FedGen's two convolutions), lenet5, cifar-cnn (pfl-research's, without dropout) or"
        " mlp (two hidden layers of 200); or your LightningModule or torch module, as package.module:Class or "
        "file.py:Class",
        section="model",
    )
    pretrained: bool = about(True, "load a timm model's weights from the hub")
    weights: str | None = about(None, "a local file of initial weights, instead of the hub's")
    freeze_backbone: bool = about(
        False, "train only the head; BatchNorm's statistics are then frozen too, unless you give --batchnorm"
    )
    projection: int | None = about(None, "put MOON's projection layers of this width before the head, for any method")
    head: str | None = about(
        None, "the name of the model's last layer (default: the Linear layer that gives the logits)"
    )
    trim: bool = about(
        True, "drop the weights of convolution kernels that only ever meet padding, which saves time on small images"
    )

    guide_data: str = about(
        "tiny-imagenet",
        "the guiding data: classes that are selected from tiny-imagenet, imagenet, imagenet-or-tiny (ImageNet if "
        "--data has it) or a folder of ImageNet ids; generated, by an image model; fonts, for rendered digits; or all"
        " of any other dataset, by name or path",
        section="guiding data for FedEGG",
    )
    guide_level: Literal["low", "medium", "high"] = about(
        "low",
        "the paper's task heterogeneity: low takes the nearest public classes, medium replaces the worse half by "
        "random ones, and high replaces all",
    )
    guide_source: str = about(
        "auto",
        "what finds the nearest public classes: shipped (a model-labelled selection for CIFAR), text (a match of "
        "words), llm, or a JSON file such as a run's guiding.json; auto is shipped if that fits, or else text",
    )
    guide_classes: int | None = about(
        None, "the number of guiding classes (default: 20 for up to 10 classes, or else 40; if generated, 10 or 30)"
    )
    guide_images: int | None = about(32, "the guiding images of each class; none takes all that a public set has")
    llm_model: str | None = about(
        None, "the LLM for `--guide-source llm` and generated images (default: $OPENAI_MODEL, or else gpt-5.4-mini)"
    )
    image_model: str | None = about(None, "the image model for `--guide-data generated` (default: gpt-image-2.6-flare)")

    accelerator: str = about("auto", "where to train: auto, cpu or gpu", section="hardware")
    devices: int | Literal["auto"] = about("auto", "the number of GPUs on each node, or of CPU workers (default: all)")
    workers_per_device: int = about(1, "the worker processes that share a device")
    num_nodes: int = about(1, "the number of machines, under torchrun or SLURM")
    compile: bool = about(
        False, "capture the training step and replay it: compiled on a CPU, or as a CUDA graph on a GPU"
    )
    precision: str = about("32-true", "the precision of training: 32-true or bf16-mixed")

    preset: str | None = about(
        None,
        "the settings to start from: paper or laptop (default: laptop, but paper in a recipe on a GPU)",
        section="run",
    )
    out: str | None = about(None, "the run's folder (default: a new one under runs/)")
    resume: bool = about(
        False,
        "go on from the checkpoint in --out with its saved settings, or start from the beginning if there is none",
    )
    allow_changes: bool = about(False, "resume, or count a sweep's run as done, although its data or code has changed")
    name: str | None = about(None, "the run's label in W&B and in comparisons (default: the method)")
    eval_every: int = about(1, "evaluate after every so many rounds")
    eval_train_fraction: float = about(0.0, "also score the model on this share of each client's training data")
    landscape: bool = about(
        True, "draw the loss landscape at the end; with a DataModule, it is drawn only if you give this flag"
    )
    wandb: Literal["auto", "online", "offline", "disabled"] = about(
        "auto", "how to log to W&B: online, offline or disabled (default: online if there is a key, or else offline)"
    )
    wandb_project: str = about("fl-lightning", "the W&B project (default: $WANDB_PROJECT, or else fl-lightning)")

    # Flat arguments by section, as {"fedprox": {"mu": 0.1}, "model": {"class_path": ..., "init_args.lr": 0.1}}.
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    secrets: frozenset[str] = frozenset()  # those of them that are never stored, as "dp.key"
    given: frozenset[str] = frozenset()  # the names that did not come from a preset
    flagged: frozenset[str] = frozenset()  # those of them that were flags
    asked: frozenset[str] = frozenset()  # those that the user chose for this very run, which must have an effect
    stands_for: dict[str, str] = field(default_factory=dict)  # as {"lr": "model.init_args.lr"}

    @property
    def replaced(self) -> tuple[str, ...]:
        """The settings whose place the arguments of the user's own classes take."""
        has_module, has_datamodule = ("model" in self.arguments), ("data" in self.arguments)
        return (*(OF_OUR_MODELS if has_module else ()), *(OF_IMAGES if has_datamodule else ()))


TYPES = {setting.name: setting.type for setting in fields(Settings) if setting.metadata}
# The settings that most runs need, which --help lists first.
COMMON = (
    "method", "dataset", "model", "clients", "alpha", "clients_per_round", "rounds", "local_epochs", "lr", "seed",
    "devices", "out",
)  # fmt: skip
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
