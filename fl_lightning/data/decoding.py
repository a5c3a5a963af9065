"""Image files decoded once into one array in the cache."""

import hashlib
import io
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageOps
from platformdirs.unix import Unix

from fl_common.console import progress
from fl_common.errors import UserError
from fl_common.files import atomic, write_text
from fl_common.versions import FORMAT_VERSION

MAX_PIXELS = 50_000_000
LARGEST_DEFAULT_SIDE = 224
IN_MEMORY_BYTES = 1 << 29
SIZE_SAMPLE = 200
FAINT = 16  # of 255; what 12 bits come to when they are stored as 16
Encoded = tuple[str, Path | bytes]  # a name for messages, and the file or its bytes


def cache_folder() -> Path:
    return Path(os.environ.get("FL_LIGHTNING_CACHE") or Unix("fl_lightning").user_cache_dir).expanduser()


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


def to_array(image: Image.Image, side: int) -> np.ndarray:
    """Upright, 8-bit RGB, on white where transparent, and centre-cropped to a square of `side`."""
    image.draft(None, (2 * side, 2 * side))  # JPEG can decode at a fraction of its size
    image = ImageOps.exif_transpose(image)
    if (levels := _levels(image)) is not None:
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BILINEAR))


def _levels(image: Image.Image) -> np.ndarray | None:
    """From 0 to 255, for an image of floats or of more than 8 bits."""
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image, dtype=np.float64)
    levels = values * (255 if image.mode == "F" else 1 / 257)
    if not -64 < levels.min() <= levels.max() < 320:  # resampling overshoots a little
        expected = "floats must run from 0 to 1" if image.mode == "F" else "integers must run from 0 to 65,535"
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, where {expected}")
    return levels


def stored_side(sample: Iterable[Encoded], size: int | None) -> int:
    """The images' usual short side, but no more than the model will see."""
    sides, peaks = [], {}
    for name, source in sample:
        with opened(name, source) as image:
            sides.append(min(image.size))
            peaks[name] = 255 if (levels := _levels(image)) is None else levels.max()
    if max(peaks.values()) < FAINT:
        raise UserError(
            f"The images, such as {name}, would be nearly black: they use less than a sixteenth of their value range, "
            "as 12-bit images in 16-bit files do. Scale them to the full range, or save them with 8 bits."
        )
    return min(sorted(sides)[len(sides) // 2], size or LARGEST_DEFAULT_SIDE)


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


def decode_cached(key: str, count: int, side: int, images: Iterable[Encoded]) -> tuple[np.ndarray, str]:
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
            for name, source in progress(images, f"Decoding {count:,} images", count):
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
