"""The model of an experiment."""

import inspect
import logging
import math
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from lightning.fabric.accelerators.cuda import num_cuda_devices
from lightning.pytorch import LightningModule
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fl_common.errors import UserError, check_count, check_range, suggestion
from fl_common.isolation import derive_seed, evaluating, own_randomness, seed_all
from fl_common.plain_values import nested
from fl_lightning.data.images import ImageSet
from fl_lightning.experiment.classes import argument_names, built, class_at, keywords_of
from fl_lightning.experiment.description import OPTIMISATION
from fl_lightning.experiment.networks import SMALL
from fl_lightning.experiment.plugins import imported
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.unused import refuse_unused
from fl_lightning.site.solo_trainer import lightning_of
from fl_lightning.trimming import trim_convolutions, use_channels_last

log = logging.getLogger("fl_lightning")
OPTIMISER_SETTINGS = ("lr", "momentum", "weight_decay")


class Classifier(LightningModule):
    """A network under cross-entropy and SGD."""

    export_prefix = "network."

    def __init__(self, network: nn.Module, lr: float, momentum: float = 0, weight_decay: float = 0) -> None:
        super().__init__()
        self.network = network
        self.sgd: dict[str, Any] = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits, labels = self(batch[0]), batch[1]
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([parameter for parameter in self.parameters() if parameter.requires_grad], **self.sgd)


@dataclass(frozen=True)
class Inputs:
    """What a model takes and gives. It is stored as a run's model.json."""

    classes: list[str]
    size: int
    mean: list[float]
    std: list[float]
    resize: str = "torch"
    features: list[str] = field(default_factory=list)  # of a table
    offers: dict[str, int] | None = None  # a DataModule's

    @property
    def offered(self) -> dict[str, int]:
        """What a model's constructor may ask for by name."""
        if self.offers is not None:
            return self.offers
        return {"num_classes": len(self.classes), "in_channels": len(self.mean), "image_size": self.size}

    def stored(self) -> dict[str, Any]:
        """Images have no need of the last two."""
        content = asdict(self)
        return content if self.offers is not None else {name: content[name] for name in list(content)[:-2]}

    def view_of(self, images: ImageSet, *, augment: bool = False) -> ImageSet:
        return images.with_options(size=self.size, mean=self.mean, std=self.std, resize=self.resize, augment=augment)

    @classmethod
    def choose(cls, settings: Settings, classes: list[str], size: int, channels: int) -> "Inputs":
        mean, std = [0.5] * channels, [0.5] * channels
        if settings.model not in SMALL and ":" not in settings.model:
            config = _timm_config(settings.model)
            mean, std = list(config.mean), list(config.std)
        if settings.normalise != "model":
            mean, std = _mean_and_std(settings.normalise, len(mean))
        return cls(classes, size, mean, std, settings.resize)


def _mean_and_std(text: str, channels: int) -> tuple[list[float], list[float]]:
    """From --normalise: one number for both, a mean and a deviation, or each channel's mean and then its deviation."""
    refusal = UserError(
        f"normalise cannot be {text!r}. Give one of these: the word `model`; one number, such as 0.5; a mean and a "
        f"positive standard deviation, such as 0,1; or the means of the {channels} channels and then their standard "
        "deviations."
    )
    try:
        numbers = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise refusal from None
    if len(numbers) in (1, 2):
        numbers = [numbers[0]] * channels + [numbers[-1]] * channels
    mean, std = numbers[:channels], numbers[channels:]
    if len(std) != channels or min(std) <= 0 or not all(map(math.isfinite, numbers)):
        raise refusal
    if max(mean) > 1:
        raise UserError(f"normalise cannot be {text!r}: pixels run from 0 to 1. Divide means and deviations by 255.")
    return mean, std


def _timm_config(name: str) -> Any:
    import timm

    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        pass  # an unknown tag
    options = [*SMALL, *timm.list_models(), *timm.list_pretrained()]
    raise UserError(
        f"Unknown model {name!r}.{suggestion(name, options)} "
        f"Use a timm name, {', '.join(SMALL)} or package.module:Class."
    )


