"""Tokenise rows and pack them into windows. Nothing is ever padded."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .reading import Row

_PIECE_CHARACTERS = 2**16  # a huge row is tokenised only as far as it is needed


@dataclass(frozen=True)
class Window:
    ids: Tensor  # [tokens]
    kind: str
    answers: tuple[int, ...] = ()  # in a recall probe, the positions of the tokens to be recalled

    @property
    def origin(self) -> str:
        """The self-check judges each apart."""
        return self.kind if self.kind in ("data", "pictures") else "built-in"


class Packer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self.tokenizer, self._vocab_size = tokenizer, vocab_size
        # A window starts as the tokenizer starts a text: with one BOS, or none.
        self.start: list[int] = [i for i in tokenizer("a").input_ids[:1] if i == tokenizer.bos_token_id]
        self._separator = self.encode("\n\n")

    def encode(self, text: str) -> list[int]:
        """Without the BOS that a chat template may hold, and without added tokens that have no embedding."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return [i for i in ids if i < self._vocab_size and i not in self.start]

    def tokens(self, rows: Iterable[Row]) -> Iterator[int]:
        for row in rows:
            text = row.rstrip("\n") if isinstance(row, str) else self._render(row)
            for start in range(0, len(text), _PIECE_CHARACTERS):
                yield from self.encode(text[start : start + _PIECE_CHARACTERS])
            if not text.endswith("\n"):
                yield from self._separator

    def window(self, tokens: Iterator[int], length: int, kind: str) -> Window:
        """The next window, which is shorter if the tokens run out."""
        ids = self.start + list(itertools.islice(tokens, length - len(self.start)))
        return Window(torch.tensor(ids, dtype=torch.long), kind)

    def windows(self, tokens: Iterator[int], lengths: Iterable[int], kind: str) -> list[Window]:
        windows = (self.window(tokens, length, kind) for length in lengths)
        return list(itertools.takewhile(lambda window: len(window.ids) > 1, windows))

    def ordinary_ids(self) -> list[int]:
        special = {*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder}
        usable = sorted(i for i in self.tokenizer.get_vocab().values() if i < self._vocab_size)
        return [i for i in usable if i not in special] or usable

    def _render(self, messages: list[dict[str, str]]) -> str:
        if self.tokenizer.chat_template:
            for turns in (messages, _without_system_role(messages)):
                try:
                    return self.tokenizer.apply_chat_template(turns, tokenize=False)
                except Exception:  # templates reject a role, or an order of roles, by raising whatever they like
                    continue
        return "\n".join(message["content"] for message in messages)


def _without_system_role(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]


def split_evenly(tokens: int, length: int) -> Iterator[int]:
    """Window lengths that add up to `tokens`."""
    return (min(length, tokens - start) for start in range(0, tokens, length))


def count_tokens(windows: Iterable[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def digest(windows: Sequence[Window]) -> str:
    hashed = hashlib.sha256()
    for window in windows:
        hashed.update(window.ids.contiguous().numpy().data)
    return hashed.hexdigest()[:16]
