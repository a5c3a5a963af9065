"""Labelled texts in tables, and their batches."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Sampler

from fl_common.errors import UserError
from fl_lightning.data.downloads import found_or_downloaded
from fl_lightning.data.labelled_rows import read_rows, rows_by_client
from fl_lightning.data.table_files import Part, Source

log = logging.getLogger("fl_lightning")
URL = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/"
FILES = (("train.csv", "cec64185f4197906aabce0781ef9a19b"), ("test.csv", "8dcd9dc31b686c75ec1f24bf23c140cb"))
Labelled = list[tuple[str, int, str]]  # a text, its class and its client


class LabelledTexts(NamedTuple):
    train: Labelled
    test: Labelled
    classes: list[str]
    val: Labelled


def banking77(root: Path) -> list[Part]:
    """Casanueva et al., 2020; or any other train.csv and test.csv in `root`."""
    files = found_or_downloaded(root, ("banking77", "banking_data"), URL, FILES)
    return [Part(file, split=file.stem) for file in files]


def read_texts(
    source: Source | list[Part],
    text_column: str,
    label_column: str,
    others: Mapping[str, str] | None = None,
    column_names: Sequence[str] = (),
) -> LabelledTexts:
    """`others` names the client's and the split's column."""
    given = {"text": text_column, "label": label_column, **(others or {})}
    rows = read_rows(source, given, ("text", "label"), column_names=column_names)
    (classes, labels), table = rows.classes(), rows.table
    texts, by_split = table.cells[rows.chosen["text"]], dict[str, Labelled](train=[], val=[], test=[])
    for client, own in rows_by_client(rows.clients, rows.splits, labels).items():
        for split, numbers in own.items():
            by_split[split] += [(texts[row], int(labels[row]), client) for row in np.sort(numbers)]
    unknown = {label for _, label, _ in by_split["test"]} - {label for _, label, _ in by_split["train"]}
    if unknown and rows.splits is not None:
        raise UserError(f"The test class {classes[min(unknown)]!r} is not among the training classes.")
    if unused := [heading for heading in (*table.cells, *table.others) if heading not in rows.chosen.values()]:
        log.warning(f"Not used from {table.path}: the columns {', '.join(unused)}.")
    log.info(f"{table.path}: {len(texts):,} texts; the label {rows.chosen['label']!r} with {len(classes)} classes.")
    return LabelledTexts(classes=classes, **by_split)


@dataclass
class Pad:
    """Pads each batch to its own longest text."""

    token: int

    def __call__(self, samples: list[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*samples, strict=True)
        ids = torch.nn.utils.rnn.pad_sequence(list(texts), batch_first=True, padding_value=self.token)
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, texts)))[:, None]
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.tensor(labels)}


class SimilarLengths(Sampler[list[int]]):
    """Random batches of samples that are in the order of their length, each from a narrow range: little is padding."""

    def __init__(self, samples: int, batch_size: int) -> None:
        self.samples, self.batch_size = samples, batch_size

    def __len__(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        jittered = torch.arange(self.samples) + 4 * self.batch_size * torch.rand(self.samples)
        batches = jittered.argsort().tensor_split(len(self))
        return (batches[index].tolist() for index in torch.randperm(len(batches)))
