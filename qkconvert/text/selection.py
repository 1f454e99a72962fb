"""Decide which windows a job runs on, and which it holds out."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..families.architecture import Architecture
from ..options import TextOptions
from ..results.record import TextUsed
from .builtin import TEXT_KINDS, held_out_windows, long_held_out_window, mixed_windows
from .reading import Row, read_rows
from .recall import recall_probe
from .windows import Packer, Window, count_tokens, digest, split_evenly

WINDOW = 512
LONG_WINDOW = 4096
HELD_OUT_TOKENS = 2048
TOKENS_PER_UNIT = 20  # the fit has one unknown per hidden unit
FEWEST_PER_UNIT = 4
_FEWEST_DEFAULT_TOKENS = 16_384  # a narrow model needs less for its fit, but as much to cover every kind of text
_EVALUATION_TOKENS = 4096


@dataclass(frozen=True)
class Corpus:
    windows: list[Window]
    held_out: list[Window] = field(default_factory=list)
    rows: int | None = None
    warnings: list[str] = field(default_factory=list)

    def used(self) -> TextUsed:
        tokens, hashed = count_tokens(self.windows), digest(self.windows + self.held_out)
        return TextUsed(tokens=tokens, windows=len(self.windows), rows=self.rows, digest=hashed)


class Selector:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, architecture: Architecture, options: TextOptions) -> None:
        config = architecture.text
        self.packer, self._options = Packer(tokenizer, config.vocab_size), options
        self._hidden, self._context = config.hidden_size, config.max_position_embeddings
        self._sliding_window = architecture.sliding_window
        self.length = options.seq_len or min(WINDOW, self._context)
        if self.length > self._context:
            cause = f"--seq-len {self.length} is past the model's context of {self._context} tokens."
            raise InputError(cause, "Lower it.")

    def for_fit(self) -> Corpus:
        wanted = self._options.tokens or max(TOKENS_PER_UNIT * self._hidden, _FEWEST_DEFAULT_TOKENS)
        fewest = FEWEST_PER_UNIT * self._hidden
        if self._options.data is None:
            corpus = Corpus(mixed_windows(self.packer, self._fit_lengths(wanted)), self._built_in_held_out())
            corpus.held_out.extend(self._long_held_out())
        else:
            corpus = self._from_data(self._options.data, self._fit_lengths(wanted), min(wanted, fewest))
        used = count_tokens(corpus.windows)
        if used < fewest or used < min(wanted, TOKENS_PER_UNIT * self._hidden) - 1:
            advice = f"{TOKENS_PER_UNIT * self._hidden:,} suit a model this wide"
            corpus.warnings.append(f"The fit has only {used:,} tokens, which may cost fidelity; {advice}.")
        return corpus

    def for_healing(self, tokens: int, seed: int) -> Corpus:
        """Whole windows only, so that they stack into batches."""
        lengths = itertools.repeat(self.length, -(-tokens // self.length))
        if self._options.data is None:
            return Corpus(mixed_windows(self.packer, lengths, seed + 1), self._built_in_held_out())
        corpus = self._from_data(self._options.data, lengths, self.length)
        return Corpus([w for w in corpus.windows if len(w.ids) == self.length], corpus.held_out, corpus.rows)

    def for_caps(self) -> list[Window]:
        """The text on which `--max-logit auto` would choose."""
        return self.for_evaluation() if self._options.data else self._built_in_held_out()

    def for_evaluation(self) -> list[Window]:
        tokens = self._options.tokens or max(_EVALUATION_TOKENS, self.length)
        if self._options.data is None:
            return held_out_windows(self.packer, tokens, self.length) + self._probe()
        windows, _ = self._read(self._options.data, split_evenly(tokens, self.length))
        if not windows:
            raise InputError(f"{self._options.data} holds no text.", "Give --data a file with text in it.")
        return windows + self._probe()

    def _fit_lengths(self, tokens: int) -> Iterator[int]:
        """Error grows with position, so by default a quarter of the tokens come in long windows."""
        long = min(max(LONG_WINDOW, self._past_sliding_window()), self._context)
        count = 0 if self._options.seq_len else tokens // 4 // long
        lengths = itertools.chain(split_evenly(tokens - count * long, self.length), [long] * count)
        return (length for length in lengths if length > 1)

    def _built_in_held_out(self) -> list[Window]:
        return held_out_windows(self.packer, len(TEXT_KINDS) * WINDOW, min(self.length, WINDOW)) + self._probe()

    def _past_sliding_window(self) -> int:
        """A length at which the first token has left the window, which changes attention. 0 if none is in reach."""
        window = self._sliding_window
        return min(window + WINDOW, self._context) if window and window <= min(LONG_WINDOW, self._context - 1) else 0

    def _long_held_out(self) -> list[Window]:
        length = self._past_sliding_window()
        return [long_held_out_window(self.packer, length)] if length and self._sliding_window >= WINDOW else []

    def _probe(self) -> list[Window]:
        return recall_probe(self.packer, self._context)

    def _from_data(self, data: str, lengths: Iterable[int], fewest: int) -> Corpus:
        held_count = -(-HELD_OUT_TOKENS // self.length)
        windows, rows = self._read(data, itertools.chain([self.length] * held_count, lengths))
        if (found := count_tokens(windows)) < (needed := fewest + held_count * self.length):
            raise InputError(
                f"{data} gives {found:,} tokens, and at least {needed:,} are needed, the self-check's included.",
                "Add text, or leave out --data to use the built-in text.",
            )
        # Always the data's start, so that no later fit or healing of another length ever trains on it.
        return Corpus(windows[held_count:], windows[:held_count] + self._probe(), rows)

    def _read(self, data: str, lengths: Iterable[int]) -> tuple[list[Window], int]:
        count = 0

        def counted(rows: Iterable[Row]) -> Iterator[Row]:
            nonlocal count
            for row in rows:
                count += 1
                yield row

        with closing(read_rows(data)) as rows:
            return self.packer.windows(self.packer.tokens(counted(rows)), lengths, "data"), count
