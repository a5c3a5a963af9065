"""A guiding set for handwritten digits that needs no download."""

import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fl_lightning.data.images import ImageSet

FONTS = (
    "DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif", "DejaVuSerif-Italic",
    "STIXGeneralBol", "cmss10",
)  # fmt: skip
CANVAS = 96


def rendered_digits(per_class: int = 32, side: int = 8, seed: int = 0) -> ImageSet:
    """Return an `ImageSet` of white digits on black, drawn in Matplotlib's fonts. It needs no download.

    Args:
        per_class: The images of each digit.
        side: The side of an image, in pixels.
        seed: Seeds each digit's random tilt, weight and width.
    """
    import matplotlib

    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = [ImageFont.truetype(str(folder / f"{name}.ttf"), CANVAS // 2) for name in FONTS]
    rng, images = np.random.default_rng(seed), []
    for digit in string.digits:
        for index in range(per_class):
            canvas = Image.new("L", (CANVAS, CANVAS))
            style = {"font": fonts[index % len(fonts)], "anchor": "mm", "stroke_width": int(rng.integers(3))}
            ImageDraw.Draw(canvas).text((CANVAS / 2, CANVAS / 2), digit, fill=255, **style)  # type: ignore[arg-type]
            glyph = canvas.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR)
            glyph = glyph.crop(glyph.getbbox())
            frame = Image.new("L", (round(glyph.height * rng.uniform(0.9, 1.2)), glyph.height))
            frame.paste(glyph, ((frame.width - glyph.width) // 2, 0))
            images.append(np.asarray(frame.resize((side, side), Image.Resampling.BOX)))
    return ImageSet(np.stack(images)[..., None], np.repeat(np.arange(10), per_class), list(string.digits))
