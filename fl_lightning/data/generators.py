"""The random generators that datasets and transforms hold, as those of MONAI and Albumentations do.

Left alone, their draws would depend on what a worker read before, and on when the run was resumed.
"""

import logging
import random
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fl_common.isolation import derive_seed

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# The trainer seeds these anyway, and dropout draws from one of them.
GLOBAL_GENERATORS = (torch.default_generator, np.random.normal.__self__, random.random.__self__)  # type: ignore[attr-defined]
DEAD_ENDS = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, ModuleType, logging.Logger)
OUTSIDE_CLASSES = {"Trainer", "LightningModule"}
MOST_MEMBERS = 100  # of a container, unless one of them holds a generator; a list of samples may be very long
LIBRARY_FOLDERS = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def seed_generators(generators: Sequence[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        seed_generator(generator, derive_seed(seed, number))


def generators_in(*holders: Any) -> list[Any]:
    """Those in their attributes, containers and closures, and the globals that the user's code names. The order is
    the same in every process."""
    found: list[Any] = []
    seen = {id(generator): generator for generator in GLOBAL_GENERATORS}
    waiting = deque[Iterable[Any]]([holders])
    while waiting:
        for value in waiting.popleft():
            if isinstance(value, DEAD_ENDS) or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, GENERATORS):
                found.append(value)
            else:
                waiting.append(_members_of(value))
    return found


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        first = list(islice(members, MOST_MEMBERS))
        is_long = len(value) > MOST_MEMBERS
        holds_objects = any(hasattr(member, "__dict__") and not isinstance(member, DEAD_ENDS) for member in first)
        return members if is_long and holds_objects and _hold_generators(first) else first
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return _named_by(value)
    if isinstance(value, type):
        return _of_class(value)
    if _is_outside(type(value)):
        return ()
    return [*getattr(value, "__dict__", {}).values(), type(value)]


def _hold_generators(objects: Sequence[Any]) -> bool:
    """Looks only at their own attributes and one step further, since they may point back at their container."""
    attributes = [value for own in objects for value in getattr(own, "__dict__", {}).values()]
    further = [value for own in attributes for value in getattr(own, "__dict__", {}).values()]
    is_dataset = any(isinstance(own, torch.utils.data.Dataset) for own in objects)
    return is_dataset or any(isinstance(value, GENERATORS) for value in (*attributes, *further))


def _is_outside(kind: type) -> bool:
    return any(base.__name__ in OUTSIDE_CLASSES for base in kind.__mro__)


def _of_class(kind: type) -> Iterator[Any]:
    for base in () if _is_outside(kind) else kind.__mro__:
        for name, member in vars(base).items():
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(member, FunctionType):
                if name != "__init__":  # it has run, and what it names may belong to other clients
                    yield member
            elif not name.startswith("__"):
                yield member


def _named_by(function: FunctionType) -> Iterator[Any]:
    is_the_users = not function.__code__.co_filename.startswith(LIBRARY_FOLDERS)
    if not is_the_users and "<locals>" not in function.__qualname__:
        return
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    yield from function.__defaults__ or ()
    if is_the_users:
        yield from _globals_in(function.__code__, function.__globals__)


def _globals_in(code: CodeType, known: Mapping[str, Any]) -> Iterator[Any]:
    yield from (known[name] for name in code.co_names if name in known)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_in(inner, known)
