"""Some Mistral checkpoints were published with another model's rule for splitting text.

transformers mends that on request, but only under Mistral's model types. So a conversion is written with the right one.
"""

from typing import Any

from tokenizers import Regex, pre_tokenizers

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = "|".join(  # the pattern in Mistral's tekken.json
    [
        f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+",
        f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*",
        *(r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


def has_wrong_regex(backend: Any) -> bool:
    """transformers suspects any large tokenizer of a Mistral. Wrong is one that joins digits and has no such token."""
    if getattr(backend, "fix_mistral_regex", None) is not False:
        return False
    return len(backend.pre_tokenizer.pre_tokenize_str("10")) == 1 and backend.token_to_id("10") is None


def mend_regex(backend: Any) -> None:
    split = pre_tokenizers.Split(Regex(_TEKKEN), "isolated")
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        backend.pre_tokenizer[0] = split
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
