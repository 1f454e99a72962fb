"""Text that brings out the differences between tokenizers."""

from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase

PLAIN_TEXTS = (
    "",
    " leading space",
    "two spaces  1234567 and 3.14,\n\n  5 x²",
    "数字、かな、한글 café cafe\u0301 \ufb01 \uff21\u00a0हिन्दी 🙂",
    "def f():\n\treturn 'I'M' + camelCase/HTTPServer\r\n\n\n",
    "We don't , they 've said . Trailing  ",
)
_CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": " Hi, 42."}]
_SAMPLED_TOKENS = 2048
_ADDED_TOKENS = 32


def probe_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Fixed texts, text around added tokens, and a sample of the vocabulary, which reaches its own merges."""
    added = [str(token) for _, token in sorted(tokenizer.added_tokens_decoder.items())][:_ADDED_TOKENS]
    ids = sorted(tokenizer.get_vocab().values())
    pieces = tokenizer.batch_decode([[i] for i in ids[:: len(ids) // _SAMPLED_TOKENS + 1]])
    around = [f"{token}after {token} and{token}\n" for token in (tokenizer.eos_token or "", *added)]
    return [*PLAIN_TEXTS, *around, "".join(pieces), "\n".join(pieces)]


def first_difference(
    one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase, ids_only: bool = False
) -> str | None:
    texts = probe_texts(one)
    wanted, found = _behavior(one, texts), _behavior(other, texts)
    aspects = ("its vocabulary", "its ids") if ids_only else wanted
    return next((aspect for aspect in aspects if wanted[aspect] != found[aspect]), None)


def _behavior(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> dict[str, Any]:
    encoded = [tokenizer(text, verbose=False).input_ids for text in texts]
    return {
        "its vocabulary": tokenizer.get_vocab(),
        "its special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id),
        "its ids": encoded,
        "its decoding": [tokenizer.decode(ids) for ids in encoded],
        "its chat template": (tokenizer.chat_template, _chat_ids(tokenizer)),
    }


def _chat_ids(tokenizer: PreTrainedTokenizerBase) -> Any:
    if not tokenizer.chat_template:
        return None
    try:  # on a fixed date, or two calls could straddle a tick of the clock
        return tokenizer.apply_chat_template(_CHAT, return_dict=False, strftime_now=datetime(2025, 1, 1).strftime)
    except ImportError:
        raise
    except Exception:  # a template may raise anything, and is compared as text too
        return None
