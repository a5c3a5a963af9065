"""Requests and answers as bytes: tensors and JSON, so that reading them never runs code."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Protocol

from fl_callbacks.maths.wide_head import WideHead
from fl_common.errors import UserError
from fl_common.files import tree_from_bytes, tree_to_bytes
from fl_lightning.core.failures import ClientError
from fl_lightning.core.global_model import Extras
from fl_lightning.core.logged import Logged
from fl_lightning.core.messages import Change, Gram, Job, Reply, Upload
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.core.publication import Publication
from fl_lightning.site.preparation import Findings


class Link(Protocol):
    """A connection between the server and one site, such as an end of `multiprocessing.Pipe`."""

    def send_bytes(self, content: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


@dataclass
class SiteFailure:
    message: str
    is_users_mistake: bool

    def exception(self) -> Exception:
        return (UserError if self.is_users_mistake else ClientError)(self.message)


_KINDS = (Change, ClientInfo, Extras, Findings, Gram, Job, Logged, Plan, Publication, Reply, SiteFailure, Upload)
_BY_NAME = {kind.__name__: kind for kind in _KINDS}
_MARK = "an object of the class"


def send(link: Link, message: Any) -> None:
    link.send_bytes(tree_to_bytes(_as_tree(message)))


def receive(link: Link) -> Any:
    return _from_tree(tree_from_bytes(link.recv_bytes()))


def _as_tree(value: Any) -> Any:
    if isinstance(value, WideHead):
        return {_MARK: "WideHead", **value.as_tree()}
    if type(value) in _KINDS:
        members = {field.name: _as_tree(getattr(value, field.name)) for field in fields(value)}
        return {_MARK: type(value).__name__, **members}
    if isinstance(value, Mapping):
        return {key: _as_tree(member) for key, member in value.items()}
    return list(map(_as_tree, value)) if isinstance(value, list) else value


def _from_tree(tree: Any) -> Any:
    if isinstance(tree, list):
        return list(map(_from_tree, tree))
    if not isinstance(tree, dict):
        return tree
    members = {key: _from_tree(member) for key, member in tree.items() if key != _MARK}
    if _MARK not in tree:
        return members
    return WideHead.from_tree(members) if tree[_MARK] == "WideHead" else _BY_NAME[tree[_MARK]](**members)
