"""Take the user's folders out of what may be uploaded. A path becomes its base name, and a hub id stays."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]+)?", re.ASCII)  # "owner/name", or "owner/dataset:config"
# All of a path in a sentence but its base name: the "/home/ann/runs/" of "Can't read /home/ann/runs/log.txt."
_FOLDERS = r"""
    (?<![\w/\\.~-])                         # not inside a word, a URL or another path
    (?: (?:{known})[/\\]                    # a folder that we know, which may be relative or hold spaces,
      | (?:~|\.\.?|/[^\s/"'<>]+)/           # or the start of a Unix path,
      | [A-Za-z]:\\ )                       # or a drive
    (?: [^\s/\\"<>]+ [/\\]+ )*
    (?=[^\s/\\"])
"""


def is_path(name: str) -> bool:
    """Whether a model's or a dataset's name is a path rather than a hub id. As in opening it, the disk comes first."""
    return os.path.lexists(name) or not _HUB_ID.fullmatch(name)


def public_name(name: str) -> str:
    return (PurePath(name).name or name) if is_path(name) else name


def without_paths(value: Any, paths: Collection[str]) -> Any:
    """A result, a list or a text, without the folders of any absolute path or of the given `paths`."""
    folders = set()
    for path in [*map(PurePath, paths), Path.home() / "file"]:
        folders |= {str(parent) for parent in path.parents if parent.name}
    known = "|".join(re.escape(folder) for folder in sorted(folders, key=len, reverse=True))
    pattern = re.compile(_FOLDERS.format(known=known or "~"), re.VERBOSE)

    def clean(part: Any) -> Any:
        if type(part) is str and part in paths:
            return PurePath(part).name or part
        if type(part) is str:
            return part if _HUB_ID.fullmatch(part) else pattern.sub("", part)
        if isinstance(part, list):
            return [clean(item) for item in part]
        if isinstance(part, dict):
            return {key: clean(item) for key, item in part.items()}
        if isinstance(part, BaseModel):
            return part.model_copy(update=clean(dict(part)))
        return part

    return clean(value)
