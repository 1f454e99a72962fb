"""Decode one of the user's images to small 8-bit RGB, as a viewer shows it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import InputError, first_line

LONGEST_SIDE = 768  # pixels, which keeps the tower's work small
MAX_PIXELS = 60_000_000
_WHITE_IS_ZERO = 0


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Make pillow refuse a larger image from its header, also where `datasets` is the one that decodes it."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # it warns past this, and raises past twice this
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def too_large(where: str) -> InputError:
    return InputError(f"{where}: an image is past the limit of {MAX_PIXELS:,} pixels.", "Shrink or remove it.")


def as_displayed(source: Any, where: str) -> Image.Image:
    """The image upright, on white, and at most 768 pixels long. `source` is an image, a path or a binary file."""
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bit(image, where)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        if image.mode != mode:
            image = image.convert(mode)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large(where) from None
    except Exception as error:  # pillow's plugins share no base class
        raise InputError(f"{where}: the image can't be read ({first_line(error)}).", "Remove it.") from None


def _eight_bit(image: Image.Image, where: str) -> Image.Image:
    """A grayscale image of more bits, scaled. Pillow's own conversion would clip it to white."""
    pixels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        (bits,) = tags.get(ExifTags.Base.BitsPerSample, (16,))
        gray = (pixels >> (bits - 8)).astype(np.uint8)
    elif image.mode == "F" and pixels.min() >= 0 and pixels.max() <= 1:
        gray = (pixels * 255 + 0.5).astype(np.uint8)
    else:
        cause = f"{where}: the image's values run from {pixels.min():g} to {pixels.max():g}, and it states no white."
        raise InputError(cause, "Save it as a PNG of 8 or 16 bits.")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        gray = 255 - gray
    if "transparency" in image.info:
        gray[pixels == image.info["transparency"]] = 255
    return Image.fromarray(gray)
