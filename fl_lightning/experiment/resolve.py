"""Settings from their layers: flags beat --config, which beats a resumed run's own settings and the preset."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from fl_common.errors import UserError, check_choice, suggestion
from fl_common.plain_values import nested, plain
from fl_lightning.core.clock import Clock
from fl_lightning.core.method import Method
from fl_lightning.core.stacking import stacked
from fl_lightning.data import catalog
from fl_lightning.experiment.description import Description, check_reaches_a_site, references_in
from fl_lightning.experiment.layers import interpolated, is_null, normalised, overlaid
from fl_lightning.experiment.networks import SMALL
from fl_lightning.experiment.plugins import method_classes, method_names
from fl_lightning.experiment.settings import TYPES, Settings, default_project
from fl_lightning.experiment.trust import admit_code, has_classes, naming_code, stored_run_of
from fl_lightning.experiment.yaml_files import SECTIONS, parsed, read_description, read_yaml
from fl_lightning.methods import FedEGG, built_in
from fl_lightning.run.folder import holds_run
from fl_lightning.run.migration import FORMER_DEFAULTS, migrate_settings

ALTERNATIVES: list[dict[str, Any]] = [
    {"local_epochs": None, "local_steps": None},
    {"fedegg.epochs": 1, "fedegg.steps": None},
]
HARDWARE = ("accelerator", "devices", "workers_per_device", "num_nodes")
ONE_START = ("resume", "allow_changes")  # they concern one start of a run, and are not stored
ASKED = "asked_settings"  # a sweep's file for one run lists under this key what the user chose
OWN_CLI = " If a custom LightningCLI adds this key, remove it: that CLI's code does not run here."
Presets = Mapping[str, Mapping[str, Any]]


def typed(name: str, value: Any, kind: Any, *, is_secret: bool = False) -> Any:
    if isinstance(value, str):
        value = value.strip()
        if value.lower() in ("", "none", "null", "~") and (NoneType in get_args(kind) or kind is Any):
            return None
        if listed := next((own for own in (kind, *_if_not_none(kind)) if get_origin(own) is tuple), None):
            separator = r"\s*,\s*" if str in get_args(listed) else r"[\s,]+"  # a name may have spaces
            is_bracketed = value[:1] + value[-1:] in ("[]", "()")
            value = [part for part in re.split(separator, value[1:-1].strip() if is_bracketed else value) if part]
        elif kind is Any:
            return _guessed(name, value)
    try:
        return TypeAdapter(
            kind, config=ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
        ).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input should", "it should")
        raise UserError(f"{name} cannot be {'what was given' if is_secret else repr(value)}: {reason}.") from None


def _if_not_none(kind: Any) -> tuple[Any, ...]:
    """The X of `X | None`."""
    return get_args(kind)[:1] if get_args(kind)[1:] == (NoneType,) else ()


def _guessed(name: str, text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    try:
        return parsed(text, name)
    except UserError:
        raise
    except (ValueError, yaml.YAMLError):
        return text


def parameters_of(kind: type[Method]) -> dict[str, inspect.Parameter]:
    """The arguments of a method that settings can give."""
    return {name: parameter for name, parameter in inspect.signature(kind).parameters.items() if name != "dataset"}


def resolve(
    flags: Mapping[str, Any],
    presets: Presets,
    config: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
    only_print: bool = False,
    only_model: bool = False,
    default_preset: str = "laptop",
) -> Settings:
    """`config` is a YAML file, several of which the later win, or their content. With `only_print`, nothing that a
    stored run names is imported; with `only_model`, nothing of its data or its trainer."""
    from_flags = normalised(flags)
    sources = [config] if isinstance(config, str | Mapping) else list(config or ())
    contents = [read_description(source) if isinstance(source, str) else source for source in sources]
    files = [_file_layer(source, content, from_flags) for source, content in zip(sources, contents, strict=True)]
    given = overlaid(*(layer for layer, _ in files), from_flags)
    resumed = _resumed_folder(given)
    saved = _saved_settings(resumed) if resumed else {}
    if given.get("preset", saved.get("preset")) != saved.get("preset"):
        saved = {}
    # Each with the stored run that it comes from, unless the user wrote it.
    layers: list[tuple[dict[str, Any], Path | None]] = [(saved, resumed), *files, (from_flags, None)]
    if only_model:
        layers = [(_of_the_model(layer), run) for layer, run in layers]
    preset = next((own for layer, _ in layers[::-1] if (own := typed("preset", layer.get("preset"), str | None))), None)
    check_choice("preset", preset := preset or default_preset, presets)
    lowest = {"wandb_project": default_project()} | normalised(presets[preset])
    written = overlaid(lowest, *(layer for layer, _ in layers)) | {"preset": preset}
    authors = {name: None if own == lowest.get(name) else run for layer, run in layers for name, own in layer.items()}
    if not has_classes(written):  # else a key may be the short name of an argument
        _check_known(written)
    if only_print and any(authors.get(key) for key in naming_code(written)):
        values = {key: typed(key, value, TYPES[key]) for key, value in written.items() if key in TYPES}
        return Settings(**values, arguments=_as_written(written), secrets=secret_names([]))
    admit_code(written, authors, trust_code)
    settings = _settings_from(written, lowest, [layer for layer, _ in layers])
    return replace(settings, asked=frozenset({*from_flags, *_asked_in(contents, lowest)}))


def _asked_in(contents: Sequence[Mapping[str, Any]], preset: Mapping[str, Any]) -> set[str]:
    """A file may list every setting, as --print-config's does, so a default in it asks for nothing. Nor does anything
    in a stored run's file."""
    defaults, asked = asdict(Settings()) | dict(preset), set[str]()
    for content in contents:
        layer = normalised(content)
        changed = [name for name, value in layer.items() if name not in defaults or value != defaults[name]]
        asked = asked - layer.keys() | set(() if "format_version" in content else content.get(ASKED, changed))
    return asked


