"""Check that writing to `--out` can harm nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError, first_line
from ..results.record import RECORD_FILE

LOCK_FILE = "qkconvert.lock"


def partial_folder(out: Path) -> Path:
    return out.parent / f"{out.name}.partial"


def check_out(out: str | os.PathLike[str], *inputs: str | Path | None, overwrite: bool) -> Path:
    """The resolved path of an output folder."""
    with _resolved(out, inputs) as path:
        check_free(path, overwrite)
    return path


def check_page(out: str | os.PathLike[str], marker: bytes, *inputs: str | Path | None, overwrite: bool) -> Path:
    """The resolved path of an output file. One that opens with `marker` is ours, and quick to make again."""
    with _resolved(out, inputs) as path:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file.", "Give --out a name such as report.html.")
        if path.exists() and not overwrite:
            with path.open("rb") as file:
                if marker not in file.read(512):
                    raise InputError(
                        f"{path} exists, and qkconvert didn't write it.", "Pass --overwrite, or change --out."
                    )
    return path


@contextmanager
def _resolved(out: str | os.PathLike[str], inputs: tuple[str | Path | None, ...]) -> Iterator[Path]:
    try:
        path = Path(out).expanduser().resolve()
        _check_apart(path, [Path(source).expanduser().resolve() for source in inputs if source])
        yield path
        parent = next(parent for parent in path.parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Can't write to {parent}.", "Give --out a path in a writable folder.")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Can't use --out {out}: {first_line(error)}.", "Give it another path.") from error


def _check_apart(out: Path, inputs: list[Path]) -> None:
    for source in inputs:
        for written in (out, partial_folder(out)):
            if _holds(written, source) or _holds(source, written):
                cause = f"--out {out} is, holds or lies inside the input {source}."
                raise InputError(cause, "Choose a folder elsewhere; inputs are never written to.")


def _holds(outer: Path, inner: Path) -> bool:
    """By identity rather than by name, which also sees through bind mounts and letter case."""
    return outer.exists() and any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def check_free(out: Path, overwrite: bool) -> None:
    partial = partial_folder(out)
    if partial.exists() and not _is_empty_folder(partial) and not (partial / LOCK_FILE).exists():
        raise InputError(f"{partial} is in the way, and qkconvert didn't write it.", "Move it, or change --out.")
    if os.path.ismount(out):
        raise InputError(f"{out} is a mount point, which can't be replaced.", "Give --out a folder inside it.")
    if not out.exists() or _is_empty_folder(out):
        return
    if not (out / RECORD_FILE).is_file():
        raise InputError(f"{out} exists, and qkconvert didn't write it.", "Remove it yourself, or change --out.")
    if not overwrite:
        raise InputError(f"{out} already holds a converted model.", "Pass --overwrite to replace it, or change --out.")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
