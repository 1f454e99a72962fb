"""The names under which datasets keep their text. Where a row has several of a kind, the first listed wins."""

import re
from collections.abc import Iterable

from ...errors import InputError

CHAT = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
TEXT = ("text", "content", "document", "body", "article", "passage", "paragraph", "sentence", "story")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
CONTEXT = ("input", "context")
ANSWER = (
    *("completion", "response", "output", "answer", "solution", "reply"),
    *("chosen", "assistant", "target", "targets"),
)
SYSTEM = ("system", "system_prompt", "system_message")
KNOWN = frozenset(CHAT + TEXT + PROMPT + CONTEXT + ANSWER + SYSTEM)


def normalise(name: str) -> str:
    """' System Prompt ' and 'systemPrompt' are both 'system_prompt'."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name))
    return "_".join(words).lower()


def names_a_row(names: Iterable[str]) -> bool:
    """Whether these columns are enough for a row. A prompt beside unknown columns is not: one may be its answer."""
    found = {normalise(name) for name in names}
    if found.intersection(CHAT + TEXT):
        return True
    return bool(found.intersection(PROMPT)) and (bool(found.intersection(ANSWER)) or found <= KNOWN | {"id", ""})


def columns_to_read(names: list[str], where: str) -> list[str]:
    if not names_a_row(names):
        raise no_text_column(names, where)
    return [name for name in names if normalise(name) in KNOWN]


def no_text_column(names: Iterable[str], where: str) -> InputError:
    found = ", ".join(repr(name[:40]) for name in list(names)[:12])
    return InputError(
        f"{where}: no column is known to hold the text; found {found}.",
        "Name it 'text' or 'messages', or name a pair 'prompt' and 'completion'.",
    )
