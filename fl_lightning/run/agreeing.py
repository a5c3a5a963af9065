"""What the coordinator and the sites of one experiment must have in common."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.parameter import is_lazy

from fl_common.plain_values import digest_of, flattened, plain
from fl_lightning.core.method import Method
from fl_lightning.core.plan import Plan
from fl_lightning.executors.remote.agreement import Agreement
from fl_lightning.run import identity
from fl_lightning.run.fingerprints import code_fingerprint

# They concern the coordinator alone, from which the sites get the initial weights too.
COORDINATORS_OWN = re.compile(r"trainer\..*|guide_.*|llm_model|image_model|weights|pretrained|clock\.trace")
LOCATION = re.compile(r".*[._](data|dataset|path|dir|folder|root|file)|sites\..*", re.IGNORECASE)
FOLDER_OF_CODE = re.compile(r"[^+]*[/\\](?=[^/\\+]*\.py:)")


def shared_terms(settings: Mapping[str, Any]) -> dict[str, str]:
    """Where a party's files lie is no part of them."""
    terms = {}
    for name, value in flattened(plain(settings)).items():
        is_location = isinstance(value, str) and LOCATION.fullmatch(name) and not name.endswith(".class_path")
        is_free = name in identity.FREE_SETTINGS and name not in ("rounds", "eval_every")
        if not (is_location or is_free or COORDINATORS_OWN.fullmatch(name)):
            terms[name] = FOLDER_OF_CODE.sub("", value) if isinstance(value, str) else repr(value)
    return terms


def agreement_of(
    module: LightningModule,
    settings: Plan,
    methods: Sequence[Method],
    config: Mapping[str, Any],
    eval_train_fraction: float,
    lr_factor: Callable[[int], float],
    local_steps: Callable[[str, int], int] | None,
) -> Agreement:
    """`settings` has the sites' names. The module has not been set up."""
    rounds = range(1, settings.rounds + 1)
    shapes = [
        (name, None if is_lazy(value) else tuple(value.shape), str(value.dtype), value.requires_grad)
        for name, value in module.named_parameters()
    ]
    own = identity.settings_of(settings, methods) | {
        "the sites": list(settings.names),
        "eval_train_fraction": float(eval_train_fraction),
        "lr_schedule": digest_of([float(lr_factor(number)) for number in rounds]),
        "the model's parameters": digest_of(shapes),
        "hparams": {name: value for name, value in module.hparams.items() if isinstance(value, int | float | str)},
    }
    if local_steps:
        own["local_steps"] = digest_of([int(local_steps(name, number)) for name in settings.names for number in rounds])
    code = {"the model's code": code_fingerprint(dict.fromkeys(map(type, module.modules())))}
    code |= {f"{method.name}'s code": code_fingerprint([type(method)]) for method in methods}
    described = shared_terms(config)
    terms = described | shared_terms(own)
    return Agreement(settings, methods, eval_train_fraction, lr_factor, local_steps, described, terms, code)
