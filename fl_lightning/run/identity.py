"""What makes two runs the same run: checked on resume, and between ranks."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence, Sized
from dataclasses import fields
from typing import Any

from lightning.pytorch import LightningModule

from fl_lightning.core.method import Method, arguments_of, is_data
from fl_lightning.core.plan import Plan
from fl_lightning.data.client_data import all_shards
from fl_lightning.data.seeded_loaders import describe
from fl_lightning.data.shard import Shard, fingerprint

# What a stored run that does not name these settings was made with.
UNSTATED: dict[str, Any] = {
    "accumulate_grad_batches": 1, "gradient_clip_val": None, "extra_methods": None, "eval_batch_size": None,
    "client_holdout": 0.0, "resize": "torch", "normalise": "model", "dirichlet_cap": False, "classes": [],
    "eval_train_fraction": 0.0,
}  # fmt: skip
NO_SETTINGS = ("clients", "test", "val", "held_out", "names", "collate", "has_traffic", "publication")  # of a plan
# The same for arguments of methods, whose defaults are others today.
FORMER_DEFAULTS = {
    "fedegg.client_loss": "running", "fedegg.client_samples": None, "fedegg.guiding_samples": None, "dp.delta": 1e-5,
    "fedcl.kl": 0.0, "fedcl.phase_rounds": 10,
    "refit.classifier": "least_squares", "afl.classifier": "least_squares",
}  # fmt: skip


def former_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a stored run, given by its flattened settings, was made with and does not name."""
    methods = {name.partition(".")[0] for name in stored if "." in name}
    return {
        name: value
        for name, value in FORMER_DEFAULTS.items()
        if name not in stored and name.partition(".")[0] in methods
    }


def defaults_to_keep(stored: Mapping[str, Any], methods: Sequence[Method]) -> dict[str, Any]:
    """The former defaults that a stored run has, for the arguments that are now left at today's."""
    stored, kept = completed(stored), {}
    for method in methods:
        for name, former in arguments_for(method, FORMER_DEFAULTS).items():
            setting, parameter = f"{method.name}.{name}", inspect.signature(type(method)).parameters.get(name)
            is_unchanged = parameter is not None and getattr(method, name) == parameter.default
            if is_unchanged and stored.get(setting) == former != plain(getattr(method, name)):
                kept[setting] = former
    return kept


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's flattened settings, with what it was made with where it names nothing."""
    return {**UNSTATED, **former_defaults(stored), **stored}


def arguments_for(method: Method, settings: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{method.name}."
    return {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}


def plain(value: Any) -> Any:
    """A value as YAML and JSON can hold it."""
    match value:
        case None | bool() | str():
            return value
        case _ if hasattr(value, "tolist"):
            return value.tolist()
        case int() | float():
            return value
        case list() | tuple():
            return [plain(item) for item in value]
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
    return type(value).__name__


def without_secrets(config: Mapping[str, Any], methods: Sequence[Method]) -> dict[str, Any]:
    """A script's own settings, as they may be stored. They often hold all that its methods were given."""
    names = {f"{method.name}.{name}" for method in methods for name in method.secrets}
    values = [getattr(method, name, None) for method in methods for name in method.secrets]
    # A short number may be equal to another setting by chance.
    texts = {str(value) for value in values if isinstance(value, str) or len(str(value)) > 6} - {""}

    def public(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: public(value, f"{prefix}{name}.") if isinstance(value, dict) else value
            for name, value in settings.items()
            if prefix + name not in names and str(value) not in texts
        }

    return public(plain(config), "")


def settings_of(plan: Plan, methods: Sequence[Method]) -> dict[str, Any]:
    own = {field.name: plain(getattr(plan, field.name)) for field in fields(plan) if field.name not in NO_SETTINGS}
    by_method = {
        method.name: {name: plain(value) for name, value in arguments_of(method).items() if not _is_data(name, value)}
        for method in methods
    }
    name = "+".join(method.name for method in methods) or "fedavg"
    return {"method": name, "clients": len(plan.clients), **own, **by_method}


def _is_data(name: str, value: Any) -> bool:
    return name == "dataset" or is_data(value)


def identity_of(module: LightningModule, plan: Plan, settings: Mapping[str, Any]) -> dict[str, Any]:
    shapes = [
        (name, tuple(value.shape), str(value.dtype), value.requires_grad) for name, value in module.named_parameters()
    ]
    simple = {name: value for name, value in module.hparams.items() if isinstance(value, int | float | str)}
    return flattened(settings) | {
        "the model's parameters": _digest(shapes),
        **flattened({"hparams": plain(simple)}),
        "the partition": hashlib.sha256(b"|".join(shard.indices.tobytes() for shard in plan.clients)).hexdigest()[:16],
        "the clients' data": fingerprint(plan.clients),
        "the test data": plan.test and fingerprint([plan.test]),
        "the validation data": plan.val and fingerprint([plan.val]),
        "the clients' held-out data": fingerprint(all_shards(plan.held_out)),
        "the clients' names": _digest([plan.names, [(client, list(own)) for client, own in plan.held_out.items()]]),
        "the clients' loaders": _digest([describe(own.loader) for own in plan.clients if own.loader is not None]),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def server_data_of(methods: Sequence[Method], collate: Any) -> dict[str, str]:
    return {
        f"{method.name}'s data": fingerprint([Shard.of(value, f"{method.name}'s data", collate)])
        for method in methods
        for name, value in arguments_of(method).items()
        if _is_data(name, value) and isinstance(value, Sized)
    }


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Names that only one side has are no difference, so that a later release can add settings."""
    return "; ".join(
        f"{name} ({first[name]!r} against {second[name]!r})"
        for name in first
        if name in second and first[name] != second[name]
    )
