"""Datasets' files, and what to compare of them."""

import io
import os
import pickle
import tarfile
from dataclasses import replace

import numpy as np

from fl_lightning.data import catalog


def content(images):
    return images.pixels.tobytes(), images.targets.tolist(), list(images.classes)


def stand_in(monkeypatch, name):
    """Lets two classes pass for a named dataset."""
    monkeypatch.setitem(catalog.KNOWN, name, replace(catalog.KNOWN[name], classes=2))


def cifar_archive(payload=None):
    data = np.arange(2 * 3072).reshape(2, 3072) // 1024 * 40
    batch = payload or {b"data": data.astype(np.uint8), b"fine_labels": [1, 0]}
    files, buffer = {"train": batch, "test": batch, "meta": {b"fine_label_names": [b"apple", b"bee"]}}, io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, value in files.items():
            member, raw = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(value, 2)
            member.size = len(raw)
            tar.addfile(member, io.BytesIO(raw))
    return buffer.getvalue()


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)
