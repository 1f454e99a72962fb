"""Rows of token ids, as a tokenized dataset or a trainer's batch holds them."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...errors import InputError

ID_COLUMNS = ("input_ids", "attention_mask", "position_ids", "seq_lengths")
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s+(?=\d)")  # an array prints no commas
_INTEGERS = "Make it a list of whole numbers, as the tokenizer gives."


@dataclass(frozen=True)
class TokenIds:
    """One sequence, as the model sees it in training."""

    ids: np.ndarray
    where: str  # such as "train.jsonl, line 7"

    def check(self, vocab_size: int) -> None:
        outside = self.ids[(self.ids < 0) | (self.ids >= vocab_size)]
        if len(outside):
            cause = f"{self.where}: the token id {outside[0]} is outside the model's vocabulary of {vocab_size:,}."
            raise InputError(cause, "Give ids from this model's own tokenizer, or give the text alone.")


def token_rows(record: Mapping[str, Any], where: str) -> Iterator[TokenIds]:
    """The sequences of one row or batch. Masked padding is dropped, and packed documents are taken apart."""
    columns = {name: _as_batch(record.get(name), name, where) for name in ID_COLUMNS}
    for number, ids in enumerate(columns["input_ids"]):
        own = {name: batch[number] for name, batch in columns.items() if number < len(batch)}
        mask = own.get("attention_mask", np.ones_like(ids))
        if len(mask) != len(ids):
            cause = f"{where}: there are {len(ids):,} input_ids, but the attention_mask has {len(mask):,}."
            raise InputError(cause, "Tokenize the row again.")
        if "position_ids" in own:
            starts = np.flatnonzero(own["position_ids"] == 0)
        else:
            starts = np.cumsum(own.get("seq_lengths", []), dtype=int)
        for document, is_kept in zip(np.split(ids, starts), np.split(mask != 0, starts), strict=True):
            if is_kept.any():
                yield TokenIds(document[is_kept], where)


def _as_batch(value: Any, name: str, where: str) -> list[np.ndarray]:
    """A column's sequences, of which a row has one and a batch has several."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim > 2 and name != "input_ids":  # a full attention matrix, or an image model's three positions
            return []
        value = value.tolist()
    try:
        if isinstance(value, str):  # a CSV cell
            value = json.loads(_BETWEEN_NUMBERS.sub(",", value.strip()) or "null")
        if value is None or value == []:
            return []
        is_batch = isinstance(value, list) and isinstance(value[0], list)
        batch = [np.asarray(sequence) for sequence in (value if is_batch else [value])]
    except (ValueError, RecursionError):
        raise InputError(f"{where}: {name} is {reprlib.repr(value)}.", _INTEGERS) from None
    kinds = "iubf" if name == "attention_mask" else "iu"
    if any(sequence.ndim != 1 or (len(sequence) and sequence.dtype.kind not in kinds) for sequence in batch):
        raise InputError(f"{where}: {name} is {reprlib.repr(value)}.", _INTEGERS)
    return batch
