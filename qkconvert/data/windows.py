"""Tokenize rows and pack them into windows. Nothing is ever padded."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .reading.rows import Row
from .templates import render

_PIECE_CHARACTERS = 2**16  # a huge row is tokenized only as far as it is needed
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")  # a chat model's EOS ends a turn, and these a document
_CHAT_FORMS = {
    "<|im_start|>": "<|im_start|>{role}\n{content}<|im_end|>\n",
    "<|start_header_id|>": "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>",
    "<|start_of_role|>": "<|start_of_role|>{role}<|end_of_role|>{content}<|end_of_text|>\n",
    "<|assistant|>": "<|{role}|>\n{content}<|end|>\n",
    "[INST]": "[INST] {content}[/INST]",
}


@dataclass(frozen=True)
class Window:
    ids: Tensor  # [tokens]
    kind: str
    answers: tuple[int, ...] = ()  # in a recall probe, the positions of the tokens to be recalled
    images: Mapping[str, Tensor] = field(default_factory=dict)  # the model's arguments for them, such as pixel_values
    text_start: int = 0  # the first position after the images
    positions: tuple[int, ...] = ()  # of each token, if they don't simply count from 0

    @property
    def origin(self) -> str:
        """The group in which the self-check judges this window."""
        return self.kind if self.kind in ("data", "pictures") else "built-in"


class Packer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        # A window starts as the tokenizer starts a text: with one BOS, or none.
        self.start: list[int] = [i for i in tokenizer("a").input_ids[:1] if i == tokenizer.bos_token_id]
        self._blank_line = self.encode("\n\n")
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {str(token): i for i, token in added.items() if i < vocab_size}
        self.special_ids = tuple(i for i, token in added.items() if token.special)
        self._separators = self._trainers_separators()

    def _trainers_separators(self) -> list[list[int]]:
        """What trainers put between packed documents: each token that ends one, alone and before BOS."""
        bos = self._special_tokens.get(self.tokenizer.bos_token)
        separators = []
        for name in dict.fromkeys([self.tokenizer.eos_token, *_DOCUMENT_ENDS]):
            if (end := self._special_tokens.get(name)) is not None:
                separators.append([end])
                separators.append([end] if bos is None or bos == end else [end, bos])
        return separators or [[]]

    def encode(self, text: str) -> list[int]:
        """The text's ids, less the BOS that a chat template may hold and added tokens that have no embedding."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return [i for i in ids if i < self.vocab_size and i not in self.start]

    def tokens(self, rows: Iterable[Row], packed: bool = False) -> Iterator[int]:
        """The rows' ids, with a blank line between them or, if `packed`, with each of the separators in turn."""
        separators = itertools.cycle(self._separators if packed else [[]])
        for row, separator in zip(rows, separators, strict=False):
            text = self.render(row)
            for start in range(0, len(text), _PIECE_CHARACTERS):
                yield from self.encode(text[start : start + _PIECE_CHARACTERS])
            if separator:
                yield from separator
            elif not text.endswith("\n"):
                yield from self._blank_line

    def window(self, tokens: Iterator[int], length: int, kind: str) -> Window:
        """The next window, which is shorter if the tokens run out."""
        ids = self.start + list(itertools.islice(tokens, length - len(self.start)))
        return Window(torch.tensor(ids, dtype=torch.long), kind)

    def windows(self, tokens: Iterator[int], lengths: Iterable[int], kind: str) -> list[Window]:
        windows = (self.window(tokens, length, kind) for length in lengths)
        return list(itertools.takewhile(lambda window: len(window.ids) > 1, windows))

    def ordinary_ids(self) -> list[int]:
        special = {*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder}
        usable = sorted(i for i in self.tokenizer.get_vocab().values() if i < self.vocab_size)
        return [i for i in usable if i not in special] or usable

    def render(self, row: Row) -> str:
        if isinstance(row, str):
            return row.rstrip("\n")
        return render(self.tokenizer, row)

    def with_markers(self, row: Row) -> Row:
        """A chat in the markers that a base model's fine-tunes will use, if it has those and no template."""
        form = next((form for marker, form in _CHAT_FORMS.items() if marker in self._special_tokens), None)
        if isinstance(row, str) or self.tokenizer.chat_template or form is None:
            return row
        return "".join(form.format(**message) for message in row)


def split_evenly(tokens: int, length: int) -> Iterator[int]:
    return (min(length, tokens - start) for start in range(0, tokens, length))


def count_tokens(windows: Iterable[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def digest(windows: Sequence[Window]) -> str:
    hashed = hashlib.sha256()
    for window in windows:
        for tensor in (window.ids, *window.images.values()):
            hashed.update(tensor.contiguous().numpy().data)
    return hashed.hexdigest()[:16]
