"""Where a model's files are: a folder, or a hub repository that is fetched one file at a time."""

import errno
import filecmp
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import SafetensorsFileMetadata, validate_repo_id

from .compat import listing_kept_by_hub_client
from .errors import InputError, MachineError, did_you_mean, first_line
from .families.aliases import ALIASES
from .files import read_json, replacing, write_json
from .progress import warn

_DEPTH = 2  # levels of subfolders that are listed
_MAX_ENTRIES = 20_000  # a subfolder with more holds data or logs, not a part of the model
_TAIL_BYTES = 2**16
_PASSING_FAULTS = (429, 500, 502, 503, 504)
_RETRY_PAUSES_S = (1, 4)
_SMALL_FILES = ["adapter_config.json", "tokenizer*.json"]
_Answer = TypeVar("_Answer")


class Stamp(NamedTuple):
    """What changes when a file does. A copy can keep the first two fields, but not the others."""

    size: int
    written_ns: int
    changed_ns: int
    inode: int


@dataclass(frozen=True)
class Location:
    folder: Path  # for a repository, its snapshot in the hub cache
    sizes: dict[str, int]  # bytes of every file, fetched or not, by relative name
    repo: str | None = None
    revision: str | None = None
    is_part_of_folder: bool = False  # a checkpoint that is a file or a few, beside those of other steps
    _stamps: dict[str, Stamp] = field(default_factory=dict, init=False, compare=False)

    @property
    def name(self) -> str:
        return self.repo or str(self.folder / min(self.sizes) if self.is_part_of_folder else self.folder)

    def is_fetched(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def fetch(self, file: str) -> Path:
        """The file's path, once it is downloaded. Raises if it has changed since it was first fetched."""
        if self.repo and not self.is_fetched(file):
            ask_hub(self.repo, partial(hub.hf_hub_download, self.repo, file, revision=self.revision))
        stamp = _stamp(self.folder / file)
        if self._stamps.setdefault(file, stamp) != stamp:
            raise InputError(
                f"{self.folder / file} changed while it was being read, so the result could mix two models.",
                "If a trainer is saving there, wait until it has done, or copy the folder and pass the copy.",
            )
        return self.folder / file

    def remote_header(self, file: str) -> SafetensorsFileMetadata:
        """The header of a safetensors file on the hub, with no download of its tensors."""
        assert self.repo
        return ask_hub(self.repo, partial(hub.parse_safetensors_file_metadata, self.repo, file, revision=self.revision))

    def stamp(self, file: str) -> Stamp:
        self.fetch(file)
        return self._stamps[file]

    def copy(self, files: Iterable[str], folder: Path) -> None:
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.fetch(file), folder / file)

    def refuse_copies(self, files: Iterable[str]) -> None:
        """For files that each hold one rank's own part. Nothing in them says whose, and any would load as another's."""
        seen: dict[tuple[int, int], str] = {}
        for file in files:
            with self.fetch(file).open("rb") as stream:
                stream.seek(max(0, self.sizes[file] - _TAIL_BYTES))
                twin = seen.setdefault((self.sizes[file], hash(stream.read())), file)
            if twin != file and filecmp.cmp(self.fetch(twin), self.fetch(file), shallow=False):
                cause = f"In {self.name}, {file} is a copy of {twin}, and not its own rank's part."
                raise InputError(cause, "Copy each rank's file from its own node, or use an earlier checkpoint.")

    def check_unchanged(self) -> None:
        for file in list(self._stamps):
            self.fetch(file)


def _stamp(path: Path) -> Stamp:
    try:
        stat = path.stat()
    except OSError:  # whoever reads it will say why
        return Stamp(0, 0, 0, 0)
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """The model's location. The disk comes first, because `models/llama` is also a valid repository id."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if name and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
        if revision:
            raise InputError(f"{name} is a folder, which has no revisions.", "Leave out --revision.")
        return Location(path.resolve(), _list_folder(path))
    if name and os.path.lexists(path):
        if path.suffix.lower() == ".gguf":
            raise InputError(f"{name} is a GGUF file.", "Pass the safetensors model that it was made from.")
        raise InputError(f"{name} is not a folder.", "Pass the folder that holds config.json and the weights.")
    repo = ALIASES.get(name.lower(), name)
    if not is_repo_id(repo) or "/" not in repo:
        remedy = "Pass a model's folder, a hub id such as owner/name, or an alias such as llama-3-8b."
        raise InputError(f"There is no folder, hub id or alias '{name}'.", did_you_mean(name, ALIASES) + remedy)
    try:
        return _locate_on_hub(repo, revision)
    except InputError as error:
        if repo != name or isinstance(error.__cause__, hub_errors.GatedRepoError | hub_errors.RevisionNotFoundError):
            raise
        # Whatever the hub or a proxy said, the name may be a mistyped path.
        nearby = [f"{path.parent}/{entry.name}" for entry in _entries(path.parent)]
        cause = f"There is no folder {name} in {Path.cwd()}. {did_you_mean(name, nearby)}"
        raise MachineError(f"{cause}As a hub id, it failed too:", str(error)) from error


def locate_files(paths: Sequence[Path]) -> Location:
    """Some files of one folder."""
    return Location(paths[0].parent, {path.name: _stamp(path).size for path in paths}, is_part_of_folder=True)


class Deleted(MachineError):
    """A trainer has removed a checkpoint that was being read."""


@contextmanager
def watching(*models: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever goes wrong in the block, say so if the cause is that files of these folders have gone meanwhile."""
    folders = [Path(path) for path in map(os.path.expanduser, models) if path and os.path.isdir(path)]  # noqa: PTH112
    listed = [(folder, folder / file) for folder in folders for file in ("", *_list_folder(folder))]
    try:
        yield
    except Exception as error:
        gone = next((folder for folder, path in listed if not os.path.lexists(path)), None)
        if gone is None:
            raise
        remedy = "Run it again on a checkpoint that is still there. Stop the trainer first, or pass a copy."
        raise Deleted(f"{gone} was deleted while it was being read, as save_total_limit does.", remedy) from error


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    return True


