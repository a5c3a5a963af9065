"""Images, tables and texts as LightningDataModules. A model's constructor may name any of their `offers`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Subset, TensorDataset

from fl_common.errors import UserError
from fl_lightning.data import catalog
from fl_lightning.data.heart import read_heart
from fl_lightning.data.images import ImageSet, Splits
from fl_lightning.data.records import Records, read_records
from fl_lightning.data.table_files import SUFFIXES
from fl_lightning.data.texts import Pad, SimilarLengths, banking77, read_texts

Names = list[str] | str  # a list, or one text with commas


def listed(names: Names) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)


class Images(LightningDataModule):
    """A LightningDataModule of labelled images, with pixels from -1 to 1.

    On the command line, a model whose constructor names `num_classes`, `in_channels` or `image_size` receives them.

    Args:
        dataset: The name or the path of a dataset, as for `load`.
        data: The folder in which a named dataset is looked for, and into which it is downloaded.
        image_size: The side that images are resized to.
        batch_size: The batch size of training and evaluation.
        augment: Whether to shift and mirror training images at random.
        classes: The classes in order, as a list or as one text with commas. By default they are those in the data.
        path_column: The column of a CSV or Parquet file that holds the images or their paths.
        label_column: The column of labels.
        split_column: The column that marks rows as train, val or test, or "none".
    """

    offers: ClassVar[tuple[str, ...]] = ("num_classes", "in_channels", "image_size")

    def __init__(
        self,
        dataset: str,
        data: str | None = None,
        image_size: int = 32,
        batch_size: int = 32,
        augment: bool = False,
        classes: Names = "",
        path_column: str = "auto",
        label_column: str = "auto",
        split_column: str = "auto",
    ) -> None:
        super().__init__()
        self.dataset, self.data, self.image_size, self.batch_size = dataset, data, image_size, batch_size
        self.augment, self._classes = augment, listed(classes)
        self._columns = {"path": path_column, "label": label_column, "split": split_column, "client": "none"}

    @cached_property
    def _splits(self) -> Splits:
        options: dict[str, Any] = {"image_size": self.image_size, "columns": self._columns, "classes": self._classes}
        return catalog.load(self.dataset, self.data, **options)

    @property
    def classes(self) -> list[str]:
        return list(self._splits.train.classes)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def in_channels(self) -> int:
        return int(self._splits.train.pixels.shape[3])

    def _viewed(self, images: ImageSet, *, augment: bool) -> ImageSet:
        half = [0.5] * self.in_channels
        return images.with_options(size=self.image_size, mean=half, std=half, augment=augment)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._viewed(self._splits.train, augment=self.augment), self.batch_size, shuffle=True)

    def test_dataloader(self) -> Any:
        test = self._splits.test
        return DataLoader(self._viewed(test, augment=False), self.batch_size) if test else []


class Tables(LightningDataModule):
    """A LightningDataModule of rows of numbers and categories, as batches of standardised features and labels.

    Missing numbers become the mean, and categories become one-hot columns. A column that is ambiguous, such as an id,
    stops the run until `drop` or `categories` names it. On the command line, a model whose constructor names
    `num_classes` or `in_features` receives them.

    Args:
        data: A CSV, TSV, JSON, JSON Lines or Parquet file. Or a folder with a file for each client or split, such as
            north.csv, north_train.csv or north/train.csv. Or a dict with one of those for each client's name.
        label_column: The column to predict. With "auto", it is found by its name.
        client_column: The column that says which client a row belongs to, or "none".
        split_column: The column that marks rows as train, val or test, or "none". If neither it nor the files' names
            mark the splits, a third of each client's rows is its test set.
        column_names: The names of the columns, for files without a header.
        categories: The columns whose numbers stand for categories.
        drop: The columns to leave out.
        regression: Whether the label is a number to predict, rather than a class.
        scale_by: Whether a client's rows are standardised by the training rows of "all" clients, or of that "client".
            The default is "all", except for the heart data.
        batch_size: The batch size of training.
        download: "heart" reads the UCI heart disease data of four hospitals from the folder `data`, and downloads it if
            it is missing. If `data` names a file, that is read instead.
    """

    offers: ClassVar[tuple[str, ...]] = ("num_classes", "in_features")
    evaluation_batch_size = 1024

    def __init__(
        self,
        data: str | dict[str, str] | None = None,
        label_column: str = "auto",
        client_column: str = "auto",
        split_column: str = "auto",
        column_names: Names = "",
        categories: Names = "",
        drop: Names = "",
        regression: bool = False,
        scale_by: Literal["all", "client"] | None = None,
        batch_size: int = 32,
        download: Literal["heart"] | None = None,
    ) -> None:
        super().__init__()
        self.data, self.batch_size = data, batch_size
        self._columns = {"label": label_column, "client": client_column, "split": split_column}
        self._lists = listed(categories), listed(drop), listed(column_names)
        self._regression, self._scale_by, self._download = regression, scale_by, download

    @cached_property
    def records(self) -> Records:
        if self._download and not names_files(self.data):
            records = read_heart(catalog.data_folder(self.data))  # type: ignore[arg-type]
        else:
            records = read_records(required(self.data), self._columns, *self._lists, regression=self._regression)
        return replace(records, scale_by=self._scale_by or records.scale_by)

    @property
    def classes(self) -> list[str]:
        return self.records.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def in_features(self) -> int:
        return len(self.records.feature_names)

    @cached_property
    def _datasets(self) -> dict[str, TensorDataset]:
        clients, datasets = self.records.by_client().values(), {}
        for split in ("train", "val", "test"):
            columns = zip(*(getattr(client, split).tensors for client in clients), strict=True)
            datasets[split] = TensorDataset(*map(torch.cat, columns))
        return datasets

    def client_ids(self, split: str) -> list[str]:
        return [name for name, own in self.records.rows.items() for _ in own[split]]

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._datasets["train"], self.batch_size, shuffle=True)

    def val_dataloader(self) -> Any:
        return DataLoader(rows, self.evaluation_batch_size) if (rows := self._datasets["val"]) else []

    def test_dataloader(self) -> Any:
        return DataLoader(rows, self.evaluation_batch_size) if (rows := self._datasets["test"]) else []


class Texts(LightningDataModule):
    """A LightningDataModule of labelled texts, as batches of `input_ids`, `attention_mask` and `labels`.

    It needs the extra `[text]`. On the command line, a model whose constructor names `num_classes` receives it.

    Args:
        tokenizer: A Hugging Face tokenizer's name on the hub, or its folder.
        data: The files, as for `Tables`.
        text_column: The column of texts. With "auto", it is found by its name.
        label_column: The column of classes.
        client_column: The column that says which client a row belongs to, or "none".
        split_column: The column that marks the splits, as for `Tables`.
        column_names: The names of the columns, for files without a header.
        max_length: The most tokens of a text that are kept.
        batch_size: The batch size of training. A batch holds texts of similar length.
        download: "banking77" reads that dataset from the folder `data`, and downloads it if it is missing. If `data`
            names a file, that is read instead.
    """

    offers: ClassVar[tuple[str, ...]] = ("num_classes",)
    evaluation_batch_size = 64

    def __init__(
        self,
        tokenizer: str,
        data: str | dict[str, str] | None = None,
        text_column: str = "auto",
        label_column: str = "auto",
        client_column: str = "auto",
        split_column: str = "auto",
        column_names: Names = "",
        max_length: int = 128,
        batch_size: int = 16,
        download: Literal["banking77"] | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer, self.data, self.max_length, self.batch_size = tokenizer, data, max_length, batch_size
        self._columns = text_column, label_column, {"client": client_column, "split": split_column}
        self._column_names, self._download = listed(column_names), download

    @cached_property
    def _read(self) -> tuple[dict[str, list[tuple[torch.Tensor, int, str]]], list[str], Pad]:
        """The samples by split and shortest first, the classes, and the collate function."""
        tokenizer = tokenizer_named(self.tokenizer)
        is_named = self._download and not names_files(self.data)
        source = banking77(catalog.data_folder(self.data)) if is_named else required(self.data)  # type: ignore[arg-type]
        texts_read = read_texts(source, *self._columns, self._column_names)
        samples = {}
        for split in ("train", "val", "test"):
            rows = getattr(texts_read, split)
            texts = [text for text, _, _ in rows]
            ids = tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"] if texts else []
            tokenised = [(torch.tensor(own), label, client) for own, (_, label, client) in zip(ids, rows, strict=True)]
            samples[split] = sorted(tokenised, key=lambda sample: len(sample[0]))
        return samples, texts_read.classes, Pad(tokenizer.pad_token_id or 0)

    @cached_property
    def _datasets(self) -> dict[str, Any]:
        return {split: [sample[:2] for sample in samples] for split, samples in self._read[0].items()}

    @property
    def classes(self) -> list[str]:
        return self._read[1]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def client_ids(self, split: str) -> list[str]:
        return [client for _, _, client in self._read[0][split]]

    def train_dataloader_of(self, rows: Sequence[int]) -> DataLoader[Any]:
        batches = SimilarLengths(len(rows), self.batch_size)
        return DataLoader(Subset(self._datasets["train"], rows), batch_sampler=batches, collate_fn=self._read[2])

    def train_dataloader(self) -> DataLoader[Any]:
        return self.train_dataloader_of(range(len(self._datasets["train"])))

    def _evaluation_loader(self, split: str) -> Any:
        samples = self._datasets[split]
        return DataLoader(samples, self.evaluation_batch_size, collate_fn=self._read[2]) if samples else []

    def val_dataloader(self) -> Any:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loader("test")


def names_files(data: str | dict[str, str] | None) -> bool:
    if isinstance(data, dict):
        return True
    path = catalog.data_folder(data)
    return path.is_file() or path.suffix.lower() in SUFFIXES


def required(data: str | dict[str, str] | None) -> str | dict[str, str]:
    if not data:
        raise UserError("Give the file or the folder of the table as --data, or as data.init_args.data.")
    return data


def tokenizer_named(name: str) -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UserError(f'A tokenizer needs {error.name}: pip install "fl-lightning[text]"') from error
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer {name}: {str(error).splitlines()[0]}") from error
