"""The token ids of a run's latest batches, which a rescue is fitted and judged on."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..data.images import select
from ..data.reading.token_rows import ID_COLUMNS
from ..data.rows import batch_rows
from ..data.selection import HELD_OUT_TOKENS, LONG_RANGE_TOKENS, LONG_WINDOW, TOKENS_PER_UNIT, Corpus, Selector
from ..data.windows import Window, count_tokens
from ..errors import InputError
from ..families.architecture import Architecture
from ..live.checks import Preprocessors
from ..options import FitOptions
from .replay import ModelCall

_FEWEST_TOKENS = 8192
_PADDING_ALLOWANCE = 4
_HELD_OUT_SHARE = 0.25  # at most


class RecentBatches:
    """Newest first. They stay on the device, so that keeping one never waits for it."""

    def __init__(self, hidden_size: int) -> None:
        self._wanted = HELD_OUT_TOKENS + max(TOKENS_PER_UNIT * hidden_size, _FEWEST_TOKENS)
        self._batches: deque[dict[str, Tensor]] = deque()
        self._tokens = 0

    def add(self, call: ModelCall) -> None:
        inputs: dict[str, Any] = dict(call.kwargs)
        if call.args:
            inputs["input_ids"] = call.args[0]
        batch = {name: inputs[name] for name in ID_COLUMNS if isinstance(inputs.get(name), Tensor)}
        batch = {name: tensor for name, tensor in batch.items() if tensor.ndim <= 2}  # not a whole attention matrix
        has_images = any(name.startswith("pixel_values") and value is not None for name, value in inputs.items())
        if "input_ids" not in batch or batch["input_ids"].is_floating_point() or has_images:
            return
        self._batches.appendleft({name: tensor.clone() for name, tensor in batch.items()})
        self._tokens += batch["input_ids"].numel()
        while self._tokens - self._batches[-1]["input_ids"].numel() > _PADDING_ALLOWANCE * self._wanted:
            self._tokens -= self._batches.pop()["input_ids"].numel()

    def corpus(self, architecture: Architecture, options: FitOptions, given: Preprocessors | None) -> Corpus:
        """The batches and the built-in text, which keeps the model right on other text but needs a tokenizer."""
        if given is None:
            return self._alone(min(LONG_WINDOW, architecture.text.max_position_embeddings))
        batches = self.if_enough(architecture, options, given)
        return select(given.tokenizer, architecture, options, list, given.processor, batches).for_fit()

    def if_enough(self, architecture: Architecture, options: FitOptions, given: Preprocessors) -> list[Any]:
        """The batches, or none if they are too few to fit on beside the built-in text."""
        batches = list(self._batches)
        try:
            Selector(given.tokenizer, architecture, options, batches).for_fit()
        except InputError:
            return []
        return batches

    def _alone(self, longest: int) -> Corpus:
        distinct: dict[bytes, Window] = {}  # a repeated row must not be both fitted on and held out
        tokens = 0
        for row in batch_rows(self._batches):
            for ids in torch.tensor(row.ids, dtype=torch.long).split(longest):
                if tokens < self._wanted and len(ids) > 1 and (key := ids.numpy().tobytes()) not in distinct:
                    distinct[key] = Window(ids, "data")
                    tokens += len(ids)
        windows = list(distinct.values())
        if len(windows) < 2:
            raise InputError("The run's recent batches hold too few token ids to fit on.", "Give the run a tokenizer.")

        held_out = [windows.pop(0)]
        while len(windows) > 1 and count_tokens(held_out) < min(HELD_OUT_TOKENS, _HELD_OUT_SHARE * tokens):
            held_out.append(windows.pop(0))
        long_text = Window(torch.cat([window.ids for window in held_out])[:LONG_RANGE_TOKENS], "data")
        return Corpus(windows, held_out, long_text)
