"""The images that `--data` holds: image files, and rows that name or hold images."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet
from PIL import Image, ImageOps

from ..errors import InputError, first_line
from ..text.reading.files import READERS, file_records, format_suffix
from ..text.reading.hub import dataset_records
from ..text.reading.rows import CHAT

LONGEST_SIDE = 768  # pixels, which keeps the tower's work small
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_COLUMNS = ("image", "images", "image_path", "image_url", "file_name", "img", *CHAT)
_MOST_ROWS = 2000  # of a file, so that a large one without images is not read to its end


def read_images(data: str, count: int) -> tuple[list[Image.Image], list[str]]:
    """The first `count`, and the names of any before those that are no files. Nothing is ever downloaded for a row."""
    images, absent, seen = [], [], set()
    for where, found in _candidates(Path(os.path.expanduser(data)), data):  # noqa: PTH111 - as in text.reading
        if isinstance(found, Path) and not os.path.isfile(found):  # noqa: PTH113 - Path.is_file raises for a long name
            absent.append(found.name)
        elif (pixels := hash((image := _opened(found, where)).tobytes())) not in seen:  # or a held-out one is fitted
            seen.add(pixels)
            images.append(image)
        if len(images) == count:
            break
    return images, absent


def has_rows(data: str) -> bool:
    """False for an image, or a folder of nothing else."""
    path = Path(os.path.expanduser(data))  # noqa: PTH111
    return not all(map(_is_image, _files(path))) if path.exists() else True


def _candidates(path: Path, data: str) -> Iterator[tuple[str, Any]]:
    is_saved = any((path / mark).is_file() for mark in ("state.json", "dataset_dict.json"))
    if is_saved or not path.exists():
        yield from _in_rows(dataset_records(str(path) if is_saved else data, is_saved, _image_columns), path)
        return
    files = _files(path)
    yield from ((str(file), file) for file in files if _is_image(file))
    for file in (file for file in files if format_suffix(file) in READERS or file == path):
        yield from _in_rows(_parquet_records(file) if file.suffix == ".parquet" else file_records(file), file.parent)


def _files(path: Path) -> list[Path]:
    """Stepping through a large folder reaches all its subfolders, where its start would reach only the first."""
    if not path.is_dir():
        return [path]
    files = sorted(f for f in path.rglob("*") if f.is_file() and "/." not in f"/{f.relative_to(path).as_posix()}")
    step = max(1, len(files) // 64)
    return [file for start in range(step) for file in files[start::step]]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _image_columns(names: Iterable[str], where: str = "") -> list[str]:
    return [name for name in names if name.lower() in _COLUMNS]


def _parquet_records(file: Path) -> Iterator[tuple[str, object]]:
    table = pyarrow.parquet.ParquetFile(file)
    for batch in table.iter_batches(8, columns=_image_columns(table.schema_arrow.names)):
        yield from ((str(file), record) for record in batch.to_pylist())


def _in_rows(records: Iterator[tuple[str, object]], folder: Path) -> Iterator[tuple[str, Any]]:
    with suppress(InputError, pyarrow.ArrowException):  # reading the rows for their text says what is wrong with them
        for where, record in itertools.islice(records, _MOST_ROWS):
            yield from ((where, found) for found in _within(record, folder, is_image=False))


def _within(value: object, folder: Path, is_image: bool) -> Iterator[Any]:
    """`is_image` is whether an image is expected here, as it is under the key "image"."""
    if isinstance(value, dict) and is_image and isinstance(value.get("bytes"), bytes):
        yield io.BytesIO(value["bytes"])
    elif isinstance(value, dict):
        for key, part in value.items():
            is_named = str(key).lower() in _COLUMNS[:6] or (
                key in ("path", "url") and "image" in str(value.get("type"))
            )
            yield from _within(part, folder, is_image or is_named)
    elif isinstance(value, list):
        yield from (found for part in value for found in _within(part, folder, is_image))
    elif is_image and isinstance(value, bytes | Image.Image):
        yield io.BytesIO(value) if isinstance(value, bytes) else value
    elif is_image and isinstance(value, str) and _is_image(Path(value)):
        yield folder / value


def _opened(found: Any, where: str) -> Image.Image:
    try:
        image = ImageOps.exif_transpose(found if isinstance(found, Image.Image) else Image.open(found))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{where}: the image can't be read ({first_line(error)}).", "Remove it.") from None
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return image
