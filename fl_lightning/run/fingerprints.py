"""Fingerprints of a run's data and code, which show on resume, and in a sweep, that they have changed."""

import dis
import inspect
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from fl_common.plain_values import digest_of
from fl_lightning.core.method import Method
from fl_lightning.data.client_data import Clients, all_shards
from fl_lightning.data.data_fingerprints import pooled_fingerprint, sample_fingerprint
from fl_lightning.data.shard import Shard, hash_tensors
from fl_lightning.run.constants import assignments
from fl_lightning.run.identity import server_data_of
from fl_lightning.run.inputs import Inputs

MODEL_CODE = "the model's code"
CONSTANTS = "the constants of the user's code"
SIGNATURES = "the keywords and defaults of the user's code"
# These are the same for every seed of an experiment.
DATA, INITIAL_WEIGHTS, ARGUMENTS = "the data", "the initial weights", "which arguments are given"
# Their code counts by its name, so that an upgrade does not stop a resume.
LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    "torch", "torchvision", "torchmetrics", "timm", "lightning", "pytorch_lightning", "lightning_fabric",
    "fl_lightning", "fl_callbacks", "fl_common", "transformers", "peft", "diffusers", "torch_geometric",
}  # fmt: skip


def fingerprints(
    module: nn.Module,
    methods: Sequence[Method],
    clients: Clients,
    server_sets: Mapping[str, Shard],
    collate: Any = None,
) -> dict[str, str]:
    test, val = ([server_sets[split]] if split in server_sets else [] for split in ("test", "val"))
    held_out = [*all_shards(clients.held_out), *val]
    codes = [_Code() for _ in (module, *methods)]
    found = {
        "the training samples": sample_fingerprint(clients.train),
        "the test samples": sample_fingerprint(test),
        **({"the held-out samples": sample_fingerprint(held_out)} if held_out else {}),
        MODEL_CODE: _digest(_layers(module, codes[0])),
        **{
            f"{method.name}'s code": _digest(code.of(type(method)))
            for method, code in zip(methods, codes[1:], strict=True)
        },
        **server_data_of(methods, collate),
    }
    constants = sorted({text for code in codes for text in code.constants()})
    of_the_source = {CONSTANTS: constants, SIGNATURES: [part for code in codes for part in code.signatures]}
    return found | {name: _digest(parts) for name, parts in of_the_source.items() if parts}


def origins_of(module: nn.Module, inputs: Inputs) -> dict[str, str | None]:
    """What a run began from, for its summary. The data's is the same however a seed divides it among the clients."""
    validation = [shard for split, shard in inputs.server_sets.items() if split == "val"]
    pooled = pooled_fingerprint([*inputs.asked_clients.all_shards, *validation]) if inputs.asked_clients.train else None
    loaders = [own.loader for shard in inputs.asked_clients.train for own in shard.members if own.loader is not None]
    kinds = sorted({repr((own.batch_size, own.drop_last, type(own.sampler).__name__)) for own in loaders})
    return {"data_fingerprint": pooled, "loaders": _digest(kinds), "initial_weights": weights_fingerprint(module)}


def weights_fingerprint(module: nn.Module) -> str:
    tensors = [*module.parameters(), *module.buffers()]
    return hash_tensors(own for own in tensors if not (nn.parameter.is_lazy(own) or own.is_meta))[:16]


def code_fingerprint(classes: Iterable[Any]) -> str:
    code = _Code()
    return _digest(
        [*(part for kind in classes for part in code.of(kind)), *sorted(set(code.constants())), code.signatures]
    )


def blueprint(module: Any, code: str | None = None) -> dict[str, Any]:
    """How to build the module again, as far as it shows: its class, its simple arguments, and a hash to check by.
    `code` is the fingerprint of its code, if that is at hand."""
    kind, known = type(module), {**vars(module), **getattr(module, "hparams", {})}
    arguments = {name: known[name] for name in inspect.signature(kind).parameters if _is_plain(known.get(name, kind))}
    settings = [
        (path, name, repr(value))
        for path, layer in module.named_modules()
        for name, value in sorted(vars(layer).items())
        if name != "training" and not name.startswith("_") and _is_plain(value)
    ]
    digest = _digest([code or _digest(_layers(module, _Code())), *settings])
    return {"class": f"{kind.__module__}:{kind.__qualname__}", "arguments": arguments, "hash": digest}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) < 100 and all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _digest(parts: Iterable[Any]) -> str:
    return digest_of(list(parts))


