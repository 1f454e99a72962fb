"""Bring a chat, however a dataset spells it, to messages with a role and a content that holds all their text."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable
from typing import Any

from ...errors import InputError
from .columns import ANSWER, PROMPT, REASONING, SYSTEM, Fields, has_any, is_blank, normalize

Message = dict[str, str]
Chat = list[Message]

# In characters. Python's parser takes hundreds of bytes for each.
MAX_JSON_CELL, MAX_PYTHON_CELL = 8_000_000, 1_000_000
THINK_TAG = re.compile("</?think>")

_ROLE = ("role", "from", "speaker")
_CONTENT = ("content", "value", "text", "parts", "message")
_CALLS = ("tool_calls", "function_call")
_PART_TEXT = (*REASONING, "text", "content", "summary")
_PART_CALL = ("input", "arguments", "function", *_CALLS, "function_response")
_ROLES = {
    "system": {"system", "developer"},
    "user": {"user", "human", "prompter"},
    "assistant": {"assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "function_call", "tool_call"},
    "tool": {"tool", "function", "observation", "ipython", "function_response", "tool_response"},
}
_REPLY = (*ANSWER, "bot", "gpt")
_SWITCH = re.compile(r"(?i)|on|off|true|false|none|low|medium|high|[\d.]+")  # whether to reason, not the reasoning
_HALF_EMOJI = re.compile("[\ud800-\udfff]")  # JSON can hold one, and it makes tokenizers fail
_CHAT_IN_A_CELL = re.compile(
    r"""
    \s* \[ \s* \{ \s*                         # [{"role": ...
    ["'] (role|from|content) ["'] \s* :
    """,
    re.VERBOSE,
)
_DATA_IN_A_CELL = re.compile(
    r"""
    \s* (?: \{ | \[ [\s\[(]* [{\]"'] )        # JSON or Python, where "[Ann] Hi" is a transcript
    """,
    re.VERBOSE,
)


def is_message(value: object) -> bool:
    return has_any(value, _ROLE) and has_any(value, _CONTENT + _CALLS + REASONING)


def is_chat(value: object) -> bool:
    if isinstance(value, str):
        return bool(_CHAT_IN_A_CELL.match(value))
    return isinstance(value, list) and bool(value) and is_message(value[0])


def is_transcript(value: object) -> bool:
    """Whether a chat's column holds running text rather than messages."""
    return isinstance(value, str) and not _DATA_IN_A_CELL.match(value)


def as_turns(value: Any, role: str) -> Chat:
    """The messages that a column holds, or its text as a message of `role`."""
    if is_message(value):
        return to_messages([value])
    return to_messages(value if is_chat(value) else [{"role": role, "content": text_of(value)}])


def to_messages(chat: Any) -> Chat:
    """The messages that are not blank. A turn is a message, or a prompt and its answer as in Alpaca's history."""
    turns = parse_cell(chat) if isinstance(chat, str) else chat
    messages: Chat = []
    for turn in turns if isinstance(turns, list) else [turns]:
        if is_message(turn):
            messages.append(_message(turn))
        elif isinstance(turn, list | tuple) and len(turn) == 2:
            messages += as_turns(turn[0], "user") + as_turns(turn[1], "assistant")
        elif has_any(turn, PROMPT) and has_any(turn, _REPLY):
            fields = Fields(turn)
            messages += as_turns(fields.take(SYSTEM), "system")
            messages += as_turns(joined(fields.take_all(PROMPT)), "user")
            messages += as_turns(with_reasoning(text_of(fields.take(_REPLY)), fields), "assistant")
        elif not is_blank(turn):
            raise InputError(f"{reprlib.repr(turns)} is no chat.", 'Write [{"role": "user", "content": "..."}, ...].')
    return [message for message in messages if message["content"]]


def parse_cell(cell: str) -> Any:
    """The list that a cell holds as JSON or, as pandas writes it, as Python."""
    if len(cell) > MAX_JSON_CELL:
        raise InputError(f"the chat's cell is past the limit of {MAX_JSON_CELL:,} characters.", "Save it as JSONL.")
    try:
        return json.loads(cell, strict=False)
    except ValueError as error:
        cause = f"the chat is not valid JSON ({error})"
    if len(cell) > MAX_PYTHON_CELL:
        cause += f", and as a Python list it is past the limit of {MAX_PYTHON_CELL:,} characters."
        raise InputError(cause, "Save it as JSONL.")
    try:
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))  # an array prints no commas
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise InputError(f"{cause}.", "Correct it.") from None


def _message(turn: dict[str, Any]) -> Message:
    fields = Fields(turn)
    given = fields.take(_ROLE)
    role = next((role for role, names in _ROLES.items() if normalize(str(given)) in names), None)
    if role is None:
        raise InputError(f"the role {reprlib.repr(given)} is unknown.", "Use system, user, assistant or tool.")
    text = joined([fields.take(_CONTENT), *map(as_json, fields.take_all(_CALLS))])
    return {"role": role, "content": with_reasoning(text, fields)}


def with_reasoning(answer: str, fields: Fields) -> str:
    """The answer after the reasoning in `fields`. That is plain text, since many templates print no such field."""
    thoughts = []
    for value in fields.take_all(REASONING):
        thought = _part_text(value) if isinstance(value, dict) else joined([value])
        if not _SWITCH.fullmatch(thought.strip()):
            thoughts.append(thought.strip())
    if not thoughts:
        return answer
    new = [thought for thought in thoughts if thought not in answer]
    return THINK_TAG.sub("", joined([*new, answer], whole_last=True)).strip()


def joined(values: Iterable[Any], whole_last: bool = False) -> str:
    """The values' texts between blank lines, less any that an earlier one holds. Other data is written as JSON."""
    texts = [text_of(value) if _is_text(value) else as_json(value) for value in values]
    kept: list[str] = []
    for number, text in enumerate(texts, 1):
        is_repeat = any(text.strip() in earlier for earlier in kept)
        if text and (not is_repeat or (whole_last and number == len(texts))):
            kept.append(text)
    return "\n\n".join(kept)


def as_json(value: Any) -> str:
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text_of(value)


def text_of(value: Any) -> str:
    """The text of a string, or of a list of parts, whose images have none."""
    if not _is_text(value):
        raise InputError(f"{reprlib.repr(value)} is not text.", "Make it a string; from pandas, use orient='records'.")
    if is_blank(value):
        return ""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return _HALF_EMOJI.sub("\ufffd", value)
    texts = (_part_text(part) if isinstance(part, dict) else text_of(part) for part in value)
    return "\n".join(filter(None, texts))


def _is_text(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(part, str | None) or _is_part(part) for part in value)
    return isinstance(value, str | bytes) or is_blank(value)


def _is_part(value: object) -> bool:
    return has_any(value, ("type", "image", "image_url", *_PART_TEXT, *_CALLS))


def _part_text(part: dict[str, Any]) -> str:
    fields = Fields(part)
    if fields.first(_PART_CALL):
        return as_json({key: value for key, value in part.items() if value is not None})
    return joined(fields.take_all(_PART_TEXT))
