"""The names of the columns that hold training text, and how a record's values are found by them."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any, NamedTuple

from ...errors import InputError
from .token_rows import ID_COLUMNS

# Where a row has several columns of a kind, the first listed leads.
CHAT = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
DOCUMENT = ("text", "content", "document", "body", "article", "passage", "paragraph", "sentence", "story")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
ANSWER = (
    *("completion", "response", "output", "answer", "solution"),
    *("reply", "chosen", "assistant", "target", "targets"),
)
CONTEXT = ("input", "context", "choices", "options")
HISTORY = ("history", "chat_history")
SYSTEM = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
REASONING = (
    *("reasoning_content", "reasoning", "thinking", "reasoning_details", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot", "rationale", "explanation"),
)
KNOWN = {*CHAT, *DOCUMENT, *PROMPT, *ANSWER, *CONTEXT, *HISTORY, *SYSTEM, *TOOLS, *REASONING, *ID_COLUMNS}
LABELS = {"", "id", "uid", "index", "label", "task", "source", "category", "difficulty", "metadata", "extra_info"}
_REWARD = {"reward_model", "reward_spec", "ground_truth", "verification_info", "data_source"}  # so no answer is stored
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")

ColumnChooser = Callable[[Iterable[str], str], list[str]]  # given a table's names and its own, those to read


class RawRow(NamedTuple):
    where: str  # such as "chats.csv, line 7"
    value: Any


class NoTextError(InputError):
    """The data has too little text or none. That is no fault where it has images."""


@functools.lru_cache(4096)
def normalize(name: str) -> str:
    """A name in snake case: ' System Prompt ' and 'systemPrompt' are both 'system_prompt'."""
    return "_".join(re.findall(r"[^\W_]+", _CAMEL_HUMP.sub(" ", name))).lower()


def names_a_row(names: Iterable[str]) -> bool:
    """Whether these columns are enough for a row. A prompt beside unknown columns is not: one may be its answer."""
    found = set(map(normalize, names))
    if found & {*CHAT, *DOCUMENT, "chosen", "input_ids"}:
        return True
    is_complete = bool(found & {*ANSWER, *_REWARD}) or found <= KNOWN | LABELS
    return is_complete and not found.isdisjoint(PROMPT)


def columns_to_read(names: Iterable[str], where: str) -> list[str]:
    if not names_a_row(names):
        found = ", ".join(map(repr, names))
        cause = f"{where}: no column is known to hold the text; found {found:.300}."
        raise NoTextError(cause, "Name it 'text', 'messages' or 'input_ids', or name a pair 'prompt' and 'completion'.")
    return [name for name in names if normalize(name) in KNOWN]


def is_blank(value: object) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    return value in (None, [], {}) or value != value  # NaN


def has_any(value: object, names: Sequence[str]) -> bool:
    return isinstance(value, dict) and any(normalize(str(key)) in names for key in value)


class Fields:
    """The filled fields of a record or message, by their normalized names. Each can be taken once."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._values: dict[str, list[Any]] = {}
        for key, value in record.items():
            if not is_blank(value):
                self._values.setdefault(normalize(str(key)), []).append(value)

    def first(self, names: Sequence[str]) -> Any:
        """The value under the first of these names that is filled, or ''."""
        name = self._first_name(names)
        if name is None:
            return ""
        value, *others = self._values[name]
        if any(other != value for other in others):
            raise InputError(f"two fields are called '{name}'.", "Rename or remove one.")
        return str(value) if isinstance(value, Number) else value

    def take(self, names: Sequence[str]) -> Any:
        value = self.first(names)
        self._values.pop(self._first_name(names) or "", None)
        return value

    def take_all(self, names: Sequence[str]) -> list[Any]:
        """Every value under these names, but for numbers, which are labels."""
        values = [value for name in names for value in self._values.pop(name, [])]
        return [value for value in values if not isinstance(value, Number)]

    def _first_name(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self._values), None)
