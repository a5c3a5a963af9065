"""Atomic writes, and a versioned file format for nested state that never runs code when it is read."""

import json
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file

from fl_common.errors import UserError
from fl_common.json_text import parsed_json
from fl_common.versions import FORMAT_VERSION, check_version


def flush_to_disk(path: Path) -> None:
    """Windows flushes only what is open for writing, and cannot open a folder."""
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a sibling path to write to, which replaces `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if durable:
            flush_to_disk(partial)
        os.replace(partial, path)
        if durable:
            flush_to_disk(path.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Could not write {path}: {error}. Check that the disk has room and the folder is writable. The files "
            "written earlier are intact."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    with atomic(path, durable=durable) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Mapping[str, Any], *, indent: int | None = 2, durable: bool = False) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=indent, ensure_ascii=False)
    write_text(path, text + "\n", durable=durable)


def read_json(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Could not read {path}: {error}") from error
    content = parsed_json(text, path)
    check_version(content.pop("format_version", None) if isinstance(content, dict) else None, path)
    return dict(content)


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], *, durable: bool = False, **metadata: str) -> None:
    with atomic(path, durable=durable) as partial:
        save_file(_separate(tensors), partial, {"format_version": str(FORMAT_VERSION), **metadata})


def _separate(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.clone() if is_view else tensor
        storages.add(storage.data_ptr())
    return separate


def save_tree(path: Path, tree: object, *, durable: bool = False) -> None:
    """Store dicts, lists, tuples, numbers, text, arrays and tensors as safetensors with a JSON outline."""
    tensors = _as_tensors(tree)
    save_tensors(path, tensors, durable=durable, checksum=_checksum(tensors))


def tree_to_bytes(tree: object) -> bytes:
    return save(_separate(_as_tensors(tree)))


def tree_from_bytes(content: bytes) -> Any:
    return _from_tensors(load(content))


def _from_tensors(tensors: Mapping[str, torch.Tensor]) -> Any:
    return _filled(json.loads(tensors["outline"].numpy().tobytes()), tensors)


def _as_tensors(tree: object) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    outline = json.dumps(_outline(tree, tensors))
    # In a tensor, since safetensors limits the size of its header.
    tensors["outline"] = torch.frombuffer(bytearray(outline.encode()), dtype=torch.uint8)
    return tensors


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """Against damage, not against forgery."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        content = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(content.numpy().data, checksum)
    return f"crc32:{checksum:08x}"


def load_tree(path: Path) -> Any:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("format_version", "")
            check_version(int(version) if version.isdigit() else None, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "checksum" in metadata and metadata["checksum"] != _checksum(tensors):
            raise ValueError("its checksum is wrong")
        return _from_tensors(tensors)
    except UserError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"{path} is missing, damaged or was not written by fl-lightning: {error}") from error


def _outline(node: object, tensors: dict[str, torch.Tensor]) -> Any:
    match node:
        case np.generic():
            return node.item()
        case None | bool() | int() | float() | str():
            return node
        case torch.Tensor() if node.is_sparse:  # as the momentum of a sparse embedding
            merged = node.coalesce()
            return {"sparse": _outline([merged.indices(), merged.values(), list(node.shape)], tensors)}
        case torch.Tensor() | np.ndarray():
            key = str(len(tensors))
            tensors[key] = torch.as_tensor(node).detach().cpu()
            return {"tensor" if isinstance(node, torch.Tensor) else "array": key}
        case Mapping():
            return {"dict": [[_outline(key, tensors), _outline(value, tensors)] for key, value in node.items()]}
        case list():
            return [_outline(item, tensors) for item in node]
        case tuple() | set():
            return {"set" if isinstance(node, set) else "tuple": [_outline(item, tensors) for item in node]}
        case Path():
            return {"path": str(node)}
    raise UserError(
        f"A {type(node).__name__} cannot be saved. Keep state in tensors, arrays, numbers, text, lists and dicts."
    )


def _filled(node: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match node:
        case {"tensor": key}:
            return tensors[key]
        case {"sparse": parts}:
            return torch.sparse_coo_tensor(*_filled(parts, tensors), check_invariants=True)
        case {"array": key}:
            return tensors[key].numpy()
        case {"dict": pairs}:
            return {_filled(key, tensors): _filled(value, tensors) for key, value in pairs}
        case {"tuple": items}:
            return tuple(_filled(items, tensors))
        case {"set": items}:
            return set(_filled(items, tensors))
        case {"path": text}:
            return Path(text)
        case list():
            return [_filled(item, tensors) for item in node]
    return node
