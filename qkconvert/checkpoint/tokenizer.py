"""Carry a tokenizer over unchanged, although the model type that helps to choose its class changes."""

import re
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..errors import InputError, first_line
from ..files import RESTORE, read_json, write_json
from .location import Location

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_FILES = re.compile(
    r"tokenizer(_config\.json|\.json|\.model.*)|vocab\.json|merges\.txt|(special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja|[^/]+\.tiktoken"
)
_PROBES = (
    " leading space",
    "two spaces  1234567 and 3.14",
    "数字、かな、한글 café 🙂",
    "def f():\n\treturn 'I'M'\n\n\n",
)
_CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": " Hi, 42."}]


def tokenizer_files(location: Location, trust_remote_code: bool) -> list[str]:
    def is_code(file: str) -> bool:
        return trust_remote_code and file.startswith("tokenization") and file.endswith(".py")

    return [file for file in location.sizes if _FILES.fullmatch(file) or is_code(file)]


def load_tokenizer(location: Location, config: Any, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    files = tokenizer_files(location, trust_remote_code)
    if not any(file in _VOCABULARIES or file.endswith(".tiktoken") for file in files):
        cause = f"{location.name} has no tokenizer."
        if "tekken.json" in location.sizes:
            cause = f"{location.name} has only tekken.json for a tokenizer, and converting that can shift its ids."
        raise InputError(cause, "Add the model's tokenizer.json and tokenizer_config.json.")
    for file in files:
        location.fetch(file)
    try:
        return _load(location.folder, config, trust_remote_code)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if "trust_remote_code" in str(error):
            cause = f"The tokenizer of {location.name} needs its own code."
            raise InputError(cause, "Read that code, then pass --trust-remote-code.") from error
        raise InputError(f"The tokenizer of {location.name} doesn't load: {first_line(error)}.", RESTORE) from error


def _load(folder: Path, config: Any, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
    )


def copy_tokenizer(
    location: Location, tokenizer: PreTrainedTokenizerBase, folder: Path, config: Any, trust_remote_code: bool
) -> None:
    """Copy the files, pin the class, and prove that a model with this config will get the same ids."""
    for file in tokenizer_files(location, trust_remote_code):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(location.fetch(file), folder / file)
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    pinned = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")  # 4.x knows only this
    if str(settings.get("tokenizer_class")).removesuffix("Fast") != pinned.removesuffix("Fast"):
        write_json(path, settings | {"tokenizer_class": pinned})
    if difference := tokenizer_difference(tokenizer, _load(folder, config, trust_remote_code)):
        raise InputError(
            f"Under the new model type, the tokenizer of {location.name} would differ in {difference}.",
            "Load it with AutoTokenizer, save it into the source folder with save_pretrained, and convert again.",
        )


def tokenizer_difference(
    one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase, ids_only: bool = False
) -> str | None:
    """The first thing that two tokenizers do differently."""
    mine, theirs = _behaviour(one), _behaviour(other)
    aspects = ("its vocabulary", "its ids") if ids_only else mine
    return next((aspect for aspect in aspects if mine[aspect] != theirs[aspect]), None)


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    special = tokenizer.eos_token or ""
    encoded = [tokenizer(text).input_ids for text in (*_PROBES, f"{special}after{special} special")]
    try:
        chat = tokenizer.apply_chat_template(_CHAT, return_dict=False) if tokenizer.chat_template else None
    except Exception:  # a template may raise anything, and is compared as text too
        chat = None
    return {
        "its vocabulary": tokenizer.get_vocab(),
        "its special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id),
        "its ids": encoded,
        "its decoding": [tokenizer.decode(ids) for ids in encoded],
        "its chat template": (tokenizer.chat_template, chat),
        "its padding side": tokenizer.padding_side,
    }
