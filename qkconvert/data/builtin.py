"""The built-in text, which is model-written for this project, and the seeded noise that goes with it."""

import itertools
import json
import random
import re
from collections.abc import Iterable, Iterator
from importlib import resources

from .reading.rows import Row
from .recall import calibration_items
from .windows import Packer, Window

TEXT_KINDS = ("prose", "code", "chat", "scripts", "maths")
# Noise reaches the tokens and scripts that no short text covers.
_SHARES = {"prose": 6, "scripts": 8, "packed": 8, "code": 4, "chat": 4}
_SHARES |= {"maths": 2, "recall": 1, "random ids": 1, "characters": 2}
_ALPHABETS = (
    *[(0x4E00, 0x7FFF)] * 3,  # Chinese, whose many characters need the most room
    *((0x3041, 0x30FA), (0xAC00, 0xD7A3), (0x0410, 0x044F), (0x03B1, 0x03C9), (0x05D0, 0x05EA)),
    *((0x0627, 0x064A), (0x0905, 0x0939), (0x0E01, 0x0E2E), (0x00C0, 0x017F), (0x2200, 0x22FF), (0x1F600, 0x1F64F)),
)
_RESERVE_EVERY = 6
_RUN_TOKENS = 512


def documents(kind: str, held_out: bool) -> list[Row]:
    """Every sixth document is kept for checking, and never enters a fit or healing."""
    folder = resources.files(__package__) / "samples"
    rows: list[Row]
    if kind == "chat":
        rows = [json.loads(line)["messages"] for line in (folder / "chat.jsonl").read_text("utf-8").splitlines()]
    else:
        rows = [text.strip("\n") for text in (folder / f"{kind}.txt").read_text("utf-8").split("\n%%\n")]
    return [row for index, row in enumerate(rows) if (index % _RESERVE_EVERY == 1) == held_out]


def held_out_windows(packer: Packer, tokens: int, length: int) -> list[Window]:
    """Windows of each kind in turn, until there are enough tokens or the reserved text is used up."""
    supplies = {kind: packer.tokens(map(packer.with_markers, documents(kind, held_out=True))) for kind in TEXT_KINDS}
    supplies["packed"] = packer.tokens(_short_documents(random.Random(0), held_out=True), packed=True)
    by_kind = (packer.windows(supply, itertools.repeat(length), kind) for kind, supply in supplies.items())
    windows = []
    for window in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_kind))):
        if tokens > 0:
            windows.append(window)
            tokens -= len(window.ids)
    return windows


def long_held_out_window(packer: Packer, length: int) -> Window:
    rows = (row for kind in TEXT_KINDS for row in documents(kind, held_out=True))
    return packer.window(packer.tokens(rows), length, "mixed")


def mixed_windows(packer: Packer, lengths: Iterable[int], seed: int = 0) -> list[Window]:
    """Any number of windows. A long one strings several kinds together."""
    rng = random.Random(seed)
    supplies = {kind: _supply(kind, packer, random.Random(f"{seed} {kind}")) for kind in _SHARES}
    kinds = _in_proportion(rng)
    windows = []
    for length in lengths:
        runs = [next(kinds) for _ in range(0, length, _RUN_TOKENS)]
        tokens = itertools.chain.from_iterable(itertools.islice(supplies[kind], _RUN_TOKENS) for kind in runs)
        windows.append(packer.window(tokens, length, runs[0] if len(runs) == 1 else "mixed"))
    return windows


def _in_proportion(rng: random.Random) -> Iterator[str]:
    """Kinds for ever, spread so that any stretch has nearly the right shares."""
    while True:
        slots = [((i + rng.random()) / share, kind) for kind, share in _SHARES.items() for i in range(share)]
        yield from (kind for _, kind in sorted(slots))


def _supply(kind: str, packer: Packer, rng: random.Random) -> Iterator[int]:
    """Tokens of one kind for ever."""
    if kind == "recall":
        yield from packer.tokens(calibration_items(rng))
    elif kind == "characters":
        yield from packer.tokens(_random_characters(rng) for _ in range(10**5))
    elif kind == "packed":
        yield from packer.tokens((row for _ in range(10**5) for row in _short_documents(rng, False)), packed=True)
    elif kind in TEXT_KINDS:
        rows = documents(kind, held_out=False)
        endless = itertools.chain(_endings_first(rng.sample(rows, len(rows))), _recombined(rows, rng))
        yield from packer.tokens(map(packer.with_markers, endless))
    ids = packer.ordinary_ids()
    while True:
        yield rng.choice(ids)


def _short_documents(rng: random.Random, held_out: bool) -> list[str]:
    """Each document's opening. Training packs many of those into a window, with EOS and BOS between them."""
    rows = [row for kind in TEXT_KINDS for row in documents(kind, held_out) if isinstance(row, str)]
    return [row[: int(len(row) * rng.uniform(0.04, 0.25))].rstrip() for row in rng.sample(rows, len(rows))]


def _endings_first(rows: list[Row]) -> list[Row]:
    """A short fit then meets every language and topic, rather than a few whole documents."""
    cuts = [(row, len(row) * 3 // 4) for row in rows if isinstance(row, str)]
    return [*(row[cut:] for row, cut in cuts), *(row[:cut] for row, cut in cuts)] if cuts else rows


def _random_characters(rng: random.Random) -> str:
    low, high = rng.choice(_ALPHABETS)
    return " ".join("".join(chr(rng.randint(low, high)) for _ in range(rng.randint(2, 7))) for _ in range(5))


def _recombined(rows: list[Row], rng: random.Random) -> Iterator[Row]:
    """New documents from runs of the old ones' sentences, so that known tokens meet new contexts."""
    texts = [row if isinstance(row, str) else "\n".join(turn["content"] for turn in row) for row in rows]
    sentences = [sentence for text in texts for sentence in re.split(r"(?<=[.!?。\n])", text) if sentence]

    def passage(runs: int) -> str:
        starts = (rng.randrange(len(sentences)) for _ in range(runs))
        return "".join(sentence for start in starts for sentence in sentences[start : start + 3])

    for row in itertools.cycle(rows):
        yield passage(8) if isinstance(row, str) else [turn | {"content": passage(2)} for turn in row]
