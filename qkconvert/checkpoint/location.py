"""Where a model's files are: a folder, or a hub repository that is fetched one file at a time."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from ..errors import InputError, MachineError, did_you_mean, first_line
from ..families.aliases import ALIASES


@dataclass(frozen=True)
class Location:
    folder: Path  # for a repository, its snapshot in the hub cache
    sizes: dict[str, int]  # bytes of every file, fetched or not, by relative name
    repo: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        return self.repo or str(self.folder)

    def is_fetched(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def fetch(self, file: str) -> Path:
        if self.repo and not self.is_fetched(file):
            with hub_failures(self.repo):
                hub.hf_hub_download(self.repo, file, revision=self.revision)
        return self.folder / file


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """Look on disk first, because `models/llama` is also a valid repository id."""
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
    return _locate_on_hub(repo, revision)


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    return True


def _list_folder(folder: Path) -> dict[str, int]:
    try:
        files = [file for entry in folder.iterdir() for file in _entry_and_children(entry) if file.is_file()]
        return {file.relative_to(folder).as_posix(): file.stat().st_size for file in sorted(files)}
    except OSError as error:
        raise InputError(f"Can't list {folder}: {first_line(error)}.", "Check its permissions.") from error


def _entry_and_children(entry: Path) -> list[Path]:
    return list(entry.glob("*")) if entry.is_dir() else [entry]


def _locate_on_hub(repo: str, revision: str | None) -> Location:
    try:
        with hub_failures(repo):
            info = hub.model_info(repo, revision=revision, files_metadata=True, timeout=60)
    except InputError:
        cached = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise
        snapshot = Path(cached).parent
        return Location(snapshot, _list_folder(snapshot), repo, snapshot.name)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    cache = Path(hub.constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"
    if "config.json" in sizes:
        with hub_failures(repo):  # by name rather than commit, so the cache can resolve that name offline
            snapshot = Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
        return Location(snapshot, sizes, repo, snapshot.name)
    return Location(cache / "snapshots" / str(info.sha), sizes, repo, info.sha)


@contextmanager
def hub_failures(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client lets its transport's own errors through
        raise MachineError(*_explain(error, repo)) from error


def _explain(error: BaseException, repo: str) -> tuple[str, str]:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # offline, unreachable and forbidden all arrive wrapped in this one type
    status = getattr(getattr(error, "response", None), "status_code", None)
    login = "log in with `hf auth login`"
    if isinstance(error, hub_errors.GatedRepoError):  # before its base class, "not found"
        return f"{repo} is gated.", f"Request access at https://huggingface.co/{repo}, then {login}."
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
