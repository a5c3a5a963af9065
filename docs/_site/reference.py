"""Writes docs/api/ from the docstrings, the signatures and the command line's parsers. Run it by `make reference`."""
# ruff: noqa: SLF001 (argparse has no public way to list a parser's flags)

import argparse
import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from docstring_parser import google

import fl_callbacks
import fl_lightning
from fl_callbacks import analytic
from fl_lightning import authoring, cli, data, guiding, methods, recipe, testing
from fl_lightning.core import messages
from fl_lightning.core.clock import Clock, Timing
from fl_lightning.core.method import HOOKS
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.core.stacking import arranged, stacked
from fl_lightning.experiment import flags, layers, trainer_keys
from fl_lightning.experiment.settings import PRESETS, TYPES, Settings
from fl_lightning.server.schedule import Schedule, asynchronous_method, check_schedule

FOLDER = Path(__file__).resolve().parents[1] / "api"
NOTICE = "<!-- Written by `make reference`. Edit the docstrings or docs/_site/reference.py, not this file. -->"

FAMILIES = {
    "Baselines": "FedAvg Centralised",
    "Client drift": "FedProx Scaffold FedNova FedDyn FedDC MOON FedSAM",
    "Label skew": "FedLC FedNTD FedDisco",
    "Distillation and generators": "FedDistill FedGen FedFTG",
    "Server optimisers": "FedAvgM FedAdam FedYogi DiLoCo",
    "Asynchronous rounds": "FedBuff FedAsync",
    "Selection, fairness and adapters": "PowerOfChoice QFedAvg FedExLoRA",
    "Guidance and curricula": "FedEGG FedCL",
    "Closed-form heads": "AFL Refit",
    "Personalisation": "LocalOnly FineTune FedBN FedPer FedRep Ditto",
    "Privacy": "DP SecureAggregation",
    "Robust aggregation": "Median TrimmedMean Krum GeometricMedian NNM Faults",
    "Compression": "TopK QSGD",
}
MEMBERS = {
    "FederatedTrainer": "fit client_model is_global_zero",
    "AFL": "load_solution add_client remove_client",
    "ImageSet": "with_options",
    "PublicSet": "images",
    "Selection": "choose save load",
    "WideHead": "load attach",
    "Solution": "unregularised solved weight covariance",
    "Secret": "uniform normal",
}
# Classes whose instances the package makes, so that their constructors are not public.
RECEIVED = {
    "Client", "Server", "Upload", "Step", "Visit", "Answers", "Splits", "WideHead", "Solution", "Plan", "Clients",
    "Shard", "Probe", "Publication", "Secret", "UserError",
}  # fmt: skip
ENVIRONMENT = {
    "`FL_LIGHTNING_DATA`": "The default of `--data`.",
    "`FL_LIGHTNING_CACHE`": "The folder for downloads, decoded images, features, an LLM's selections and generated "
    "images; `~/.cache/fl_lightning` by default. Nothing prunes it. Deleting it loses only time, your edits to "
    "selections, and what generated images cost.",
    "`FL_LIGHTNING_STATE`": "The folder for what private runs must not publish, such as their keys; "
    "`~/.local/state/fl_lightning` by default. Resuming a private run needs it.",
    "`HF_ENDPOINT`, `HF_HUB_OFFLINE`": "A mirror of the Hugging Face hub; and, if 1, no downloads at all.",
    "`OPENAI_API_KEY`, `OPENAI_BASE_URL`, `OPENAI_MODEL`": "For `--guide-source llm` and `--guide-data generated`. A "
    "local server needs only the URL.",
    "`WANDB_API_KEY`, `WANDB_MODE`, `WANDB_PROJECT`": "For Weights & Biases.",
}
DOTTED_FLAGS = {
    "`--METHOD.NAME`": "An argument of a [method](methods.md): `--fedprox.mu 0.1`, or `fedprox: {mu: 0.1}` in YAML.",
    "`--clock.NAME`": "An argument of the [Clock](trainer.md#clock), as in `--clock.deadline 30`.",
    "`--model.NAME`, `--data.NAME`": "An argument of your LightningModule or LightningDataModule, as in LightningCLI. "
    "`--lr` and the like also work where a constructor has that name.",
    "`--model-args.NAME`": "An argument of a model class that is given as `--model`, without `class_path` or a "
    "DataModule. Such a class also gets those of `num_classes`, `in_channels`, `image_size`, `lr` (or "
    "`learning_rate`), `momentum`, `weight_decay` and `gradient_clip_val` that its constructor names.",
    "`--sites.SITE.NAME`": "An argument of one site's DataModule: `sites: {north: {NAME: VALUE}}` in YAML. Each site "
    "is a client.",
}


