"""Decoded images, held once as uint8 and prepared by the batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fl_common.errors import UserError
from fl_common.isolation import CPU

GPU_MEMORY_SHARE = 0.25


@dataclass(eq=False, repr=False)
class ImageSet(Dataset[tuple[Tensor, int]]):
    """A Dataset of (image, label) pairs that holds the images as one uint8 array.

    Images come out resized, scaled to [0, 1], and then normalised.

    Args:
        pixels: A uint8 array of shape (count, height, width, 1 or 3 channels). It may be memory-mapped.
        targets: The label of each image.
        classes: The name of each class.
        size: The side that images are resized to. By default they keep their size.
        mean: The mean to subtract from each channel. Images get as many channels as it has entries.
        std: The standard deviation to divide each channel by.
        augment: Whether to shift and mirror images at random in training.
        digest: A text that identifies the pixels. By default it is their hash.
        resize: "torch" resizes bilinearly on the device. "pillow" resizes on the CPU and rounds to whole levels, as
            torchvision's `Resize` does.
    """

    reads_whole_batches: ClassVar[bool] = True  # see data.shard

    pixels: np.ndarray
    targets: np.ndarray
    classes: Sequence[str]
    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    augment: bool = False
    digest: str = ""
    resize: str = "torch"
    _on_device: dict[torch.device, Tensor | None] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.pixels.dtype != np.uint8 or self.pixels.ndim != 4 or self.pixels.shape[3] not in (1, 3):
            raise UserError("Pixels must be a uint8 array of shape (count, height, width, 1 or 3 channels).")
        self.targets = np.array(self.targets, dtype=np.int64)
        if len(self.targets) != len(self.pixels):
            raise UserError(f"There are {len(self.pixels)} images but {len(self.targets)} labels.")
        self.digest = self.digest or hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()
        self.channels = len(self.mean) if self.mean else self.pixels.shape[3]
        mean, std = torch.tensor(self.mean or [0.0]), torch.tensor(self.std or [1.0])
        self._gain, self._offset = (1 / (255 * std)).view(-1, 1, 1), (-mean / std).view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        images, labels = self.batch(np.array([index]), CPU, training=True)
        return images[0], int(labels[0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    def with_options(self, **changes: Any) -> "ImageSet":
        """Return a set with the same pixels, and these `changes` to `size`, `mean`, `std`, `resize` or `augment`."""
        return replace(self, **changes)

    def fingerprint(self) -> str:
        options: tuple[Any, ...] = (self.digest, self.pixels.shape, self.size, self.mean, self.std, self.augment)
        if self.resize == "pillow":
            options += (self.resize,)
        return hashlib.sha256(repr(options).encode() + self.targets.tobytes()).hexdigest()

    def batch(self, indices: np.ndarray, device: torch.device, *, training: bool) -> tuple[Tensor, Tensor]:
        pixels = self._gather(indices, device)
        if self.augment and training:
            pixels = _shifted_and_mirrored(pixels)
        images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        if images.shape[1] > self.channels:
            images = images.mean(1, keepdim=True)
        offset, gain = (part.to(device, non_blocking=True) for part in (self._offset, self._gain))
        images = torch.addcmul(offset, images, gain)
        if self.size and images.shape[2:] != (self.size, self.size):
            images = F.interpolate(images, self.size, mode="bilinear", antialias=self.size < images.shape[2])
        return images, torch.from_numpy(self.targets[indices]).to(device, non_blocking=True)

    def _gather(self, indices: np.ndarray, device: torch.device) -> Tensor:
        if self.resize == "pillow" and self.size:
            resized = [_resized_by_pillow(image, self.size) for image in np.asarray(self.pixels)[indices]]
            return torch.from_numpy(np.stack(resized)).to(device, non_blocking=True)
        if device not in self._on_device:
            fits = device.type == "cuda" and self.pixels.nbytes < GPU_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
            self._on_device[device] = torch.from_numpy(np.array(self.pixels)).to(device) if fits else None
        if (resident := self._on_device[device]) is not None:
            return resident[torch.from_numpy(indices).to(device, non_blocking=True)]
        return torch.from_numpy(np.asarray(self.pixels)[indices]).to(device, non_blocking=True)


def _resized_by_pillow(pixels: np.ndarray, side: int) -> np.ndarray:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)).reshape(side, side, -1)


def _shifted_and_mirrored(pixels: Tensor) -> Tensor:
    count, height, width, _ = pixels.shape
    reach = max(1, height // 8)
    rows = torch.arange(height) + torch.randint(2 * reach + 1, (count, 1))
    columns = torch.arange(width) + torch.randint(2 * reach + 1, (count, 1))
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    index = (torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :])
    padded = F.pad(pixels, (0, 0, reach, reach, reach, reach))
    return padded[tuple(part.to(pixels.device, non_blocking=True) for part in index)]


@dataclass(frozen=True)
class Splits:
    """The dataset that `load` returns.

    Attributes:
        train: The training images, as an `ImageSet`.
        test: The test images, or None.
        client_ids: The client of each training image, if the data names it.
        test_client_ids: The client of each test image, if the data names it.
        validation_size: The number of validation samples, which are used for neither training nor testing.
        has_clients_test_samples: Whether the data names a client for any test sample.
    """

    train: ImageSet
    test: ImageSet | None
    client_ids: Sequence[str] | None = None
    test_client_ids: Sequence[str] | None = None
    validation_size: int = 0
    has_clients_test_samples: bool = False
