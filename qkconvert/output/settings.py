"""Take the user's paths out of the settings files that an output has from its source.

Trainers and older versions of transformers leave them in config.json, tokenizer_config.json and the like.
"""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

from ..errors import InputError
from ..files import read_json, write_json
from ..results.privacy import is_path

_ABSOLUTE_PATH = re.compile(r"(~|/[^/\n]+)/[^\n]+|[A-Za-z]:[/\\][^\n]+")  # "/data/runs/7", "~/run" or "C:\\run"
_PATH_KEY = re.compile(r".*(name_or_path|_file|_dir)")  # where a relative path is known to be one
_TEXT_KEY = re.compile(  # where "/Arts/Music" is a label or a token
    r"id2label|label2id|added_tokens_decoder|chat_template|prompts|stop_strings|.*_tokens?"
)


def remove_paths_from_settings(folder: Path) -> None:
    """A file that holds no path stays as it is, byte for byte."""
    for file in folder.rglob("*config*.json"):
        try:
            settings = read_json(file)
        except InputError:  # nothing of ours reads it, so it is passed on as the source has it
            continue
        if (cleaned := _cleaned("", settings)) != settings:
            write_json(file, cleaned)


def _cleaned(key: str, value: Any) -> Any:
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        # transformers finds a tokenizer's files in its folder, unless such a key says otherwise.
        kept = {name: item for name, item in value.items() if not (name.endswith("_file") and _holds_path(name, item))}
        return {name: _cleaned(name, item) for name, item in kept.items()}
    if isinstance(value, list):
        return [_cleaned(key, item) for item in value]
    return PureWindowsPath(value).name if _holds_path(key, value) else value  # which splits at either slash


def _holds_path(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if _PATH_KEY.fullmatch(key):
        return len(PureWindowsPath(value).parts) > 1 and is_path(value)
    return bool(_ABSOLUTE_PATH.fullmatch(value))
