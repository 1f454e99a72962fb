"""Decide which windows a job runs on, and which it holds out."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..families.architecture import Architecture
from ..options import TextOptions
from ..results.record import TextUsed
from .builtin import TEXT_KINDS, held_out_windows, long_held_out_window, mixed_windows
from .reading import describe_files, read_rows
from .reading.columns import NoTextError
from .reading.token_files import IdOptions
from .recall import recall_probe
from .rows import Batch, DataWindows, batch_rows
from .windows import Packer, Window, count_tokens, digest, split_evenly

WINDOW, LONG_WINDOW, _CHECK_WINDOW = 512, 4096, 384
HELD_OUT_TOKENS, LONG_RANGE_TOKENS, _EVALUATION_TOKENS = 2048, 1536, 4096
TOKENS_PER_UNIT, FEWEST_PER_UNIT = 10, 4  # the fit has one unknown per hidden unit
_FEWEST_DEFAULT_TOKENS = 9216  # a narrow model needs less for its fit, but as much to cover every kind of text
_LASTING_SHARE = 0.65  # of a wide model's default text, for its later layers. Most error arises in the early ones
MOST_TOKENS, _MOST_HEALING_TOKENS = 2**22, 2**25  # the fit of the widest model takes 163,840


@dataclass(frozen=True)
class Corpus:
    windows: list[Window]
    held_out: list[Window]
    long_text: Window  # held out too, for the check at long range
    rows: int | None = None
    warnings: list[str] = field(default_factory=list)
    special_ids: tuple[int, ...] = ()  # the ids of special tokens
    images: list[Window] = field(default_factory=list)  # for healing, whose other windows are all of one length
    early_only: int = 0  # this many of the first windows serve only a model's early layers
    files: str | None = None  # what was read of the user's data

    def used(self) -> TextUsed:
        tokens, hashed = count_tokens(self.windows), digest(self.windows + self.held_out + self.images)
        return TextUsed(tokens=tokens, windows=len(self.windows), rows=self.rows, files=self.files, digest=hashed)


class Selector:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        architecture: Architecture,
        options: TextOptions,
        batches: Sequence[Batch] = (),
    ) -> None:
        """`batches` are token ids in memory, such as a run's recent ones. They take the place of `options.data`."""
        config = architecture.text
        self._batches, self._has_data = batches, bool(batches) or options.data is not None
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
        if not self._options.tokens and _LASTING_SHARE * wanted >= _FEWEST_DEFAULT_TOKENS:
            corpus = _thinned(corpus)
        return replace(corpus, special_ids=self.packer.special_ids)

    def for_healing(self, tokens: int, length: int, seed: int) -> Corpus:
        """Whole windows only, so that they stack into batches. The held-out text is a default conversion's."""
        most = _MOST_HEALING_TOKENS if self._has_data else MOST_TOKENS  # a longer run goes round again
        corpus = self._mix([length] * -(-min(tokens, most) // length), length, seed + 1, packed=True)
        return replace(corpus, windows=[window for window in corpus.windows if len(window.ids) == length])

    def for_caps(self) -> list[Window]:
        """The text on which `--max-logit auto` would choose."""
        if not self._has_data:
            return self._built_in_held_out()
        with self._data() as data:
            return data.take(split_evenly(HELD_OUT_TOKENS, self.length)) + self._built_in_held_out()

    def for_evaluation(self) -> list[Window]:
        tokens = self._options.tokens or max(_EVALUATION_TOKENS, self.length)
        if not self._has_data:
            return held_out_windows(self.packer, tokens, self.length) + recall_probe(self.packer, self._context)
        with self._data(as_given=True) as data:
            windows = data.take(split_evenly(tokens, self.length))
        if not windows:
            raise InputError("The data has no row of two tokens or more.", "Give longer rows.")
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

    def _mix(self, lengths: list[int], fewest: int, seed: int, packed: bool = False) -> Corpus:
        """Narrow data would wreck a fit and then vouch for it. So it gets half the windows, and is judged apart."""
        long_text = long_held_out_window(self.packer, LONG_RANGE_TOKENS)
        if not self._has_data:
            return Corpus(mixed_windows(self.packer, lengths, seed), self._built_in_held_out(), long_text)
        held = [self.length] * -(-HELD_OUT_TOKENS // self.length)
        asked = lengths[-2::-2][::-1] or lengths  # the last, which may be the only long one, stays built-in
        with self._data() as data:
            # Always the data's start is held out, so that no later fit or healing of another length trains on it.
            held_out = data.take(held)
            own = data.take_packed(asked) if packed else data.take(asked)

        name = "The run's recent data" if self._batches else self._options.data
        found, needed = count_tokens(held_out + own), sum(held) + min(fewest, sum(asked))
        if found < needed:
            raise NoTextError(
                f"{name} gives {found:,} tokens, and at least {needed:,} are needed, the self-check's included.",
                "Add text, or leave out --data to use the built-in text.",
            )
        own_tokens = count_tokens(own)
        filled = sum(end <= own_tokens for end in itertools.accumulate(asked))
        rest = list((Counter(lengths) - Counter(asked[:filled])).elements()) or lengths
        windows = own + mixed_windows(self.packer, rest, seed)
        files = None if self._batches else describe_files(str(self._options.data))
        corpus = Corpus(windows, held_out + self._built_in_held_out(), long_text, rows=data.rows_read, files=files)
        if data.openings_cut:
            repeats = f"{data.openings_cut:,} rows of {name} repeat a long opening, such as a system prompt."
            corpus.warnings.append(f"{repeats} It is used once.")
        return corpus

    @contextmanager
    def _data(self, as_given: bool = False) -> Iterator[DataWindows]:
        longest = self._options.seq_len or min(LONG_WINDOW, self._context)
        if self._batches:
            yield DataWindows(batch_rows(self._batches), self.packer, longest)
            return
        id_options = IdOptions(self._options.data_dtype, self.length, self.packer.vocab_size)
        with closing(read_rows(str(self._options.data), id_options)) as rows:
            yield DataWindows(rows, self.packer, longest, as_given)


def _thinned(corpus: Corpus) -> Corpus:
    """Set the last windows of each kind apart, which in the built-in text are recombined from the first."""
    counts, seen = Counter(window.kind for window in corpus.windows), Counter[str]()
    early, lasting = list[Window](), list[Window]()
    for window in corpus.windows:
        seen[window.kind] += 1
        (lasting if seen[window.kind] <= round(_LASTING_SHARE * counts[window.kind]) else early).append(window)
    return replace(corpus, windows=early + lasting, early_only=len(early))
