"""Instructions and their answers, for tuning a causal language model."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

from fl_common.errors import UserError
from fl_lightning.data import catalog
from fl_lightning.data.built_in import Names, listed, names_files, required, tokenizer_named
from fl_lightning.data.downloads import found_or_downloaded
from fl_lightning.data.labelled_rows import read_rows, rows_by_client
from fl_lightning.data.table_files import Part, Source
from fl_lightning.data.texts import SimilarLengths

log = logging.getLogger("fl_lightning")
URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/"
FILES = (("train.jsonl", "a3a079b998bb13fa3aa9fc479e1e6dd0"), ("test.jsonl", "6493e22fc90d491ae8da0b88ffcfebae"))
NO_LOSS = -100  # the label that torch's and Hugging Face's losses pass over


class Example(NamedTuple):
    prompt: str
    answer: str
    client: str


def gsm8k(root: Path) -> list[Part]:
    """Cobbe et al., 2021; or any other train.jsonl and test.jsonl in `root`."""
    return [Part(file, split=file.stem) for file in found_or_downloaded(root, ("gsm8k",), URL, FILES)]


def read_examples(
    source: Source | list[Part], columns: Mapping[str, str], column_names: Sequence[str] = ()
) -> dict[str, list[Example]]:
    """By split."""
    rows = read_rows(source, columns, ("instruction", "answer"), column_names=column_names, optional=["context"])
    table = rows.table
    instructions, answers = (table.cells[rows.chosen[kind]] for kind in ("instruction", "answer"))
    contexts = table.cells[rows.chosen["context"]] if "context" in rows.chosen else [""] * len(answers)
    if "" in answers:
        raise UserError(f"{table.path}, {table.place(answers.index(''))}: the answer is empty.")
    if unused := [heading for heading in (*table.cells, *table.others) if heading not in rows.chosen.values()]:
        log.warning(f"Not used from {table.path}: the columns {', '.join(unused)}.")
    examples = dict[str, list[Example]](train=[], val=[], test=[])
    for client, own in rows_by_client(rows.clients, rows.splits, np.zeros(len(answers))).items():
        for split, numbers in own.items():
            for row in np.sort(numbers):
                examples[split].append(Example(prompt_of(instructions[row], contexts[row]), answers[row], client))
    return examples


def prompt_of(instruction: str, context: str = "") -> str:
    if context:
        return f"Instruction:\n{instruction}\n\nContext:\n{context}\n\nAnswer:\n"
    return f"Instruction:\n{instruction}\n\nAnswer:\n"


def pad(samples: Sequence[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """On the right, where no real token of a causal model sees it."""
    ids, labels = zip(*samples, strict=True)
    return {
        "input_ids": pad_sequence(list(ids), batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(own) for own in ids], batch_first=True),
        "labels": pad_sequence(list(labels), batch_first=True, padding_value=NO_LOSS),
    }


class Instructions(LightningDataModule):
    """A LightningDataModule of prompts and answers, as batches of `input_ids`, `attention_mask` and `labels`.

    It needs the extra `[text]`. Only an answer and the end-of-text token after it count in the loss. All held-out rows
    go to the server.

    Args:
        tokenizer: A Hugging Face tokenizer's name on the hub, or its folder.
        data: The files, as for `Tables`.
        instruction_column: The column of instructions. By default it is named instruction, question or prompt.
        answer_column: The column of answers. By default it is named answer, response, output or completion.
        context_column: The column of text that follows the instruction, or "none". By default it is named context or
            input.
        client_column: The column that says which client a row belongs to, or "none".
        split_column: The column that marks the splits, as for `Tables`.
        column_names: The names of the columns, for files without a header.
        max_length: The most tokens of a row that are kept. A row whose prompt takes them all is not used.
        batch_size: The batch size of training and evaluation. A training batch holds rows of similar length.
        weigh_by: Whether a client's weight in the mean is the number of its answers' "tokens" or of its "rows". A
            method under which all clients count equally needs "rows".
        download: "gsm8k" reads that dataset from the folder `data`, and downloads it if it is missing. If `data` names
            a file, that is read instead.
    """

    def __init__(
        self,
        tokenizer: str,
        data: str | dict[str, str] | None = None,
        instruction_column: str = "auto",
        answer_column: str = "auto",
        context_column: str = "auto",
        client_column: str = "auto",
        split_column: str = "auto",
        column_names: Names = "",
        max_length: int = 512,
        batch_size: int = 4,
        weigh_by: Literal["tokens", "rows"] = "tokens",
        download: Literal["gsm8k"] | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer, self.data, self.max_length, self.batch_size = tokenizer, data, max_length, batch_size
        self._columns = {"instruction": instruction_column, "answer": answer_column, "context": context_column}
        self._columns |= {"client": client_column, "split": split_column}
        self._column_names, self._weigh_by, self._download = listed(column_names), weigh_by, download

    @cached_property
    def _read(self) -> dict[str, list[tuple[Tensor, Tensor, str]]]:
        """The tokens, labels and client of each row, by split and shortest first."""
        tokenizer = tokenizer_named(self.tokenizer)
        if tokenizer.eos_token_id is None:
            raise UserError(
                f"The tokenizer {self.tokenizer} has no end-of-text token (eos_token), which must end each answer. "
                "Use another tokenizer."
            )
        is_named = self._download and not names_files(self.data)
        source = gsm8k(catalog.data_folder(self.data)) if is_named else required(self.data)  # type: ignore[arg-type]
        examples = read_examples(source, self._columns, self._column_names)
        return {split: self._tokenised(tokenizer, own, split) if own else [] for split, own in examples.items()}

    def _tokenised(self, tokenizer: Any, examples: list[Example], split: str) -> list[tuple[Tensor, Tensor, str]]:
        # Each by itself, so that no token spans the end of a prompt.
        prompts = tokenizer([own.prompt for own in examples], verbose=False)["input_ids"]
        answers = tokenizer([own.answer for own in examples], add_special_tokens=False, verbose=False)["input_ids"]
        samples = []
        for prompt, answer, example in zip(prompts, answers, examples, strict=True):
            if len(prompt) < self.max_length:
                ids = torch.tensor([*prompt, *answer, tokenizer.eos_token_id][: self.max_length])
                labels = ids.clone()
                labels[: len(prompt)] = NO_LOSS
                samples.append((ids, labels, example.client))
        if not samples:
            raise UserError(f"Every {split} prompt has {self.max_length} tokens or more. Raise max_length.")
        if too_long := len(examples) - len(samples):
            log.warning(
                f"{too_long:,} {split} rows are not used, since their prompts have {self.max_length} tokens or more. "
                "Raise max_length to use them."
            )
        return sorted(samples, key=lambda sample: len(sample[0]))

    @cached_property
    def _datasets(self) -> dict[str, Any]:
        return {split: [sample[:2] for sample in samples] for split, samples in self._read.items()}

    def client_ids(self, split: str) -> list[str]:
        return [client for _, _, client in self._read[split]] if split == "train" else []

    def aggregation_weight(self, sample: tuple[Tensor, Tensor]) -> int | None:
        return int((sample[1] != NO_LOSS).sum()) if self._weigh_by == "tokens" else None

    def train_dataloader_of(self, rows: Sequence[int]) -> DataLoader[Any]:
        batches = SimilarLengths(len(rows), self.batch_size)
        return DataLoader(Subset(self._datasets["train"], rows), batch_sampler=batches, collate_fn=pad)

    def train_dataloader(self) -> DataLoader[Any]:
        return self.train_dataloader_of(range(len(self._datasets["train"])))

    def _evaluation_loader(self, split: str) -> Any:
        samples = self._datasets[split]
        return DataLoader(samples, self.batch_size, collate_fn=pad) if samples else []

    def val_dataloader(self) -> Any:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loader("test")