def _from_timm(name: str, inputs: Inputs, pretrained: bool) -> nn.Module:
    import timm

    options: dict[str, Any] = {"img_size": inputs.size} if _timm_config(name).fixed_input_size else {}
    if len(inputs.mean) != len(_timm_config(name).mean):
        options["in_chans"] = len(inputs.mean)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=len(inputs.classes), **options)
    except Exception as error:
        if not pretrained:
            raise
        raise UserError(
            f"The weights of {name} could not be fetched ({type(error).__name__}: {str(error).splitlines()[0][:160]}). "
            "Pass a local file with --weights, another --model, or --no-pretrained."
        ) from error


def _own_model(settings: Settings, inputs: Inputs) -> nn.Module:
    build = imported(settings.model)
    accepted = inspect.signature(build).parameters
    offers: dict[str, Any] = inputs.offered | {"learning_rate": settings.lr}
    offers |= {name: getattr(settings, name) for name in (*OPTIMISER_SETTINGS, "gradient_clip_val")}
    arguments = {name: value for name, value in offers.items() if name in accepted}
    arguments |= nested(settings.arguments.get("model_args", {}))
    try:
        inspect.signature(build).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"Cannot build {settings.model}: {error}. Set its arguments with --model-args.NAME VALUE."
        ) from error
    model = build(**arguments)
    if not isinstance(model, nn.Module):
        raise UserError(f"{settings.model} gives a {type(model).__name__}, not a LightningModule or torch module.")
    for name in OPTIMISER_SETTINGS if lightning_of(model) else ():
        if not (name in accepted or (name == "lr" and "learning_rate" in accepted)):
            reason = f"{settings.model} configures its optimiser itself and takes no argument {name}"
            refuse_unused(settings, [name], reason, "Leave it out, or add the argument to the module.")
    return model


def _described_module(settings: Settings, inputs: Inputs) -> nn.Module:
    """As LightningCLI builds it, with the same initial weights for the same seed."""
    spec, kind = settings.arguments["model"], imported(settings.model)
    supplied = {
        name: value
        for name, value in inputs.offered.items()
        if name in argument_names(kind) and f"init_args.{name}" not in spec
    }
    seed_all(settings.seed)
    module = built("model", kind, spec, supplied)
    if "optimizer" in settings.arguments:
        makers = [_maker(section, settings) for section in OPTIMISATION if section in settings.arguments]
        module.configure_optimizers = MethodType(_configuring(makers), module)
    return module  # type: ignore[no-any-return]


def _maker(section: str, settings: Settings) -> Callable[[Any], Any]:
    (package, first_argument), spec = OPTIMISATION[section], settings.arguments[section]
    kind = class_at(spec["class_path"], package)
    return partial(kind, **keywords_of(section, kind, spec, [first_argument]))


def _configuring(makers: list[Callable[[Any], Any]]) -> Callable[[LightningModule], Any]:
    def configure_optimizers(self: LightningModule) -> Any:
        optimizer = makers[0](self.parameters())
        if len(makers) == 1:
            return optimizer
        scheduler = makers[1](optimizer)
        monitor = {"monitor": scheduler.monitor} if hasattr(scheduler, "monitor") else {}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **monitor}}

    return configure_optimizers


def clips_by_itself(module: nn.Module, settings: Settings) -> bool:
    """A module that is given our settings by name takes `gradient_clip_val` too, and then the trainer does not."""
    return "model" not in settings.arguments and "gradient_clip_val" in inspect.signature(type(module)).parameters


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(
            f"Cannot read weights from {path}: it is missing, damaged, or holds more than tensors."
        ) from error
    return dict(state.get("state_dict", state))