def _list_folder(folder: Path) -> dict[str, int]:
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"Can't list {folder}: {first_line(error)}.", "Check its permissions.") from error
    for subfolder in list(filter(_is_searched, paths)):
        below = list(itertools.islice(_descendants(subfolder, _DEPTH), _MAX_ENTRIES + 1))
        paths += below if len(below) <= _MAX_ENTRIES else []
    sizes = {}
    for path in sorted(paths):
        with suppress(OSError):  # unreadable, or just deleted by a trainer
            if path.is_file():
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
    return sizes


def _descendants(folder: Path, depth: int) -> Iterator[Path]:
    for path in _entries(folder):
        yield path
        if depth > 1 and _is_searched(path):
            yield from _descendants(path, depth - 1)


def _entries(folder: Path) -> Iterator[Path]:
    """The folder's entries, one at a time, or none if it can't be read."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (folder / entry.name for entry in entries)


def _is_searched(path: Path) -> bool:
    return not path.name.startswith(".") and os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises if unreadable


def _locate_on_hub(repo: str, revision: str | None) -> Location:
    snapshot = ask_hub(repo, partial(_snapshot, repo, revision))
    sizes = ask_hub(repo, partial(_list_repository, repo, snapshot))
    return Location(snapshot, _list_unvouched(repo, snapshot) if sizes is None else sizes, repo, snapshot.name)


def _snapshot(repo: str, revision: str | None) -> Path:
    """The revision's folder in the cache, which is named after its commit."""
    try:
        return Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
    except hub_errors.EntryNotFoundError:  # it may hold only an adapter or a tokenizer
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES))


def _list_repository(repo: str, snapshot: Path) -> dict[str, int] | None:
    """The hub's own list of files, never the cache's contents. None if we are offline and no list was kept."""
    kept = snapshot.parents[1] / f"qkconvert-{snapshot.name}.json"
    sizes = read_json(kept) if kept.exists() else listing_kept_by_hub_client(repo, snapshot.name)
    if sizes is not None or hub.is_offline_mode():
        return sizes
    entries = hub.list_repo_tree(repo, revision=snapshot.name, recursive=True)
    sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
    with suppress(OSError), replacing(kept) as scratch:  # for runs offline; a shared cache may be read-only
        write_json(scratch, sizes)
    return sizes


def _list_unvouched(repo: str, snapshot: Path) -> dict[str, int]:
    """The files of a cached copy for which the hub's list wasn't kept.

    One with no README was left by `from_pretrained`, and lacks the licence too. Others come from older clients.
    """
    doubt = f"The hub is set to offline, and the cached copy of {repo} may lack files, such as its licence or template."
    if not (snapshot / "README.md").is_file():
        raise MachineError(doubt, f"Unset HF_HUB_OFFLINE or, to use only what is cached, pass the folder {snapshot}")
    warn(f"{doubt} One run with the hub in reach settles that.")
    return _list_folder(snapshot)


def ask_hub(repo: str, request: Callable[[], _Answer]) -> _Answer:
    """The answer to a call of the hub's client, which itself retries only some of its requests."""
    pauses = iter(_RETRY_PAUSES_S)
    while True:
        try:
            return request()
        except Exception as error:  # the client lets its transport's own errors through
            pause = next(pauses, None) if _status(_unwrapped(error)) in _PASSING_FAULTS else None
            if pause is None:
                raise MachineError(*_explain(_unwrapped(error), repo)) from error
        time.sleep(pause)


def _unwrapped(error: BaseException) -> BaseException:
    """The cause of a failure. Offline, unreachable and forbidden all arrive inside the same type."""
    is_wrapper = isinstance(error, hub_errors.LocalEntryNotFoundError)
    return error.__cause__ if is_wrapper and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(error: BaseException, repo: str) -> tuple[str, str]:
    status = _status(error)
    login = "log in with `hf auth login`"
    if isinstance(error, hub_errors.GatedRepoError):  # before its base class, "not found"
        return (
            f"{repo} is gated.",
            f"Accept its licence at https://huggingface.co/{repo}, wait for access, and {login}.",
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"{repo} has no such revision.", "Give --revision a branch, tag or commit of that repository."
    if isinstance(error, hub_errors.RepositoryNotFoundError) or status == 404:
        return f"{repo} was not found on disk or on the hub.", f"Check the spelling; if it is private, {login}."
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return f"The hub is set to offline, and {repo} is not wholly cached.", "Unset HF_HUB_OFFLINE, or pass a folder."
    if status in (401, 403):
        return f"The hub denied access to {repo} ({status}).", f"Check that your token may read it, or {login}."
    if status == 429:
        return f"The hub is rate-limiting requests for {repo}.", f"Wait a few minutes, or {login} for a higher limit."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"The disk filled up while downloading {repo}.", "Free some space, or point HF_HOME at a larger disk."
    return (
        f"The download of {repo} failed: {first_line(error)}.",
        "Check the connection and run the same command again; finished files are kept.",
    )
