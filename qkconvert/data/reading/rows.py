"""Turn the records of any format into documents, chats and token ids."""

import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import InputError
from .chats import Chat, as_json, as_turns, is_chat, is_transcript, joined, text_of, to_messages, with_reasoning
from .columns import (
    ANSWER,
    CHAT,
    CONTEXT,
    DOCUMENT,
    HISTORY,
    PROMPT,
    SYSTEM,
    TOOLS,
    Fields,
    RawRow,
    columns_to_read,
    is_blank,
    normalize,
)
from .token_rows import TokenIds, token_rows

Row = str | Chat


def to_rows(records: Iterable[RawRow]) -> Iterator[Row | TokenIds]:
    """The rows that are not blank."""
    for where, value in records:
        record = _filled_columns(value, where)
        by_name = {normalize(name): cell for name, cell in record.items()}
        if "input_ids" in by_name:
            yield from token_rows(by_name, where)
            continue
        try:
            for fields in _split_columns(record):
                if row := _to_row(fields):
                    yield row
        except (InputError, RecursionError, UnicodeDecodeError) as error:
            raise InputError(f"{where}: {error}") from None


def _filled_columns(value: object, where: str) -> dict[str, Any]:
    if is_blank(value) or (isinstance(value, dict) and all(map(is_blank, value.values()))):
        return {}
    if isinstance(value, dict):
        return {name: value[name] for name in columns_to_read(value, where) if not is_blank(value[name])}
    if isinstance(value, str):
        return {"text": value}
    if is_chat(value):
        return {"messages": value}
    cause = f"{where}: {reprlib.repr(value)} is not a row."
    raise InputError(cause, 'Write each row as a string, as {"text": "..."} or as {"input_ids": [...]}.')


def _split_columns(record: dict[str, Any]) -> Iterator[Fields]:
    """The record's fields or, where it holds a list for each column, those of each of its rows."""
    fields = Fields(record)
    prompt, answer = fields.first(PROMPT), fields.first(ANSWER)
    lead = fields.first(CHAT) or (answer and prompt) or fields.first(DOCUMENT) or prompt or answer
    if not isinstance(lead, list) or any(isinstance(cell, dict) for cell in lead):  # messages, or parts
        yield fields
        return
    shared = {name: value for name, value in record.items() if normalize(name) in SYSTEM and isinstance(value, str)}
    columns = {name: value for name, value in record.items() if name not in shared}
    for name, column in columns.items():
        if not isinstance(column, list) or len(column) != len(lead):
            cause = f"one column is a list of {len(lead):,} rows, but '{name}' is not."
            raise InputError(cause, "Write an object for each row, with strings for its text.")
    for index in range(len(lead)):
        yield Fields(shared | {name: column[index] for name, column in columns.items()})


def _to_row(fields: Fields) -> Row:
    """A chat or a pair wins over a document, which beside them is often the same words in some model's template."""
    chat, prompt, answer = fields.take(CHAT), fields.take(PROMPT), fields.take(ANSWER)
    if not chat and not (prompt and answer) and (document := fields.take(DOCUMENT)):
        if isinstance(document, list) and is_chat(document):
            return _with_opening(to_messages(document), fields)
        return with_reasoning(text_of(document), fields)
    if chat and is_transcript(chat):
        return joined([chat, prompt, answer], whole_last=True)
    if not (chat or prompt or is_chat(answer)):
        return with_reasoning(text_of(answer), fields)

    turns = to_messages(chat) if chat else []
    if not turns or (answer and _is_next_prompt(prompt, turns)):
        turns += _asked(prompt, answer, fields)
    if not turns or turns[-1]["role"] != "assistant" or not chat:
        answered = _answered(answer, fields)
        repeats_prompt = any(turn["role"] == "user" for turn in answered)  # as preference datasets often do
        turns = answered if repeats_prompt else turns + answered
    return _with_opening(_with_last_reasoning(turns, fields), fields)


def _is_next_prompt(prompt: Any, turns: Chat) -> bool:
    """Whether a prompt beside a chat continues it. More often it is a copy of one of its messages."""
    return isinstance(prompt, str) and not any(prompt.strip() in turn["content"] for turn in turns)


def _asked(prompt: Any, answer: Any, fields: Fields) -> Chat:
    """The prompt, with the row's other inputs after it."""
    turns = as_turns(prompt, "user")
    if not turns:
        return turns
    asked = turns[-1]["content"]
    inputs = [joined([fields.take(CONTEXT)]), *fields.take_all(CONTEXT)]
    others = fields.take_all(PROMPT)
    for document in fields.take_all(DOCUMENT):
        text = joined([document]).strip()
        is_copy = asked.strip() in text or (isinstance(answer, str) and text in answer)
        if not is_copy:
            others.append(document)
    unseen = [other for other in others if joined([other]).strip() not in asked]
    if extra := joined(inputs + unseen):
        turns[-1]["content"] += f"\n\n{extra}"
    return turns


def _answered(answer: Any, fields: Fields) -> Chat:
    """The answer, after any other that the row has: a `solution` is often the way to a short `answer`."""
    turns = as_turns(answer, "assistant")
    if turns:
        last = turns[-1]["content"]
        others = [other for other in fields.take_all(ANSWER) if isinstance(other, str) and not is_chat(other)]
        unseen = [other for other in others if other.strip() not in last]
        turns[-1]["content"] = joined([*unseen, last], whole_last=True)
    return turns


def _with_last_reasoning(turns: Chat, fields: Fields) -> Chat:
    """The row's own reasoning belongs to its last answer."""
    answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else ""
    return turns + as_turns(with_reasoning(answer, fields), "assistant")


def _with_opening(turns: Chat, fields: Fields) -> Chat:
    """The chat after the row's system prompt, tools and history."""
    if not turns:
        return turns
    history = _history(fields.take(HISTORY))
    if turns[: len(history)] != history:
        start = 1 if turns[0]["role"] == "system" else 0
        turns[start:start] = history
    own = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
    system = [turn["content"] for turn in as_turns(fields.take(SYSTEM), "system")]
    tools = [as_json(value) for value in fields.take_all(TOOLS) if value != "[]"]
    opening = joined([own, *system, *tools])
    return [{"role": "system", "content": opening}, *turns] if opening else turns


def _history(value: Any) -> Chat:
    if is_transcript(value):
        return as_turns(value, "user")
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):  # the last is the assistant's
        roles = ("user", "assistant")
        return to_messages([{"role": roles[(len(value) - i) % 2], "content": text} for i, text in enumerate(value)])
    return to_messages(value)
