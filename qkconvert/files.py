"""Read JSON within stated limits, and write files that are whole or absent."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError, first_line, machine_failures

MAX_BYTES = 64 * 2**20  # the index of the largest open mixture of experts is about 10 MB
MAX_HISTORY_BYTES = 2**30  # for a trainer_state.json, which may log every step of a run
MAX_DEPTH = 32
RESTORE = "Restore the file, or download the model again."
SCRATCH_PREFIX = ".qkconvert-scratch-"


def read_json(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MB.", RESTORE)
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise _too_deep(path) from None
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path} as JSON: {first_line(error)}.", RESTORE) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.", RESTORE)
    if _nests_deeper(content, MAX_DEPTH):
        raise _too_deep(path)
    return content


def _nests_deeper(node: dict[str, Any] | list[Any], levels: int) -> bool:
    if levels == 0:
        return True
    children = node.values() if isinstance(node, dict) else node
    return any(_nests_deeper(child, levels - 1) for child in children if isinstance(child, dict | list))


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.", RESTORE)


def flush(path: Path) -> None:
    """Make a file outlast a power cut, before anything is recorded that relies on it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path whose file takes the place of `path` once it is whole."""
    # A folder also catches the writer's own scratch files. Its name is fixed, so a rerun clears what a kill left.
    folder = path.with_name(f"{SCRATCH_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}")
    folder.mkdir(exist_ok=True)
    scratch = folder / path.name
    try:
        scratch.unlink(missing_ok=True)
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for the hidden states of a job that writes no model. TMPDIR chooses the disk."""
    with machine_failures(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="qkconvert-") as folder:
        yield Path(folder)
