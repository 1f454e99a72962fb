"""Passages that end by repeating a name or a number. Mean KL hides a loss of such recall."""

import random
from collections.abc import Iterator

import torch

from .windows import Packer, Window

# Each is (kind of answer, text before its repetition). {x} is the answer and {y} a distractor.
_CALIBRATION = (
    ("name", '"Who left this here?" asked {y}. It was {x}, the cook said, and she had gone. So {y} went to look for'),
    ("name", "The ship was called the {x}. It passed the {y} off the cape, and that night a storm sank the"),
    ("name", "def {x}(a):\n    return a + 1\n\ndef {y}(a):\n    return a - 1\n\n# add one\nresult ="),
    ("name", "{x} and {y} had been friends since school. When {y} fell ill, the first to visit was"),
    ("number", "Invoice {x} is overdue and invoice {y} is paid. Please settle invoice"),
    ("number", "Room {y} is the library; the lecture is in room {x}. To hear it, go to room"),
)
_PROBE = (
    ("name", "Doctor {x} shook hands with a sailor called {y}. The sailor smiled and said, thank you, Doctor"),
    ("number", "The gate opens with the code {x}, and the safe with {y}. At the gate she typed the code"),
    ("name", "We drove from {y} to the village of {x}. It was dark when we reached the village of"),
    ("number", "Flight {y} leaves on time, but flight {x} is late. We are sorry for the delay to flight"),
)
_PROBE_TOKENS = 384


def _item(templates: tuple[tuple[str, str], ...], rng: random.Random) -> tuple[str, str]:
    kind, template = rng.choice(templates)
    answer, distractor = (_name(rng) if kind == "name" else str(rng.randrange(1000, 10_000)) for _ in range(2))
    return template.format(x=answer, y=distractor), f" {answer}"


def _name(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).capitalize()


def calibration_items(rng: random.Random) -> Iterator[str]:
    while True:
        yield "".join(_item(_CALIBRATION, rng))


def recall_probe(packer: Packer, length: int) -> list[Window]:
    """One window of items that calibration never sees, or none if not even one item fits."""
    rng = random.Random("probe")
    ids, answers = list(packer.start), list[int]()
    for _ in range(_PROBE_TOKENS):
        context, answer = _item(_PROBE, rng)
        asked, answered = packer.encode(context), packer.encode(context + answer)
        if len(ids) + len(answered) > min(length, _PROBE_TOKENS):
            break
        answers += range(len(ids) + len(asked), len(ids) + len(answered))
        ids += answered + packer.encode(".\n")
    return [Window(torch.tensor(ids[:length]), "recall", tuple(answers))] if answers else []