def _name_of(value: Any) -> str:
    """A descriptor passes for a routine, and has no name."""
    return str(getattr(value, "__name__", type(value).__name__))


def _package(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _layers(module: nn.Module, code: "_Code") -> Iterator[Any]:
    for name, layer in module.named_modules():
        yield name, layer.extra_repr() if type(layer).__module__.startswith("torch.nn") else ""
        yield from code.of(type(layer))
        if _package(type(layer)) not in LIBRARIES:
            for function in filter(callable, vars(layer).values()):
                yield from code.of(function)


class _Code:
    """What classes and functions do, without their comments, docstrings or places in a file. It follows the
    functions and classes that they name, and of variables those that hold floats, layers or
    functions; counts and flags are more often the state of a program than a part of its model."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self.signatures: list[Any] = []  # what `of` leaves out, since stored runs hold hashes without it
        self._names: dict[ModuleType, set[str]] = defaultdict(set)  # that the code uses, by the file that may set them

    def constants(self) -> Iterator[str]:
        """Of all that `of` has gone through."""
        for file, names in self._names.items():
            yield from assignments(file, names, is_the_users)

    def of(self, value: Any) -> Iterator[Any]:
        for name in ("fget", "__func__"):
            if inspect.getattr_static(value, name, None):  # a stand-in for a missing package raises at any other look
                value = getattr(value, name)
                break
        value = inspect.unwrap(value) if inspect.isfunction(value) else value
        if not (inspect.isclass(value) or inspect.isroutine(value)):
            yield from self._of_variable(value)
        elif _package(value) in LIBRARIES or not (inspect.isclass(value) or inspect.isfunction(value)):
            yield _name_of(value)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            yield from self._of_class(value) if inspect.isclass(value) else self._of_function(value)

    def _of_variable(self, value: Any) -> Iterator[Any]:
        if type(value) is float:
            yield value
        elif isinstance(value, nn.Module):
            yield [type(layer).__name__ for layer in value.modules()]
        elif isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                yield from self.of(part)
        elif isinstance(value, dict):
            for part in filter(callable, value.values()):
                yield from self.of(part)

    def _of_class(self, kind: type) -> Iterator[Any]:
        if file := sys.modules.get(kind.__module__):
            self._names[file].add(kind.__name__)
        for name, member in sorted(vars(kind).items()):
            if not name.startswith("__") or name in ("__init__", "__post_init__", "__call__"):
                yield from ((name, part) for part in self.of(member))
        for base in kind.__bases__:
            yield from self.of(base)

    def _of_function(self, function: Any) -> Iterator[Any]:
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        yield [default for default in defaults if isinstance(default, int | float | str)]
        own = function.__code__
        parameters = own.co_varnames[: own.co_argcount + own.co_kwonlyargcount]
        self.signatures.append((parameters, [repr(default) for default in defaults if _is_plain(default)]))
        codes, names = [function.__code__], list[str]()
        while codes:
            for instruction in dis.get_instructions(code := codes.pop()):
                argument = instruction.argval
                if instruction.opname == "KW_NAMES":  # whose value Python 3.11 does not look up
                    self.signatures.append(code.co_consts[instruction.arg or 0])
                if isinstance(argument, CodeType):
                    codes.append(argument)
                elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
                    yield instruction.opname, sorted(map(repr, argument)) if type(argument) is frozenset else argument
            names += code.co_names
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        files = [value for value in named if isinstance(value, ModuleType) and is_the_users(value)]
        for file in filter(None, [sys.modules.get(function.__module__), *files]):
            self._names[file].update(names if file in files else _globals_in(function.__code__))
        named += [vars(file)[name] for file in files for name in names if name in vars(file)]
        for value in named:
            is_code = inspect.isclass(value) or inspect.isroutine(value)
            is_foreign = (
                is_code and _package(value) != _package(function) and not is_the_users(inspect.getmodule(value))
            )
            yield from [_name_of(value)] if is_foreign else self.of(value)


def _globals_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _globals_in(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval


def is_the_users(file: ModuleType | None) -> bool:
    path = getattr(file, "__file__", None) or ""
    return bool(path) and not path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")))