def _settings_from(written: dict[str, Any], lowest: dict[str, Any], layers: list[dict[str, Any]]) -> Settings:
    """`written` is all the layers as one, `lowest` is the preset, and the last of the `layers` is the flags."""
    description = Description.of(written)
    merged = {key: value for key, value in lowest.items() if key not in description.replaced}
    stands_for: dict[str, str] = {}
    in_full: list[dict[str, Any]] = []
    for layer in (merged, *layers):
        in_full.append({})
        for key, value in layer.items():
            if key in ("ckpt_path", *SECTIONS) and is_null(value):
                continue
            names = description.full_names(key, is_a_setting=key in TYPES)
            in_full[-1] |= dict.fromkeys(names, value)
            stands_for[key] = names[0]
    merged = {}
    for layer in in_full:
        for amounts in ALTERNATIVES:  # either one replaces both of a lower layer
            if any(typed(name, layer.get(name), int | None) is not None for name in amounts):
                merged |= amounts
        merged = overlaid(merged, layer)
    merged = interpolated(merged) | {"preset": written["preset"]}
    _check_known(merged)
    model, datamodule = references_in(merged)
    merged |= {"model": model, **({"dataset": datamodule} if description.data else {})}
    settings = Settings(
        **{key: typed(key, value, TYPES[key]) for key, value in merged.items() if key in TYPES},
        arguments=description.sections(merged),
        given=frozenset(key for layer in (*layers, *in_full[1:]) for key in layer),
        flagged=frozenset(in_full[-1]),
        stands_for={key: name for key, name in stands_for.items() if key != name},
    )
    check_reaches_a_site(settings, settings.flagged)
    settings = _settled(settings)
    settings = replace(settings, secrets=secret_names(classes_in_use(settings)))
    return as_resumed(replace(settings, arguments=settings.arguments | _arguments(settings, merged, in_full[-1])))


def _check_known(flat: Mapping[str, Any]) -> None:
    for key, value in flat.items():
        if key == "ckpt_path" and not is_null(value):
            raise UserError(
                "ckpt_path is not supported. Continue a run with --resume, or start from a file of weights with "
                "--weights."
            )
        if "." not in key and key not in (*TYPES, *SECTIONS, "ckpt_path"):
            hint = suggestion(key.replace("learning_rate", "lr"), TYPES)
            raise UserError(f"Unknown setting {key!r}.{hint} --help lists them all.{OWN_CLI * has_classes(flat)}")


