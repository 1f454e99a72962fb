"""The images that `--data` holds: image files, and rows that name or hold images."""

import base64
import io
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ...errors import InputError, first_line
from ..reading import data_path
from ..reading.columns import CHAT, RawRow
from ..reading.files import ROW_SUFFIXES, file_records, format_suffix
from ..reading.folders import IMAGE_SUFFIXES
from ..reading.hub import dataset_records
from ..reading.token_files import TOKEN_SUFFIXES

LONGEST_SIDE = 768  # pixels, which keeps the tower's work small
MAX_PIXELS = 60_000_000
_WHITE_IS_ZERO = 0
_COLUMNS = ("image", "images", "image_path", "image_url", "file_name", "img")
_MOST_ROWS = 2000  # of a file, so that a large one without images is not read to its end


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


class OwnImages(NamedTuple):
    images: list[Image.Image]
    absent: list[str]  # names in rows that are no files


def read_images(data: str, count: int) -> OwnImages:
    """The first `count` that differ. Nothing is ever downloaded for a row."""
    own, seen = OwnImages([], []), set()
    with pixel_limit():
        for where, found in _candidates(data):
            if isinstance(found, Path) and not os.path.isfile(found):  # noqa: PTH113 - Path's raises for a long name
                own.absent.append(found.name)
                continue
            image = as_displayed(found, where)
            pixels = hash(image.tobytes())
            if pixels not in seen:  # or a held-out one would be fitted
                seen.add(pixels)
                own.images.append(image)
            if len(own.images) == count:
                break
    return own


def has_rows(data: str) -> bool:
    """False for an image, or a folder of nothing else."""
    path = data_path(data)
    return not path.exists() or not all(map(_is_image, _files(path)))


def _candidates(data: str) -> Iterator[RawRow]:
    path = data_path(data)
    is_saved = any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    if is_saved or not path.exists():
        yield from _in_rows(dataset_records(str(path) if is_saved else data, is_saved, _image_columns), path)
        return
    files = _files(path)
    for file in filter(_is_image, files):
        yield RawRow(str(file), file)
    for file in files:
        suffix = format_suffix(file)
        if suffix in ROW_SUFFIXES or (file == path and suffix not in IMAGE_SUFFIXES + TOKEN_SUFFIXES):
            yield from _in_rows(file_records(file, _image_columns), file.parent)


def _files(path: Path) -> list[Path]:
    """The files that aren't hidden, in steps: the start of a large folder would reach only its first subfolder."""
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}")
    files = sorted(filter(Path.is_file, visible))
    step = max(1, len(files) // 64)
    return list(itertools.chain.from_iterable(files[start::step] for start in range(step)))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _image_columns(names: Iterable[str], where: str) -> list[str]:
    return [name for name in names if name.lower() in _COLUMNS + CHAT]


def _in_rows(records: Iterator[RawRow], folder: Path) -> Iterator[RawRow]:
    try:
        for where, record in itertools.islice(records, _MOST_ROWS):
            for found in _within(record, folder, is_image=False):
                yield RawRow(where, found)
    except InputError as error:  # any other fault is reported when the rows are read for their text
        if isinstance(error.__cause__, Image.DecompressionBombError):
            raise too_large(str(folder)) from None


def _within(value: object, folder: Path, is_image: bool) -> Iterator[Any]:
    """The images in a value. `is_image` is whether one is expected here, as it is under the key "image"."""
    if isinstance(value, dict) and is_image and isinstance(value.get("bytes"), bytes):
        yield io.BytesIO(value["bytes"])
    elif isinstance(value, dict):
        is_image_part = "image" in str(value.get("type"))
        for key, part in value.items():
            is_named = str(key).lower() in _COLUMNS or (is_image_part and key in ("path", "url"))
            yield from _within(part, folder, is_image or is_named)
    elif isinstance(value, list):
        for part in value:
            yield from _within(part, folder, is_image)
    elif not is_image:
        return
    elif isinstance(value, Image.Image):
        yield value
    elif isinstance(value, bytes):
        yield io.BytesIO(value)
    elif isinstance(value, str) and value.startswith("data:image/"):
        yield _inline(value)
    elif isinstance(value, str) and _is_image(Path(value)):
        yield folder / value


def _inline(url: str) -> io.BytesIO:
    """The bytes of a data URL. A damaged one gives none, which is then refused as an image."""
    try:
        return io.BytesIO(base64.b64decode(url.partition(",")[2]))
    except ValueError:
        return io.BytesIO()
