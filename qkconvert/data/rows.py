"""Cut the user's rows into windows: text is tokenized and packed, and token ids are taken as they are."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from .reading.rows import Row
from .reading.token_rows import TokenIds, token_rows
from .templates import render_whole
from .windows import Packer, Window

# A batch with `input_ids` as a trainer's model is given it, or only the ids, as a tensor or lists.
Batch = Mapping[str, Any] | torch.Tensor | list[int] | list[list[int]]

_LONG_OPENING, _OPENING_KEPT = 400, 80  # characters


def batch_rows(batches: Iterable[Batch]) -> Iterator[TokenIds]:
    for number, batch in enumerate(batches, 1):
        yield from token_rows(batch if isinstance(batch, Mapping) else {"input_ids": batch}, f"Batch {number}")


class DataWindows:
    """A supply of windows, in the order of the rows. The first row says whether they are text or token ids."""

    def __init__(self, rows: Iterator[Row | TokenIds], packer: Packer, longest: int, as_given: bool = False) -> None:
        """A row of ids is cut if it is longer than `longest`. Text `as_given` keeps the openings that rows share."""
        self._packer, self._longest, self._as_given = packer, longest, as_given
        self.rows_read = self.openings_cut = 0
        first = list(islice(rows, 1))
        self._has_ids = any(isinstance(row, TokenIds) for row in first)
        alike = self._counted(chain(first, rows))
        self._pieces = self._id_pieces(alike)
        self._tokens = packer.tokens(self._texts(alike))

    def take(self, lengths: Iterable[int]) -> list[Window]:
        """The next windows, with as many tokens as `lengths` have. Rows of ids keep their own lengths."""
        if not self._has_ids:
            return self.take_packed(lengths)
        windows, wanted = [], sum(lengths)
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            if len(piece) > 1:  # one token predicts nothing
                windows.append(Window(torch.tensor(piece[: max(wanted, 2)], dtype=torch.long), "data"))
                wanted -= len(piece)
        return windows

    def take_packed(self, lengths: Iterable[int]) -> list[Window]:
        """The next windows, of just these lengths until the rows run out."""
        if not self._has_ids:
            return self._packer.windows(self._tokens, lengths, "data")
        windows, ids = [], chain.from_iterable(piece.tolist() for piece in self._pieces)
        for length in lengths:
            if len(window := list(islice(ids, length))) < 2:
                break
            windows.append(Window(torch.tensor(window), "data"))
        return windows

    def _counted(self, rows: Iterator[Any]) -> Iterator[Any]:
        for row in rows:
            self.rows_read += 1
            if isinstance(row, TokenIds) != self._has_ids:
                cause = f"The data mixes token ids with text, from its row {self.rows_read:,} on."
                raise InputError(cause, "Give one or the other.")
            yield row

    def _id_pieces(self, rows: Iterator[TokenIds]) -> Iterator[np.ndarray]:
        for row in rows:
            row.check(self._packer.vocab_size)
            ids = self._without_padding(row.ids)
            for start in range(0, len(ids), self._longest):
                yield ids[start : start + self._longest]

    def _without_padding(self, ids: np.ndarray) -> np.ndarray:
        """The ids less a run of pad tokens at either end, for rows that were padded and have no mask."""
        tokenizer = self._packer.tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        others = np.flatnonzero(ids != pad)
        if not len(others):
            return ids[:0]
        start, end = others[0], others[-1] + 1
        if start == 1:  # a single one separates documents
            start = 0
        if end == len(ids) - 1 or pad == tokenizer.eos_token_id:
            end += 1
        return ids[start:end]

    def _texts(self, rows: Iterator[Row]) -> Iterator[str]:
        """Each row's text. A long opening that rows share, such as a system prompt, would fill every window."""
        earlier: dict[str, str] = {}
        for row in rows:
            text = row.rstrip("\n") if isinstance(row, str) else render_whole(self._packer.tokenizer, row)
            opening = text[:_LONG_OPENING]
            shared = len(os.path.commonprefix([text, earlier.get(opening, "")]))  # noqa: RUF071
            earlier[opening] = text
            if shared < _LONG_OPENING or self._as_given:
                yield text
            else:
                self.openings_cut += 1
                yield text[:_OPENING_KEPT] + text[shared - _OPENING_KEPT :]
