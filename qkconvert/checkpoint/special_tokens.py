"""The special tokens that an adapter was trained with.

The Trainer copies them from the tokenizer into the model's config and generation config, and peft saves neither.
"""

from typing import Any

from transformers import PreTrainedTokenizerBase

from ..families.family import RawConfig

GENERATION_FILE = "generation_config.json"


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
