"""The bound on a row, which keeps a malformed file from being loaded whole."""

from ...errors import InputError

MAX_ROW_CHARS = 64_000_000


def check_row_length(length: int, where: str) -> None:
    if length > MAX_ROW_CHARS:
        cause = f"{where}: the row is longer than {MAX_ROW_CHARS:,} characters."
        raise InputError(cause, "Look for a quote that is never closed, or split the row, or save it as plain text.")
