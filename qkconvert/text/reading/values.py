"""Read one value of a row, whichever format it came from, as text."""

import math
import re
import reprlib
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any

from ...errors import InputError
from .columns import normalise

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class ShapeError(InputError):
    """A fault inside a row. The caller adds which row it is."""


def is_blank(value: object) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value))


def filled_fields(record: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """The wanted fields that are not blank, under their normalised names."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if (name := normalise(str(key))) in wanted and not is_blank(value) and fields.setdefault(name, value) != value:
            raise ShapeError(f"two fields are called '{name}'.", "Rename or remove one.")
    return fields


def first_of(fields: dict[str, Any], names: Iterable[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def as_text(value: object, name: str) -> str:
    if is_blank(value):
        return ""
    if isinstance(value, str):
        # JSON can hold half an emoji, which makes tokenizers fail.
        return value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)
    if isinstance(value, int | float | Decimal):
        return str(value)
    if isinstance(value, bytes):
        return _utf8(value, name)
    if isinstance(value, list):
        return "\n".join(text for part in value if (text := _part_text(part, name)))
    raise _not_text(value, name)


def _part_text(part: object, name: str) -> str:
    """A typed part with no text, such as an image, adds nothing."""
    if part is None or isinstance(part, str):
        return as_text(part, name)
    if isinstance(part, dict) and (fields := filled_fields(part, ("type", "text", "content"))):
        return as_text(fields.get("text", fields.get("content")), name)
    raise _not_text(part, name)


def _utf8(value: bytes, name: str) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise ShapeError(f"'{name}' holds bytes that are not UTF-8.", "Store it as a string.") from None


def _not_text(value: object, name: str) -> ShapeError:
    remedy = "Make it a string; from pandas, export with orient='records'."
    return ShapeError(f"'{name}' holds {reprlib.repr(value)}, which is not text.", remedy)
