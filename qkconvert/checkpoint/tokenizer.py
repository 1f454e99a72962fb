"""Find and load a model's tokenizer, and tell whether two tokenizers agree."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..errors import InputError, first_line
from ..families.family import RawConfig
from ..files import RESTORE
from ..location import Location
from .tokenizer_probes import first_difference
from .tokenizer_variants import SETTINGS_FILE, TokenizerVariants

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_FILES = re.compile(
    r"tokenizer(_config\.json|\.json|\.model.*)|vocab\.json|merges\.txt|(special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja|[^/]+\.tiktoken"
)
_ANOTHER = "Pass --tokenizer MODEL, naming a folder or hub id that has the model's tokenizer.json."
GENERATION_FILE = "generation_config.json"


def tokenizer_files(location: Location, trust_remote_code: bool) -> list[str]:
    def is_code(file: str) -> bool:
        return trust_remote_code and file.startswith("tokenization") and file.endswith(".py")

    return [file for file in location.sizes if _FILES.fullmatch(file) or is_code(file)]


def load_tokenizer(location: Location, config: Any, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """The tokenizer to run the model with. `TokenizerVariants.of` the result gives the other ways to read its files."""
    _fetch(location, trust_remote_code)
    try:
        tokenizer = TokenizerVariants.load(location.folder, config, trust_remote_code).chosen()
    except RecursionError:  # the id of an empty token is the unknown token's, even if that is the empty one
        raise _empty_tokens(location) from None
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if "trust_remote_code" in str(error):
            cause = f"The tokenizer of {location.name} needs its own code."
            raise InputError(cause, "Read that code, then pass --trust-remote-code.") from error
        remedy = "Install that package, or pass --tokenizer MODEL." if isinstance(error, ImportError) else RESTORE
        raise InputError(f"The tokenizer of {location.name} doesn't load: {first_line(error)}.", remedy) from error
    if tokenizer.unk_token is not None and "" in (tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token):
        raise _empty_tokens(location)
    return tokenizer


def _fetch(location: Location, trust_remote_code: bool) -> None:
    files = tokenizer_files(location, trust_remote_code)
    if not any(file in VOCABULARIES or file.endswith(".tiktoken") for file in files):
        cause = f"{location.name} has no tokenizer."
        if "tekken.json" in location.sizes:
            cause = f"{location.name} has only tekken.json for a tokenizer, and converting that can shift its ids."
        raise InputError(cause, _ANOTHER)
    for file in files:
        location.fetch(file)


def _empty_tokens(location: Location) -> InputError:
    return InputError(
        f"The tokenizer of {location.name} has an empty bos_token, eos_token or unk_token.",
        f"Fill those in, in {SETTINGS_FILE} and any special_tokens_map.json (Llama's are <s>, </s> and <unk>), "
        "or pass --tokenizer MODEL.",
    )


def tokenizer_difference(
    one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase, ids_only: bool = False
) -> str | None:
    """The first thing that `other` does differently. Unless `ids_only`, also as its users will load it."""
    difference = first_difference(TokenizerVariants.of(one).defined, TokenizerVariants.of(other).defined, ids_only)
    return difference if difference or ids_only else difference_for_users(one, TokenizerVariants.of(other))


def difference_for_users(one: PreTrainedTokenizerBase, output: TokenizerVariants) -> str | None:
    """The first thing in which transformers' load of an output departs from both `one` and its tokenizer.json."""
    source = TokenizerVariants.of(one)
    difference = first_difference(one, output.in_transformers_5)
    if difference and (one is source.defined or first_difference(source.defined, output.in_transformers_5)):
        return difference
    # Where 4 and 5 pad the source on different sides, files can't always say both, and 4's side stands.
    side = source.padding_side_in_transformers_4
    pads_alike = output.padding_side_in_transformers_4 == side and output.in_transformers_5.padding_side in (
        side,
        source.in_transformers_5.padding_side,
    )
    return None if pads_alike else "its padding side"


def token_changes(settings: RawConfig, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> RawConfig:
    """The keys of a config or a generation config that must change to agree with the tokenizer."""
    changes: RawConfig = {}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        token_id, stated = getattr(tokenizer, key), _as_list(settings.get(key))
        if token_id is None or token_id >= vocab_size or token_id in stated:
            continue
        stops_at_several = key == "eos_token_id" and stated
        changes[key] = [token_id, *stated] if stops_at_several else token_id
    return changes


def _as_list(ids: Any) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]