def _file_layer(
    config: str | Mapping[str, Any], content: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[dict[str, Any], Path | None]:
    """With the folder of the stored run whose file it is."""
    layer = normalised({key: value for key, value in content.items() if key != ASKED})
    if {"format_version", "preset"} <= set(content):
        layer = migrate_settings(layer)
    if not isinstance(config, str):
        return layer, None
    file = Path(config).expanduser()
    if file.with_name("model.json").exists():
        # A run's own file: resuming means that run wherever it has been moved, and repeating must not land on it.
        resumes = typed("resume", {**layer, **flags}.get("resume", False), bool)
        return layer | {"out": str(file.parent) if resumes else None}, file.parent
    return layer, stored_run_of(file, content)


def _of_the_model(layer: Mapping[str, Any]) -> dict[str, Any]:
    """The DataModule is left out, and whatever it told the model is in model.json."""
    kept = {key: value for key, value in layer.items() if key.partition(".")[0] not in ("data", "sites", "trainer")}
    return kept | ({"dataset": "custom"} if "dataset" in layer else {})


def secret_names(own_methods: Sequence[type[Method]]) -> frozenset[str]:
    """With those of the built-in methods, which may be given to a run that does not use them."""
    return frozenset(f"{kind.name}.{name}" for kind in (*built_in().values(), *own_methods) for name in kind.secrets)


def _resumed_folder(given: Mapping[str, Any]) -> Path | None:
    if given.get("out") and typed("resume", given.get("resume", False), bool):
        return Path(str(given["out"])).expanduser()
    return None


def _saved_settings(run: Path) -> dict[str, Any]:
    if not (holds_run(run) and (run / "config.yaml").exists()):
        return {}
    saved = normalised(read_yaml(run / "config.yaml"))
    if "preset" not in saved:
        raise UserError(f"The run in {run} was made by a script. Resume it there, with fit(..., resume=True).")
    return {key: value for key, value in migrate_settings(saved).items() if key not in HARDWARE}


def as_resumed(settings: Settings) -> Settings:
    """The settings of a run that goes on in `out`."""
    if not (settings.resume and settings.out and (saved := _saved_settings(Path(settings.out).expanduser()))):
        return settings
    if sorted(method_names(method := str(saved.get("method")))) == sorted(method_names(settings.method)):
        settings = replace(settings, method=method)  # the order is no part of a run, but its checkpoint holds one
    arguments = {method: dict(own) for method, own in settings.arguments.items()}
    for key in FORMER_DEFAULTS.keys() & saved.keys() - settings.given:
        method, _, name = key.partition(".")
        if method in arguments:
            arguments[method][name] = saved[key]
    return replace(settings, arguments=arguments)


def _as_written(merged: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments of methods whose classes are not at hand."""
    arguments: dict[str, dict[str, Any]] = {}
    for key, value in merged.items():
        section, _, name = key.partition(".")
        if name:
            arguments.setdefault(section, {})[name] = value if section in SECTIONS else typed(key, value, Any)
    return arguments


def classes_in_use(settings: Settings) -> list[type[Method]]:
    classes = method_classes(settings.method)
    for name in method_names(settings.extra_methods) if settings.extra_methods and settings.rounds else ():
        check_choice("extra method", name, built_in())
        if not any(issubclass(kind, built_in()[name]) for kind in classes):
            classes.append(built_in()[name])
    return classes


def build_methods(settings: Settings) -> list[Method]:
    """FedEGG comes without its data, which only rank 0 needs."""
    try:
        return stacked(
            kind(*([None] if issubclass(kind, FedEGG) else []), **settings.arguments[kind.name])
            for kind in classes_in_use(settings)
        )
    except TypeError as error:
        raise UserError(f"Cannot build --method {settings.method}: {error}.") from error


def _arguments(settings: Settings, merged: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    method, in_use = settings.method, {kind.name: kind for kind in classes_in_use(settings)}
    known = built_in() | in_use
    arguments: dict[str, dict[str, Any]] = {
        name: {key: entry.default for key, entry in parameters_of(kind).items() if entry.default is not entry.empty}
        for name, kind in in_use.items()
    }
    for key, value in merged.items():
        section, _, name = key.partition(".")
        if not name or section in SECTIONS:
            continue
        if section == "clock":
            option = name.partition(".")[0]
            check_choice("argument of the clock", option, [own.name for own in fields(Clock)])
            arguments.setdefault(section, {})[name] = typed(key, value, Any if name == option else float)
            continue
        if section == "model_args":
            arguments.setdefault(section, {})[name] = typed(key, value, Any)
            continue
        if section not in known or name not in parameters_of(known[section]):
            options = [f"{owner}.{parameter}" for owner, kind in known.items() for parameter in parameters_of(kind)]
            raise UserError(
                f"Unknown setting {key!r}.{suggestion(key, options)} `fl-lightning methods` lists the arguments."
                + OWN_CLI * (section not in known)
            )
        if section in in_use:
            kind = get_type_hints(in_use[section].__init__).get(name, Any)
            arguments[section][name] = typed(key, value, kind, is_secret=key in settings.secrets)
        elif key in flags:
            raise UserError(f"--{key} would have no effect, since the method is {method}. Add +{section} to --method.")
    return arguments


def _settled(settings: Settings) -> Settings:
    names = [kind.name for kind in method_classes(settings.method)]
    changes: dict[str, Any] = {
        "dataset": catalog.known_name(name := settings.dataset or catalog.guess(settings.data)) or name
    }
    if "data" in settings.arguments and "landscape" not in settings.given:
        changes["landscape"] = False  # it needs one loss of one pooled set, which not every project has
    if "sites" in settings.arguments and "partition" not in settings.given:
        changes["partition"] = "client"
    if ":" not in settings.method:
        changes["method"] = "+".join(names)
    if settings.guide_data == "imagenet-or-tiny":  # the run stores the one that it used
        changes["guide_data"] = "imagenet" if catalog.holds("imagenet", settings.data) else "tiny-imagenet"
    if names == ["afl"]:
        changes["rounds"] = 0  # to train on from its head, the method is afl+fedavg
    if settings.extra_methods and "extra_methods" not in settings.given:
        changes["extra_methods"] = _suiting_the_model(settings.extra_methods, settings)
    if "batchnorm" not in settings.given and "fedbn" in names:
        changes["batchnorm"] = "average"  # whatever a preset says, since each client's own statistics are the method
    elif "batchnorm" not in settings.given and settings.freeze_backbone:
        changes["batchnorm"] = "frozen"  # they are part of the backbone
    if "clients_per_round" not in settings.given and "sites" in settings.arguments:
        changes["clients_per_round"] = None
    elif "clients_per_round" not in settings.given and settings.clients_per_round:
        changes["clients_per_round"] = max(1, min(settings.clients_per_round, settings.clients))
    return replace(settings, **changes)


def _suiting_the_model(extra_methods: str, settings: Settings) -> str | None:
    """Of a preset's. A user's own module may be no classifier, and a warm start needs a pretrained backbone."""
    if ":" in settings.model:
        return None
    is_pretrained = settings.weights or (settings.pretrained and settings.model not in SMALL)
    return "+".join(name for name in method_names(extra_methods) if name != "afl" or is_pretrained) or None


def clock_of(settings: Settings) -> Clock | None:
    options: dict[str, Any] = {}
    for name, value in settings.arguments.get("clock", {}).items():
        option, _, client = name.partition(".")
        by_client = options.get(option) if isinstance(options.get(option), dict) else {}
        options[option] = {**(by_client or {}), client: value} if client else value
    return Clock(**options) if options else None


def as_config(settings: Settings) -> dict[str, Any]:
    """What config.yaml holds."""
    values = {name: value for name, value in asdict(settings).items() if name in TYPES and name not in ONE_START}
    arguments = {
        method: {name: value for name, value in own.items() if f"{method}.{name}" not in settings.secrets}
        for method, own in settings.arguments.items()
    }
    arguments |= {section: nested(arguments[section]) for section in SECTIONS if section in arguments}
    if clock := clock_of(settings):
        arguments["clock"] = asdict(clock)
    # The trainer would else add its own batch size, which no DataModule uses.
    values = {name: value for name, value in values.items() if name not in settings.replaced}
    values |= {"batch_size": None} if "data" in arguments else {}
    return dict(plain(values | {name: own for name, own in arguments.items() if own}))
