"""What one folder holds. Each file has exactly one role, which decides what becomes of it."""

import re
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import cast

from ..formats.foreign import holds_weights
from ..formats.format import Format
from ..formats.parts import TRAINER_STATE, SavedParts
from ..formats.saves.format import Saves
from ..formats.zero.format import Zero
from ..location import Location
from .tokenizer import tokenizer_files

LICENCES = r"(licen[cs]e|use_policy|notice)[^/]*"
_COMPANIONS = re.compile(
    rf"{LICENCES}|(generation|processor|(video_)?preprocessor)_config\.json"
    r"|modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json|value_head\.(safetensors|bin)",
    re.IGNORECASE,
)
_DESCRIPTIONS = re.compile(r"config\.json|README\.md|qkconvert\.json|(modeling|configuration)_\w+\.py|params\.json")
_FORMATS = (Zero, Saves)  # the first that a folder has supplies its weights and its optimizer


class FileRole(Enum):
    DESCRIPTION = auto()  # the config, the card and model code, which are written anew
    TOKENIZER = auto()
    COMPANION = auto()  # copied with the model: licences, settings for generating and for images, parts around it
    STATE = auto()  # a trainer's, which one of the formats reads and writes
    WEIGHTS = auto()  # the model's own, and any export or earlier checkpoint. A copy would have the old q and k
    OTHER = auto()  # a rescued checkpoint keeps them


class Inventory:
    """It parses a file only when asked about it, and keeps what it found."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._formats = {kind: kind(location) for kind in _FORMATS}
        self.formats: list[Format] = [each for each in self._formats.values() if each.files]

    @cached_property
    def companions(self) -> list[str]:
        files = self.location.sizes
        is_pipeline = "modules.json" in files  # sentence-transformers keeps each step in a folder such as 1_Pooling
        return [file for file in files if _COMPANIONS.fullmatch(file) or (is_pipeline and re.match(r"\d+_\w+/", file))]

    @cached_property
    def parts(self) -> SavedParts:
        """What a run has saved here."""
        saves = cast(Saves, self._formats[Saves])
        return SavedParts(saves, has_own_optimizer=any(each is not saves for each in self.formats))

    def files(self, role: FileRole) -> list[str]:
        return [file for file, own in self._roles.items() if own is role]

    def copy_others(self, folder: Path) -> None:
        """Only into a run's own checkpoint, since they may be as private as the Trainer's arguments."""
        self.location.copy(self.files(FileRole.OTHER), folder)

    @cached_property
    def _roles(self) -> dict[str, FileRole]:
        files = self.location.sizes
        claims = {
            FileRole.DESCRIPTION: filter(_DESCRIPTIONS.fullmatch, files),
            FileRole.TOKENIZER: tokenizer_files(self.location, trust_remote_code=True),
            FileRole.COMPANION: self.companions,
            FileRole.OTHER: self.parts.unread,
            FileRole.STATE: [TRAINER_STATE, *(file for each in self.formats for file in each.files)],
        }
        roles: dict[str, FileRole] = {}
        for role, claimed in claims.items():
            roles = dict.fromkeys(filter(files.__contains__, claimed), role) | roles
        unclaimed = [file for file in files if file not in roles]
        with_weights = {_top_of(file) for file in unclaimed if holds_weights(self.location, file)}
        return roles | {
            file: FileRole.WEIGHTS if _top_of(file) in with_weights else FileRole.OTHER for file in unclaimed
        }


def _top_of(file: str) -> str:
    """A subfolder that holds a model goes or stays as one."""
    return file.partition("/")[0]
