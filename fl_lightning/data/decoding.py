"""Image files decoded once into one array in the cache."""

import hashlib
import io
import os
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageOps
from tqdm import tqdm

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import FORMAT_VERSION, atomic, write_text

MAX_PIXELS = 50_000_000
LARGEST_DEFAULT_SIDE = 224
IN_MEMORY_BYTES = 1 << 29
SIZE_SAMPLE = 200
Encoded = tuple[str, Path | bytes]  # a name for messages, and the file or its bytes


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fl_lightning"
    return Path(os.environ.get("FL_LIGHTNING_CACHE") or default).expanduser()


@contextmanager
def opened(name: str, source: Path | bytes) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,}")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {name}: {error}. Repair or remove it.") from error


def to_array(image: Image.Image, side: int, channels: int = 3) -> np.ndarray:
    """Upright, 8-bit, on white where transparent, and centre-cropped to a square of `side`."""
    image.draft(None, (2 * side, 2 * side))  # JPEG can decode at a fraction of its size
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float64) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    if image.size != (side, side):
        image = ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(side, side, channels)


def stored_side(sample: Iterable[Encoded], size: int | None) -> int:
    """The images' usual short side, but no more than the model will see."""
    sides: Counter[int] = Counter()
    for name, source in sample:
        with opened(name, source) as image:
            sides[min(image.size)] += 1
    median = sorted(sides.elements())[sides.total() // 2]
    return min(median, size or LARGEST_DEFAULT_SIDE)


def stamp(files: Iterable[Path]) -> str:
    """Changes when a file is added, removed, renamed or rewritten."""
    digest = hashlib.sha256()
    for file in files:
        try:
            status = file.stat()
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from error
        digest.update(os.fsencode(f"{os.path.abspath(file)}/{status.st_size}/{status.st_mtime_ns}"))
    return digest.hexdigest()[:32]


def decode_cached(key: str, count: int, side: int, images: Callable[[], Iterable[Encoded]]) -> tuple[np.ndarray, str]:
    """The RGB pixels of `count` images memory-mapped if they are many, and their hash."""
    folder = cache_folder() / f"images-v{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    path, shape = folder / f"{key}-{side}.npy", (count, side, side, 3)
    with FileLock(path.with_suffix(".lock")):
        try:
            return _loaded(path), path.with_suffix(".sha256").read_text()
        except (OSError, ValueError, EOFError):
            pass  # not decoded yet, or damaged
        needed, free = int(np.prod(shape)), shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"{count:,} images at {side} px need {needed / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB "
                "free. Lower --image-size, or point FL_LIGHTNING_CACHE at a larger disk."
            )
        digest = hashlib.sha256()
        with atomic(path) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for name, source in tqdm(images(), "Decoding images", count, leave=False, disable=not sys.stderr.isatty()):
                with opened(name, source) as image:
                    pixels = to_array(image, side).tobytes()
                file.write(pixels)
                digest.update(pixels)
            write_text(path.with_suffix(".sha256"), digest.hexdigest())
    return _loaded(path), digest.hexdigest()


def _loaded(path: Path) -> np.ndarray:
    """Small sets are read at once, since random reads from a cold file would slow the first rounds."""
    pixels: np.ndarray = np.load(path, mmap_mode="r" if path.stat().st_size > IN_MEMORY_BYTES else None)
    return pixels


def side_of_files(files: Sequence[Path], size: int | None) -> int:
    return stored_side(((str(file), file) for file in files[:: max(1, len(files) // SIZE_SAMPLE)]), size)


def decode_files(files: Sequence[Path], side: int) -> tuple[np.ndarray, str]:
    return decode_cached(stamp(files), len(files), side, lambda: ((str(file), file) for file in files))