class Undocumented(Exception):
    """A public name, argument or flag has no description."""


def code(text: object) -> str:
    return f"`{text}`"


def literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def link(name: str) -> str:
    return f"[{name}](#{name.lower()})"


def escaped(text: str) -> str:
    """Outside code spans, so that neither GitHub nor MkDocs takes a formula for markup."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(part if part[:1] == "`" else part.replace("*", r"\*").replace("<", "&lt;") for part in parts)


def prose(text: str) -> str:
    """A docstring's paragraphs, lists and indented examples as Markdown."""
    blocks = []
    for block in text.strip().split("\n\n"):
        lines = [block] if block.startswith("    ") else map(escaped, re.split(r"\n(?=- )", block))
        blocks.append("\n".join(lines))
    return re.sub(r"^- (Extra traffic|State|Differences):", r"- **\1:**", "\n\n".join(blocks), flags=re.M)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(escaped(cell).replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]) if lines[1:] else ""


def description_of(name: str, value: Any) -> str:
    """The docstring without its Args and Attributes."""
    text = inspect.cleandoc(value.__doc__ or "")
    if not text or text.startswith(f"{name}("):  # a dataclass makes up the latter
        raise Undocumented(f"{name} has no docstring.")
    description, *sections = re.split(r"^(?:Args|Attributes):\n", text, flags=re.M)
    if any(re.search(r"^\S", section, re.M) for section in sections):
        raise Undocumented(f"{name} has text after its Args or Attributes, where it would be lost.")
    return prose(description)


def described(value: Any, kind: str) -> dict[str, str]:
    """The entries of a docstring's Args (`kind` is "param") or Attributes ("attribute")."""
    entries = google.parse(value.__doc__ or "").params
    return {entry.arg_name: entry.description or "" for entry in entries if entry.args[0] == kind}


