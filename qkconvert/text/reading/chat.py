"""Bring the dialects of chat messages to one form."""

import ast
import json
import reprlib
from typing import Any

from .columns import normalise
from .values import ShapeError, as_text, filled_fields, first_of, is_blank

Message = dict[str, str]

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_CALL_KEYS = ("tool_calls", "function_call")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
_REMEDY = 'Write a chat as [{"role": "user", "content": "..."}, ...].'


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {normalise(str(key)) for key in value}
    return bool(keys.intersection(_ROLE_KEYS) and keys.intersection(_CONTENT_KEYS + _CALL_KEYS))


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def to_messages(chat: object) -> list[Message]:
    """The messages that are not blank, from a list or from the string that a table keeps a list in."""
    turns = _parse(chat) if isinstance(chat, str) else chat
    if not isinstance(turns, list):
        raise ShapeError(f"the chat {reprlib.repr(turns)} is not a list of messages.", _REMEDY)
    messages = (_to_message(turn) for turn in turns if not is_blank(turn))
    return [message for message in messages if message["content"]]


def _parse(cell: str) -> object:
    try:
        return json.loads(cell, strict=False)
    except ValueError as json_error:
        try:
            return ast.literal_eval(cell.strip())  # pandas writes lists to CSV as Python
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ShapeError(f"the chat is not valid JSON ({json_error}).", _REMEDY) from None


def _to_message(turn: Any) -> Message:
    if not is_message(turn):
        raise ShapeError(f"the message {reprlib.repr(turn)} lacks a role or content.", _REMEDY)
    fields = filled_fields(turn, _ROLE_KEYS + _CONTENT_KEYS + _CALL_KEYS)
    role = fields[key] if (key := first_of(fields, _ROLE_KEYS)) else ""
    if normalise(str(role)) not in _ROLES:
        raise ShapeError(f"the role {reprlib.repr(role)} is unknown.", "Use system, user, assistant or tool.")
    return {"role": _ROLES[normalise(str(role))], "content": _content(fields)}


def _content(fields: dict[str, Any]) -> str:
    """Tool calls stand in for missing content, so that the turns still alternate."""
    key = first_of(fields, _CONTENT_KEYS + _CALL_KEYS)
    if key is None:
        return ""
    value = fields[key]
    if isinstance(value, dict) or (key in _CALL_KEYS and isinstance(value, list)):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, key)
