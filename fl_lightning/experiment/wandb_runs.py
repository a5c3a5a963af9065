"""How an experiment's runs are named and grouped in W&B. A group holds the seeds of one experiment, and only those."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from fl_common.plain_values import digest_of, flattened, plain
from fl_lightning.core.clock import Clock
from fl_lightning.experiment.private_data import publication_of
from fl_lightning.experiment.resolve import as_config, classes_in_use, parameters_of
from fl_lightning.experiment.settings import PRESETS, Settings
from fl_lightning.experiment.sweep_record import SweepRecord, described
from fl_lightning.run.identity import is_free_setting

LONGEST_GROUP, LONGEST_LABEL = 128, 60  # W&B takes no longer group
TRAINING, TUNING, COMPARISON = "training", "tuning", "comparison"  # job types
MOST_TELLING = ("dataset", "partition", "alpha", "clients", "lr", "rounds")


def logger_of_run(settings: Settings, out: Path, fingerprints: Mapping[str, str]) -> WandbLogger | None:
    """`fingerprints` are those of the user's own code and data."""
    record, differences = SweepRecord.read(out), _differences(settings)
    label, config = settings.name or settings.method, flattened(as_config(settings))
    if record == SweepRecord() and not settings.name:
        telling = [name for name in differences if name in settings.flagged][:4]
    else:
        telling = [*record.case, *(record.choice.chosen if record.choice else ())]
    telling = [name for name in (settings.stands_for.get(own, own) for own in telling) if name in config]
    said = {name: _said(name, config[name]) for name in dict.fromkeys([*telling, *differences])}
    said = {name: text for name, text in said.items() if text not in label.split()}
    name = " ".join([label, *(said[name] for name in dict.fromkeys(telling) if name in said), f"seed {settings.seed}"])
    public = publication_of(settings).only("fingerprint", fingerprints)
    group = _group(label, list(said.values()), differences, public)
    job_type = TUNING if record.role == "trial" else TRAINING
    return wandb_logger(settings.wandb, settings.wandb_project, out, name=name, group=group, job_type=job_type)


def _differences(settings: Settings) -> dict[str, Any]:
    """The settings that the experiment's seeds share, where they are not those of a bare `fl-lightning train`."""
    defaults = {setting.name: setting.default for setting in fields(Settings)}
    for kind in classes_in_use(settings):
        defaults |= {f"{kind.name}.{name}": entry.default for name, entry in parameters_of(kind).items()}
    defaults |= {f"clock.{own.name}": own.default for own in fields(Clock)}
    defaults = plain(defaults | PRESETS["laptop"]) | {"method": settings.name or settings.method}
    defaults |= {"local_epochs": None} if settings.local_steps else {}
    defaults["clients_per_round"] = min(defaults["clients_per_round"], settings.clients)
    counted = ("rounds", "eval_every", *(["guide_data"] if "fedegg" in settings.arguments else []))
    found = {
        name: value
        for name, value in flattened(as_config(settings)).items()
        if value != defaults.get(name) and name not in ("seed", "data.class_path", *settings.replaced)
        if name in counted or not is_free_setting(name, value)
    }
    if str(settings.name).startswith(f"{settings.method} "):
        found.pop("method", None)
    return {name: found[name] for name in (*MOST_TELLING, *found) if name in found}


def _said(name: str, value: Any) -> str:
    if name in ("dataset", "model"):
        return Path(str(value).rpartition(":")[2]).name
    if name == "model.class_path":
        return str(value).replace(":", ".").rpartition(".")[2]
    return described({name.replace("init_args.", ""): value})


def _group(label: str, said: list[str], differences: Mapping[str, Any], fingerprints: Mapping[str, str]) -> str:
    """What cannot be said in words, or does not fit, is kept apart by a short code at the end."""
    whole = " ".join([label, *said])
    if len(whole) <= LONGEST_GROUP and not fingerprints:
        return whole
    ending = f" #{digest_of([label, sorted(differences.items()), sorted(fingerprints.items())])[:6]}"
    words = [label[:LONGEST_LABEL]]
    for text in said:
        if len(" ".join([*words, text])) + len(ending) <= LONGEST_GROUP:
            words.append(text)
    return " ".join(words) + ending


def wandb_mode(asked: str) -> str:
    return os.environ.get("WANDB_MODE", "auto") if asked == "auto" else asked


def wandb_logger(mode: str, project: str, out: Path, **names: Any) -> WandbLogger | None:
    if (mode := wandb_mode(mode)) == "disabled":
        return None
    import wandb

    return WandbLogger(
        save_dir=out,
        project=project,
        mode="online" if mode == "auto" else mode,
        # A short flush interval, since rows still in W&B's buffer are lost when the process is killed.
        settings=wandb.Settings(silent=True, console="off", init_timeout=20, x_transaction_log_flush_interval=1),
        **names,
    )