def _load_all_but_head(network: nn.Module, path: Path) -> bool:
    """Returns whether the file held the head too."""
    state, own, head = read_weights(path), network.state_dict(), _last_linear(network)
    fitting = {name: value for name, value in state.items() if name in own and own[name].shape == value.shape}
    if missing := [
        name
        for name in own
        if name not in fitting and not (name.startswith(f"{head}.") or name.endswith("num_batches_tracked"))
    ]:
        raise UserError(
            f"{path} does not fit the model: {len(missing)} tensors are missing or have another shape, such as "
            f"{missing[0]}."
        )
    network.load_state_dict(fitting, strict=False)
    return all(name in fitting for name in own if name.startswith(f"{head}."))


def _last_linear(network: nn.Module) -> str | None:
    return next((name for name, layer in reversed(list(network.named_modules())) if isinstance(layer, nn.Linear)), None)


def build_network(settings: Settings, inputs: Inputs, *, announce: bool = False) -> nn.Module:
    """A run builds its network more than once, and `announce` is for the one that it trains."""
    if ":" not in settings.model:
        arguments = [f"model_args.{name}" for name in settings.arguments.get("model_args", {})]
        refuse_unused(settings, arguments, f"{settings.model} is no class of yours, and takes no arguments")
    if settings.pretrained and (settings.model in SMALL or ":" in settings.model) and "model" not in settings.arguments:
        refuse_unused(settings, ["pretrained"], f"{settings.model} is not a timm model")
    with own_randomness(derive_seed(settings.seed, "model")):
        if settings.model in SMALL:
            network: nn.Module = SMALL[settings.model](len(inputs.mean), inputs.size, len(inputs.classes))
        elif "model" in settings.arguments:
            network = _described_module(settings, inputs)
        elif ":" in settings.model:
            network = _own_model(settings, inputs)
        else:
            network = _from_timm(settings.model, inputs, settings.pretrained and not settings.weights)
        if settings.weights and not _load_all_but_head(network, Path(settings.weights).expanduser()) and announce:
            log.info(f"The head starts at random, since {settings.weights} has none of its name and shape.")
        if settings.projection or settings.freeze_backbone:
            _adapt_head(network, settings)
        return network


def _adapt_head(network: nn.Module, settings: Settings) -> None:
    name = settings.head or _last_linear(network) or ""
    if not isinstance(head := dict(network.named_modules()).get(name), nn.Linear):
        raise UserError(f"--projection and --freeze-backbone need a Linear head, and {settings.model} has no {name!r}.")
    if settings.projection:
        check_count("projection", settings.projection)
        width, middle = head.in_features, settings.projection
        layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, middle), nn.Linear(middle, head.out_features)
        network.set_submodule(name, nn.Sequential(*layers))
    if settings.freeze_backbone:
        network.requires_grad_(False).get_submodule(name).requires_grad_(True)


def build_module(settings: Settings, inputs: Inputs, *, announce: bool = False) -> LightningModule:
    network = build_network(settings, inputs, announce=announce)
    if settings.trim and "model" not in settings.arguments and (lightning_of(network) or inputs.offers is not None):
        refuse_unused(settings, ["trim"], "neither a LightningModule nor a custom network on a DataModule is trimmed")
    if lightning_of(network):
        return network  # type: ignore[return-value]
    for name in OPTIMISER_SETTINGS:
        check_range(name, getattr(settings, name))
    if inputs.offers is not None:  # the DataModule's samples need not be images
        return Classifier(network, settings.lr, settings.momentum, settings.weight_decay)
    example = torch.zeros(2, len(inputs.mean), inputs.size, inputs.size)
    try:
        with torch.no_grad(), evaluating(network):
            network(example)
    except (RuntimeError, AssertionError) as error:
        shape = " x ".join(map(str, example.shape[1:]))
        raise UserError(f"{settings.model} cannot take images of {shape}: {error}. Check --image-size.") from error
    if settings.trim:
        trim_convolutions(network, example)
    pools = any(isinstance(layer, nn.MaxPool2d) for layer in network.modules())
    if pools and ":" not in settings.model and (settings.accelerator == "cpu" or not num_cuda_devices()):
        use_channels_last(network)
    return Classifier(network, settings.lr, settings.momentum, settings.weight_decay)
