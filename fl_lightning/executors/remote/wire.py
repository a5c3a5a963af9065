"""Requests and answers as bytes: tensors and JSON, so that reading them never runs code."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Protocol, TypeVar, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from fl_callbacks.maths.wide_head import WideHead
from fl_common.files import tree_from_bytes, tree_to_bytes

T = TypeVar("T")
MAX_MESSAGE_MB = 1024
_CLASS = "$class"
_TENSOR_TYPES = (
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.bool, torch.uint8, torch.int8,
    torch.int16, torch.int32, torch.int64,
)  # fmt: skip


class Link(Protocol):
    """A connection between the coordinator and one site, such as an end of `multiprocessing.Pipe`."""

    @property
    def readable(self) -> bool:
        """False once it has refused a message for its length."""

    def send_bytes(self, content: bytes, /) -> None: ...

    def recv_bytes(self, most_bytes: int, /) -> bytes: ...


class Malformed(ValueError):
    """A message is not what its place in the protocol calls for. The text quotes nothing of it."""


def encoded(message: Any) -> bytes:
    return tree_to_bytes(as_tree(message))


def decoded(content: bytes, kind: type[T]) -> T:
    """Every part must have the type that `kind` declares for it. The message cannot choose any other class."""
    try:
        message: T = _read(tree_from_bytes(content), kind, kind.__name__)
    except Malformed:
        raise
    except Exception as error:
        raise Malformed("it is not made of tensors and JSON") from error
    return message


def as_tree(value: Any) -> Any:
    if isinstance(value, WideHead):
        return {_CLASS: "WideHead", **value.as_tree()}
    if is_dataclass(value):
        members = {field.name: as_tree(getattr(value, field.name)) for field in fields(value)}
        return {_CLASS: type(value).__name__, **members}
    if isinstance(value, Mapping):
        return {key: as_tree(member) for key, member in value.items()}
    return list(map(as_tree, value)) if isinstance(value, list) else value


def _read(tree: Any, hint: Any, place: str) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    fitting = [option for option in options if _is_a(tree, option)]
    if not fitting:
        raise Malformed(f"{place} has the wrong type")
    kind, arguments = get_origin(fitting[0]) or fitting[0], get_args(fitting[0])
    if kind is WideHead:
        return WideHead.from_tree(tree)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = _hints_of(kind)
        if tree.keys() != {_CLASS, *hints}:
            raise Malformed(f"{place} has other fields than {kind.__name__}")
        return kind(**{name: _read(tree[name], own, f"{place}.{name}") for name, own in hints.items()})
    if kind is dict:
        keys, values = arguments
        return {_read(key, keys, place): _read(member, values, place) for key, member in tree.items()}
    if kind is list:
        return [_read(member, arguments[0], place) for member in tree]
    if kind is tuple:
        hints_in_turn = [arguments[0]] * len(tree) if arguments[-1] is ... else arguments
        return tuple(_read(member, own, place) for member, own in zip(tree, hints_in_turn, strict=True))
    return tree


def _is_a(tree: Any, hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind is Any:
        return True
    if kind is Literal:
        return isinstance(tree, str) and tree in get_args(hint)
    if kind is WideHead or is_dataclass(kind):
        return isinstance(tree, dict) and isinstance(name := tree.get(_CLASS), str) and name == hint.__name__
    if kind is Tensor:
        return isinstance(tree, Tensor) and tree.layout == torch.strided and tree.dtype in _TENSOR_TYPES
    if kind is float:
        return type(tree) in (int, float)
    return kind in (dict, list, tuple, str, int, bool, NoneType) and type(tree) is kind


@cache
def _hints_of(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}
