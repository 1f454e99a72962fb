"""Decide which windows a job runs on, and which it holds out."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..families.architecture import Architecture
from ..options import TextOptions
from ..results.record import TextUsed
from .builtin import TEXT_KINDS, held_out_windows, long_held_out_window, mixed_windows
from .reading import Row, read_rows
from .recall import recall_probe
from .windows import Packer, Window, count_tokens, digest, split_evenly

WINDOW, LONG_WINDOW, _CHECK_WINDOW = 512, 4096, 384
HELD_OUT_TOKENS, _EVALUATION_TOKENS = 2048, 4096
TOKENS_PER_UNIT, FEWEST_PER_UNIT = 10, 4  # the fit has one unknown per hidden unit
_FEWEST_DEFAULT_TOKENS = 9216  # a narrow model needs less for its fit, but as much to cover every kind of text
MOST_TOKENS, _MOST_HEALING_TOKENS = 2**22, 2**25  # the fit of the widest model takes 163,840
_LONG_OPENING, _OPENING_KEPT = 400, 80  # characters


@dataclass(frozen=True)
class Corpus:
    windows: list[Window]
    held_out: list[Window] = field(default_factory=list)
    rows: int | None = None
    warnings: list[str] = field(default_factory=list)
    special_ids: tuple[int, ...] = ()  # the ids of special tokens
    images: list[Window] = field(default_factory=list)  # for healing, whose other windows are all of one length

    def used(self) -> TextUsed:
        tokens, hashed = count_tokens(self.windows), digest(self.windows + self.held_out + self.images)
        return TextUsed(tokens=tokens, windows=len(self.windows), rows=self.rows, digest=hashed)


class Selector:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, architecture: Architecture, options: TextOptions) -> None:
        config = architecture.text
        self.packer, self._options = Packer(tokenizer, config.vocab_size), options
        self._hidden, self._context = config.hidden_size, config.max_position_embeddings
        self._sliding_window = architecture.sliding_window
        self.length = options.seq_len or min(WINDOW, self._context)
        if (options.tokens or 0) > MOST_TOKENS:
            raise InputError(f"--tokens {options.tokens:,} is past the limit of {MOST_TOKENS:,}.", "Lower it.")
        if self.length > self._context:
            cause = f"--seq-len {self.length} is past the model's context of {self._context} tokens."
            raise InputError(cause, "Lower it.")

    def for_fit(self) -> Corpus:
        wanted = self._options.tokens or max(TOKENS_PER_UNIT * self._hidden, _FEWEST_DEFAULT_TOKENS)
        fewest = FEWEST_PER_UNIT * self._hidden
        corpus = self._mix(list(self._fit_lengths(wanted)), min(wanted // 2, fewest), seed=0)
        if (length := self._past_sliding_window()) and self._sliding_window >= WINDOW:
            corpus.held_out.append(long_held_out_window(self.packer, length))
        if (used := count_tokens(corpus.windows)) < max(fewest, min(wanted, TOKENS_PER_UNIT * self._hidden) - 1):
            advice = f"{TOKENS_PER_UNIT * self._hidden:,} suit a model this wide"
            corpus.warnings.append(f"The fit has only {used:,} tokens, which may cost fidelity; {advice}.")
        return replace(corpus, special_ids=self.packer.special_ids)

    def for_healing(self, tokens: int, length: int, seed: int) -> Corpus:
        """Whole windows only, so that they stack into batches. The held-out text is a default conversion's."""
        most = _MOST_HEALING_TOKENS if self._options.data else MOST_TOKENS  # a longer run goes round again
        corpus = self._mix([length] * -(-min(tokens, most) // length), length, seed + 1)
        return replace(corpus, windows=[window for window in corpus.windows if len(window.ids) == length])

    def for_caps(self) -> list[Window]:
        """The text on which `--max-logit auto` would choose."""
        own = self._read(self._options.data, split_evenly(HELD_OUT_TOKENS, self.length)) if self._options.data else None
        return (own.windows if own else []) + self._built_in_held_out()

    def for_evaluation(self) -> list[Window]:
        tokens = self._options.tokens or max(_EVALUATION_TOKENS, self.length)
        if self._options.data is None:
            return held_out_windows(self.packer, tokens, self.length) + recall_probe(self.packer, self._context)
        windows = self._read(self._options.data, split_evenly(tokens, self.length), as_given=True).windows
        return windows + recall_probe(self.packer, self._context)

    def _fit_lengths(self, tokens: int) -> Iterator[int]:
        """Error grows with position, so by default a quarter of the tokens come in long windows."""
        long = min(max(min(tokens // 4 // WINDOW * WINDOW, LONG_WINDOW), self._past_sliding_window()), self._context)
        count = 0 if self._options.seq_len or not long else max(tokens // 4 // long, 2 * long <= tokens)
        lengths = itertools.chain(split_evenly(tokens - count * long, self.length), [long] * count)
        return (length for length in lengths if length > 1)

    def _built_in_held_out(self) -> list[Window]:
        text = held_out_windows(self.packer, (len(TEXT_KINDS) + 1) * _CHECK_WINDOW, min(self.length, _CHECK_WINDOW))
        return text + recall_probe(self.packer, self._context)

    def _past_sliding_window(self) -> int:
        """A length at which the first token has left the window, which changes attention. 0 if none is in reach."""
        window = self._sliding_window
        return min(window + WINDOW, self._context) if window and window <= min(LONG_WINDOW, self._context - 1) else 0

    def _mix(self, lengths: list[int], fewest: int, seed: int) -> Corpus:
        """Narrow data would wreck a fit and then vouch for it. So it gets half the windows, and is judged apart."""
        if (data := self._options.data) is None:
            return Corpus(mixed_windows(self.packer, lengths, seed), self._built_in_held_out())
        held = -(-HELD_OUT_TOKENS // self.length)
        asked = lengths[-2::-2][::-1] or lengths  # the last, which may be the only long one, stays built-in
        own = self._read(data, [self.length] * held + asked)
        if (found := count_tokens(own.windows)) < (needed := min(fewest, sum(asked)) + held * self.length):
            raise InputError(
                f"{data} gives {found:,} tokens, and at least {needed:,} are needed, the self-check's included.",
                "Add text, or leave out --data to use the built-in text.",
            )
        taken = [window for window, length in zip(own.windows[held:], asked, strict=False) if len(window.ids) == length]
        rest = list((Counter(lengths) - Counter(len(window.ids) for window in taken)).elements()) or lengths
        windows = own.windows[held:] + mixed_windows(self.packer, rest, seed)
        # Always the data's start is held out, so that no later fit or healing of another length ever trains on it.
        return replace(own, windows=windows, held_out=own.windows[:held] + self._built_in_held_out())

    def _read(self, data: str, lengths: Iterable[int], as_given: bool = False) -> Corpus:
        openings: dict[str, str] = {}
        counts = Counter[str]()

        def texts(rows: Iterable[Row]) -> Iterator[str]:
            """A long opening that rows share, such as a system prompt, would fill every window."""
            for text in map(self.packer.render, rows):
                shared = len(os.path.commonprefix([text, openings.get(text[:_LONG_OPENING], "")]))  # noqa: RUF071
                openings[text[:_LONG_OPENING]], is_cut = text, shared >= _LONG_OPENING and not as_given
                counts.update(rows=1, cut=is_cut)
                yield text[:_OPENING_KEPT] + text[shared - _OPENING_KEPT :] if is_cut else text

        with closing(read_rows(data)) as rows:
            windows = self.packer.windows(self.packer.tokens(texts(rows)), lengths, "data")
        repeats = f"{counts['cut']:,} rows of {data} repeat a long opening, such as a system prompt. It is used once."
        return Corpus(windows, rows=counts["rows"], warnings=[repeats] * bool(counts["cut"]))
