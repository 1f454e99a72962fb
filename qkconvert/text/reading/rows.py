"""Turn the records of any format into documents and chats."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import InputError
from . import columns
from .chat import Message, is_chat, to_messages
from .values import ShapeError, as_text, filled_fields, first_of, is_blank

Row = str | list[Message]
Record = tuple[str, object]  # where it stands, such as "chats.csv, line 7", and what was parsed there

_CHAT_IN_A_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


def to_rows(records: Iterable[Record]) -> Iterator[Row]:
    for where, value in records:
        try:
            row = _to_row(value, where)
        except ShapeError as error:
            raise InputError(f"{where}: {error}") from None
        except RecursionError:
            raise InputError(f"{where}: the row is nested too deeply.", "Flatten it.") from None
        if row:
            yield row


def _to_row(value: object, where: str) -> Row:
    if is_blank(value) or isinstance(value, str):
        return as_text(value, "text")
    if is_chat(value):
        return to_messages(value)
    if not isinstance(value, dict):
        raise ShapeError(f"{reprlib.repr(value)} is not a row.", 'Write each row as a string or as {"text": "..."}.')
    if not columns.names_a_row(value) and not all(map(is_blank, value.values())):
        raise columns.no_text_column(value, where)
    return _from_fields(filled_fields(value, columns.KNOWN))


def _from_fields(fields: dict[str, Any]) -> Row:
    """A chat or a pair wins over text, which beside them is usually the same words in some model's template."""
    chat, text = first_of(fields, columns.CHAT), first_of(fields, columns.TEXT)
    prompt, answer = first_of(fields, columns.PROMPT), first_of(fields, columns.ANSWER)
    if chat and _is_transcript(fields[chat]):
        return as_text(fields[chat], chat)
    if chat:
        return _with_system(to_messages(fields[chat]), fields)
    if text and not (prompt and answer):
        return to_messages(fields[text]) if is_chat(fields[text]) else as_text(fields[text], text)
    if prompt:
        return _with_system(_from_pair(fields, prompt, answer), fields)
    return as_text(fields[answer], answer) if answer else ""


def _is_transcript(value: object) -> bool:
    return isinstance(value, str) and not re.match(r"\s*(\{|\[\s*[{\]\"'])", value)


def _from_pair(fields: dict[str, Any], prompt: str, answer: str | None) -> list[Message]:
    asked = _turns(fields, prompt, "user")
    if asked and (context := first_of(fields, (name for name in columns.CONTEXT if name != prompt))):
        asked[-1]["content"] += "\n\n" + as_text(fields[context], context)
    answered = _turns(fields, answer, "assistant") if answer else []
    # Preference datasets repeat the prompt at the start of the chosen chat.
    return answered if any(message["role"] == "user" for message in answered) else asked + answered


def _turns(fields: dict[str, Any], name: str, role: str) -> list[Message]:
    value = fields[name]
    if is_chat(value) or (isinstance(value, str) and _CHAT_IN_A_STRING.match(value)):
        return to_messages(value)
    content = as_text(value, name)
    return [{"role": role, "content": content}] if content else []


def _with_system(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    system = first_of(fields, columns.SYSTEM)
    if system and messages and messages[0]["role"] != "system":
        return _turns(fields, system, "system") + messages
    return messages
