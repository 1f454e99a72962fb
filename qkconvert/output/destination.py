"""Check that writing to `--out` can harm nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError, MachineError, first_line
from .manifest import changed_entries, seal

__all__ = ["LOCK_FILE", "STAGE_ENTRIES", "check_free", "check_out", "check_page", "partial_folder", "seal"]

LOCK_FILE = "qkconvert.lock"
# All that a run of any release puts in OUT.partial.
STAGE_ENTRIES = {LOCK_FILE, "job", "job.json", "files", "state", "shard", "replaced"}
_NAMES_SHOWN = 5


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
            if not written.exists():
                continue
            for link in _links(source):
                if _holds(written, Path(os.path.realpath(link))):
                    raise InputError(f"The input {link} is a link into {written}.", "Change --out.")


def _links(folder: Path, follow: bool = True) -> Iterator[Path]:
    """The symbolic links under a folder, and those directly in the folders that they name."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if os.path.islink(path):  # noqa: PTH114 - Path.is_symlink raises in a folder that can't be searched
                yield path
                if follow:
                    yield from _links(path, follow=False)
        if not follow:
            return


def _holds(outer: Path, inner: Path) -> bool:
    """Whether `inner` is or lies in `outer`. It goes by identity, which sees through bind mounts and letter case."""
    paths = filter(os.path.exists, (inner, *inner.parents))
    return outer.exists() and any(path.samefile(outer) for path in paths)


def check_free(out: Path, overwrite: bool) -> None:
    """Refuse if replacing `out` would lose anything. It raises MachineError, so that a finished run keeps its work."""
    _check_stage(partial_folder(out))
    if os.path.ismount(out):
        raise MachineError(f"{out} is a mount point, which can't be replaced.", "Give --out a folder inside it.")
    if not os.path.lexists(out) or _is_empty_folder(out):
        return
    if out.is_symlink() or (foreign := changed_entries(out, quick=not overwrite)) is None:
        cause = f"{out} exists, and qkconvert didn't write it, or its qkconvert.json was changed."
        raise MachineError(cause, "Move or remove it yourself, or change --out.")
    if foreign:
        cause = f"{out} holds what was added or changed after qkconvert wrote it: {_some(foreign)}."
        raise MachineError(cause, "Move that elsewhere and run again with --overwrite, or change --out.")
    if not overwrite:
        cause = f"{out} already holds a converted model."
        raise MachineError(cause, "Pass --overwrite to replace it, or change --out.")


def _check_stage(partial: Path) -> None:
    if not os.path.lexists(partial) or _is_empty_folder(partial):
        return
    if partial.is_symlink() or not (partial / LOCK_FILE).exists():
        raise MachineError(f"{partial} is in the way, and qkconvert didn't write it.", "Move it, or change --out.")
    if foreign := sorted(path.name for path in partial.iterdir() if path.name not in STAGE_ENTRIES):
        cause = f"{partial} holds what qkconvert didn't write: {_some(foreign)}."
        raise MachineError(cause, "Move that elsewhere and run again, or change --out.")


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not any(path.iterdir())