def parameters_of(value: Any) -> list[inspect.Parameter]:
    """Without annotations, and with the values of a dataclass's default factories."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    return [
        parameter.replace(annotation=parameter.empty, default=made.get(name, parameter.default))
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self"
    ]


def call_of(path: str, value: Any, *, with_defaults: bool) -> str:
    parameters = parameters_of(value)
    if with_defaults:
        return code(f"{path}{inspect.Signature(parameters)}".replace("'", '"'))
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    return code(f"{path}({', '.join(positional + ['*, ...'] * (len(positional) < len(parameters)))})")


def arguments_table(name: str, value: Any) -> str:
    """A subclass inherits the descriptions of the arguments that it inherits."""
    parameters, meanings = parameters_of(value), dict[str, str]()
    if unknown := described(value, "param").keys() - {parameter.name for parameter in parameters}:
        raise Undocumented(f"{name} describes {min(unknown)}, which is not one of its arguments.")
    for owner in reversed(getattr(value, "__mro__", [value])):
        if owner is value or owner.__module__.startswith("fl_"):
            meanings |= described(owner, "param")
    rows = []
    for parameter in parameters:
        if not meanings.get(parameter.name):
            raise Undocumented(f"{name} does not describe its argument {parameter.name}.")
        is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        default = "" if parameter.default is parameter.empty else code(literal(parameter.default))
        rows.append([code(parameter.name), "required" if is_required else default, meanings[parameter.name]])
    return table(["Argument", "Default", "Meaning"], rows)


class Page:
    def __init__(self, title: str, introduction: str = "") -> None:
        self._blocks, self._anchors = [NOTICE], set[str]()
        self.heading(1, title)
        self.add(introduction)

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"

    def add(self, *blocks: str) -> None:
        self._blocks += filter(None, blocks)

    def heading(self, level: int, name: str, path: str = "") -> None:
        """A name that the page has already is qualified by its owner, so that each anchor is unique."""
        if name.lower() in self._anchors:
            name = ".".join(path.split(".")[-2:])
        self._anchors.add(name.lower())
        self.add(f"{'#' * level} {name}")

    def entry(self, level: int, path: str, value: Any, *, lead: str = "") -> None:
        """A class or function, with the table of its arguments."""
        name = path.rpartition(".")[2]
        self.heading(level, name, path)
        is_called = name not in RECEIVED
        self.add(lead or (call_of(path, value, with_defaults=False) if is_called else code(path)))
        self.add(description_of(name, value), arguments_table(name, value) if is_called else "")
        self.attributes(value)
        self.members(level + 1, name, value, MEMBERS.get(name, "").split())

    def attributes(self, value: Any, heading: str = "Attribute") -> None:
        self.add(
            table([heading, "Meaning"], [(code(name), text) for name, text in described(value, "attribute").items()])
        )

    def members(self, level: int, prefix: str, owner: Any, names: Iterable[str]) -> None:
        """A short function may name its arguments in its text instead of having a table."""
        for name in names:
            value, path = getattr(owner, name), f"{prefix}.{name}"
            self.heading(level, name, path)
            text = description_of(path, value)
            if isinstance(value, property | cached_property):
                self.add(code(path), text)
            elif described(value, "param"):
                self.add(call_of(path, value, with_defaults=False), text, arguments_table(path, value))
            else:
                for parameter in parameters_of(value):
                    if parameter.name not in ("server", "client") and not re.search(rf"`{parameter.name}\b", text):
                        raise Undocumented(f"{path} does not describe its argument {parameter.name}.")
                self.add(call_of(path, value, with_defaults=True), text)

    def exports(self, level: int, module: Any, names: Iterable[str], prefix: str = "") -> None:
        for name in names:
            self.entry(level, f"{prefix or module.__name__}.{name}", getattr(module, name))


def public_members(kind: type) -> list[str]:
    return [name for name in vars(kind) if name[0] != "_"]


def trainer_page() -> Page:
    page = Page(
        "Trainer",
        "Later releases keep these working: the command line; the names in `__all__` of `fl_lightning`, of its "
        "`methods`, `data`, `authoring`, `guiding`, `recipe` and `testing`, and of `fl_callbacks`; and the parts of "
        "`fl_callbacks.analytic` that [the callbacks' page](callbacks.md#least-squares-for-any-features) shows. The "
        "rest is internal.",
    )
    page.exports(2, fl_lightning, dict.fromkeys(["FederatedTrainer", *sorted({*fl_lightning.__all__} - {"partition"})]))
    return page


def method_page() -> Page:
    kind = methods.Method
    page = Page("Method", description_of("Method", kind))
    page.attributes(kind, "Class attribute")
    page.heading(2, "Properties")
    page.members(3, "self", kind, [name for name in public_members(kind) if isinstance(vars(kind)[name], property)])
    page.heading(2, "Hooks")
    page.add(
        "Every hook is optional. They are listed in the order in which they run. The argument `server` is a "
        "[Server](server.md), and `client` is a [Client](client.md)."
    )
    page.members(3, "self", kind, HOOKS)
    page.heading(2, "What hooks take and return")
    page.heading(3, "Message")
    page.add("`fl_lightning.methods.Message`", "A dict of tensors by name.")
    page.exports(3, methods, ["Reply", "Upload", "Change", "Step"])
    page.heading(2, "Helpers for methods")
    page.add(description_of("authoring", authoring))
    page.attributes(authoring, "Constant")
    rest = {name: getattr(authoring, name) for name in authoring.__all__ if name not in (*methods.__all__, "UserError")}
    page.exports(3, authoring, [name for name, value in rest.items() if inspect.isclass(value)])
    page.members(3, authoring.__name__, authoring, [name for name, value in rest.items() if inspect.isfunction(value)])
    return page


def hook_argument_page(kind: type) -> Page:
    page = Page(kind.__name__, description_of(kind.__name__, kind))
    page.attributes(kind)
    page.members(2, kind.__name__.lower(), kind, public_members(kind))
    return page


def server_page() -> Page:
    page = hook_argument_page(methods.Server)
    for kind in (messages.Visit, messages.Answers):
        page.heading(2, kind.__name__)
        page.add(description_of(kind.__name__, kind))
        page.attributes(kind)
    return page


def is_refused(*pair: methods.Method) -> bool:
    """By the rules that need neither a model nor data."""

    def simulate(method: methods.Method, plan: Plan) -> Plan:
        return dataclasses.replace(plan, clients=plan.clients[:1]) if isinstance(method, methods.Centralised) else plan

    names = list("abcdefghij")
    try:
        stack = stacked(pair)
        plan = arranged(Plan([ClientInfo(100)] * len(names), 1, len(names), names=names), stack, simulate)
        if asynchronous_method(stack):
            check_schedule(Schedule(timing=Timing(Clock(), names, 0)), plan, stack)
    except fl_lightning.UserError:
        return True
    return False


def facts_of(method: methods.Method, others: Iterable[methods.Method]) -> str:
    meanings = {getattr(authoring, name): text for name, text in described(authoring, "attribute").items()}
    needs = dict.fromkeys([*method.needs, *[authoring.AUTOMATIC_OPTIMISATION] * authoring.uses(method, "loss")])
    wanted = [meanings[need].removeprefix("For `needs`: ").rstrip(".") for need in needs]
    if authoring.uses(method, "adjust_gradients"):
        wanted.append("an optimiser that takes dense gradients, so not SparseAdam")
    refused = [link(type(other).__name__) for other in others if other is not method and is_refused(method, other)]
    facts = {
        "On the command line": code(f"--method {method.name}"),
        "Paper": "" if method.paper.startswith("(") else method.paper,
        "Needs": "; ".join(wanted),
        "Weighting": "it ignores the clients' sizes in the mean, whatever `weighting` says"
        * (method.weighting == "uniform"),
        "Cannot be stacked with": ", ".join(refused),
    }
    return "\n".join(f"- **{label}:** {escaped(text)}" for label, text in facts.items() if text)


def methods_page() -> Page:
    page = Page("Built-in methods", description_of("methods", methods))
    families = {family: names.split() for family, names in FAMILIES.items()}
    page.add(table(["Family", "Methods"], [(name, ", ".join(map(link, names))) for name, names in families.items()]))
    # FedEGG's gate is refused in a private run, as its docstring says, but FedEGG itself is not.
    required: dict[str, dict[str, Any]] = {"FedEGG": {"dataset": None, "until": 1}, "DP": {"noise_multiplier": 1.0}}
    built = {name: getattr(methods, name)(**required.get(name, {})) for names in families.values() for name in names}
    for family, names in families.items():
        page.heading(2, family)
        for name in names:
            page.entry(3, name, type(built[name]), lead=facts_of(built[name], built.values()))
    page.exports(2, methods, ["built_in"])
    return page


def data_page() -> Page:
    page = Page("Data")
    page.heading(2, "Datasets")
    page.exports(3, data, sorted({*data.__all__} - {"partition"}))
    page.heading(2, "partition")
    page.add(description_of("partition", data.partition))
    page.exports(3, data.partition, data.partition.__all__, "fl_lightning.partition")
    page.heading(2, "Guiding data")
    page.add(description_of("guiding", guiding))
    page.exports(3, guiding, guiding.__all__)
    return page


def callbacks_page() -> Page:
    page = Page("Callbacks", description_of("fl_callbacks", fl_callbacks))
    page.exports(2, fl_callbacks, fl_callbacks.__all__)
    page.heading(2, "Least squares for any features")
    page.add(description_of("analytic", analytic))
    page.exports(3, analytic, analytic.__all__)
    return page


def tools_page() -> Page:
    page = Page("Testing and recipes")
    page.heading(2, "testing")
    page.add(description_of("testing", testing))
    page.heading(3, "CHECKS")
    checks = [(code(check.__name__), description_of(check.__name__, check)) for check in testing.CHECKS]
    page.add(table(["Check", "Passes if"], [(name, text.split("\n")[0]) for name, text in checks]))
    page.exports(3, testing, [name for name in testing.__all__ if name != "CHECKS"])
    page.heading(2, "recipe")
    page.add(description_of("recipe", recipe))
    page.exports(3, recipe, recipe.__all__)
    return page


def sentence(text: str) -> str:
    """A help text as a sentence, with its flags and other literal text as code."""
    text = re.sub(r"(?<![\w`-])(--[a-z][\w.-]*\w|\$[A-Z_]+)", r"`\1`", text.replace("%%", "%"))
    return text[0].upper() + text[1:] + "."


def setting_as_text(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return code(text.lower() if isinstance(value, bool | None) else text) if text else ""


def flag_row(command: str, action: argparse.Action, defaults: Any) -> list[str]:
    if not action.help:
        raise Undocumented(f"{command} does not describe {action.dest}.")
    meaning, _, default = action.help.partition(" (default: ")
    value = getattr(defaults, action.dest) if defaults and action.dest in TYPES else action.default
    if default:
        default = sentence(f" {default.removesuffix(')')}")[1:-1]
    elif action.required:
        default = "required"
    elif value is not None and value is not argparse.SUPPRESS and action.nargs != 0:
        default = setting_as_text(value)
    takes = str(action.metavar or action.dest.upper()) + " ..." * (action.nargs == "+")
    takes = "" if action.nargs == 0 else f"[{takes}]" if action.nargs == "?" else takes
    choices = f" One of {', '.join(map(code, action.choices))}." if action.choices else ""
    return [code(" ".join([*action.option_strings[-1:], takes]).strip()), default, sentence(meaning) + choices]


def add_command(page: Page, name: str, parser: argparse.ArgumentParser) -> None:
    level = 1 + len(name.split())
    page.heading(level, name)
    positionals = [action for action in parser._actions if not action.option_strings]
    usage = " ".join(["fl-lightning", name, *(str(action.metavar or action.dest.upper()) for action in positionals)])
    page.add(code((parser.usage or usage).replace("%(prog)s", f"fl-lightning {name}")))
    page.add(sentence(str(parser.description)), parser.epilog and escaped(sentence(parser.epilog)[:-1]))
    has_settings = name == "train"
    groups = {group.title: group._group_actions for group in parser._action_groups}
    for title, actions in groups.items() if has_settings else [(None, parser._actions)]:
        shown = [action for action in actions if action.dest not in ("help", "step")]
        rows = [flag_row(name, action, Settings if has_settings else None) for action in shown]
        if rows and title:
            page.heading(level + 1, sentence(title)[:-1])
        page.add(table(["Argument", "Default", "Meaning"], rows))
    for step, subparser in subcommands_of(parser).items():
        add_command(page, f"{name} {step}", subparser)


def subcommands_of(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next((action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction)), {})


def commands_page() -> Page:
    page, commands = Page("Commands"), subcommands_of(cli.build_parser())
    page.add(table(["Command", "Purpose"], [(link(n), sentence(str(p.description))) for n, p in commands.items()]))
    page.add("A mistake in the settings or the data ends in one message and exit status 2.")
    for name, parser in commands.items():
        add_command(page, name, parser)
    page.heading(2, "Arguments of methods and classes")
    page.add(table(["Flag", "Sets"], DOTTED_FLAGS.items()))
    page.heading(2, "Presets")
    page.add("What `--preset` changes in `fl-lightning train`. Each recipe has two presets of the same names.")
    changes = {
        name: ", ".join(code(f"{flags.flag_of(key)} {setting_as_text(value)[1:-1]}") for key, value in preset.items())
        for name, preset in PRESETS.items()
    }
    page.add(table(["Preset", "Settings"], [(code(name), text) for name, text in changes.items()]))
    page.heading(2, "Keys of LightningCLI")
    ignored = ", ".join(code(f"trainer.{name}") for name in trainer_keys.WITHOUT_EFFECT)
    rows = [
        ("`model`, `data`", "Read by jsonargparse, as in LightningCLI."),
        ("`optimizer`, `lr_scheduler`", "Replace the module's `configure_optimizers`."),
        *((code(key), f"The same as `{flags.flag_of(name)}`.") for key, name in layers.SHORT_NAMES.items()),
        ("`trainer.callbacks`, `trainer.logger`", "Run on the server, and see a round as an epoch."),
        (f"{ignored}, `trainer.strategy: ddp`", "Ignored, since they do not change the result."),
        *(
            (code(f"trainer.{key}"), f"Refused. Give {instead} instead.")
            for key, instead in trainer_keys.INSTEAD.items()
        ),
        ("`ckpt_path`, and any other `trainer` key that is not at its default", "Refused. Unset it with `null`."),
    ]
    page.add(table(["Key in a `--config` file", "Meaning"], rows))
    page.heading(2, "Environment variables")
    page.add(table(["Variable", "Meaning"], ENVIRONMENT.items()))
    return page


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    written = {
        "trainer": trainer_page(),
        "method": method_page(),
        "client": hook_argument_page(methods.Client),
        "server": server_page(),
        "methods": methods_page(),
        "data": data_page(),
        "callbacks": callbacks_page(),
        "tools": tools_page(),
        "commands": commands_page(),
    }
    return {f"{name}.md": str(page) for name, page in written.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8", newline="\n")
