"""Turn the records of any format into documents and chats."""

import ast
import functools
import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any

from ...errors import InputError
from .token_rows import ID_COLUMNS, TokenIds, token_rows

Row = str | list[dict[str, str]]
Record = tuple[str, object]  # where it stands, such as "chats.csv, line 7", and what was parsed there

# Where a row has several columns of a kind, the first listed wins.
CHAT = ["messages", "conversations", "conversation", "chat", "dialogue", "dialog"]
_TEXT = ["text", "content", "document", "body", "article", "passage", "paragraph", "sentence", "story"]
_PROMPT = ["instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human"]
_ANSWER = "completion response output answer solution reply chosen assistant target targets".split()  # noqa: SIM905
_SYSTEM = ["system", "system_prompt", "system_message"]
_REASONING = ["reasoning_content", "reasoning", "thinking"]
KNOWN = {*CHAT, *_TEXT, *_PROMPT, *_ANSWER, *_SYSTEM, *_REASONING, *ID_COLUMNS, "context"}
_REWARD = {"reward_model", "reward_spec", "ground_truth", "verification_info", "data_source"}  # so no answer is stored
_LABELS = {"", "id", "uid", "index", "label", "task", "source", "category", "difficulty", "metadata", "extra_info"}
_SWITCH = re.compile(r"(?i)|on|off|true|false|none|low|medium|high|[\d.]+")  # whether to reason, not the reasoning
_ROLE, _CALLS = ["role", "from", "speaker"], ["tool_calls", "function_call"]
_CONTENT, _PART = ["content", "value", "text", "parts", "message"], ["text", "content", *_REASONING]
_ROLES = {
    "system": {"system", "developer"},
    "user": {"user", "human", "prompter"},
    "assistant": {"assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "function_call", "tool_call"},
    "tool": {"tool", "function", "observation", "ipython", "function_response", "tool_response"},
}


def to_rows(records: Iterable[Record]) -> Iterator[Row | TokenIds]:
    for where, value in records:
        if isinstance(value, dict) and not all(map(is_blank, value.values())):
            value = {name: value[name] for name in columns_to_read(value, where)}
            columns = {normalize(name): cell for name, cell in value.items() if not is_blank(cell)}
            if "input_ids" in columns:
                yield from token_rows(columns, where)
                continue
        try:
            yield from filter(None, [_to_row(value)])
        except (InputError, RecursionError, UnicodeDecodeError) as error:
            raise InputError(f"{where}: {error}") from None


@functools.lru_cache(4096)
def normalize(name: str) -> str:
    """' System Prompt ' and 'systemPrompt' are both 'system_prompt'."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name))).lower()


def names_a_row(names: Iterable[str]) -> bool:
    """Whether these columns are enough for a row. A prompt beside unknown columns is not: one may be its answer."""
    found = set(map(normalize, names))
    complete = found & {*_ANSWER, *_REWARD} or found <= KNOWN | _LABELS
    return bool(found & {*CHAT, *_TEXT, "chosen", "input_ids"} or (found & {*_PROMPT} and complete))


def columns_to_read(names: Iterable[str], where: str) -> list[str]:
    if not names_a_row(names):
        cause = f"{where}: no column is known to hold the text; found {str(list(names))[1:-1][:300]}."
        raise InputError(cause, "Name it 'text' or 'messages', or name a pair 'prompt' and 'completion'.")
    return [name for name in names if normalize(name) in KNOWN]


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str | bytes) else value in (None, [], {}) or value != value  # NaN


def is_message(value: object) -> bool:
    return _has(value, _ROLE) and _has(value, _CONTENT + _CALLS + _REASONING)


def _has(value: object, names: list[str]) -> bool:
    return isinstance(value, dict) and any(normalize(str(key)) in names for key in value)


def _to_row(value: object) -> Row:
    """A chat or a pair wins over text, which beside them is usually the same words in some model's template."""
    if not (isinstance(value, str | dict) or is_blank(value) or _is_chat(value)):
        raise InputError(f"{reprlib.repr(value)} is not a row.", 'Write each row as a string or as {"text": "..."}.')
    record = value if isinstance(value, dict) else {"text": value}
    chat, text, prompt, answer = (_take(record, names) for names in (CHAT, _TEXT, _PROMPT, _ANSWER))
    if text and not chat and not (prompt and answer):
        return _messages(text) if isinstance(text, list) and _is_chat(text) else _text(text)
    is_transcript = chat and isinstance(chat, str) and not re.match(r"\s*(\{|\[\s*[{\]\"'])", chat)
    if is_transcript or not (chat or prompt or _is_chat(answer)):
        return _text(chat or answer)
    turns = _messages(chat) if chat else _turns(prompt, "user")
    if turns and not chat and (context := _take(record, ["input", "context"])):
        turns[-1]["content"] += "\n\n" + _text(context)
    if not (chat and turns and turns[-1]["role"] == "assistant"):
        answered = _turns(answer, "assistant")  # preference datasets often repeat the prompt in it
        turns = answered if any(turn["role"] == "user" for turn in answered) else turns + answered
    last = turns.pop() if turns and turns[-1]["role"] == "assistant" else {"role": "assistant"}
    turns += _messages([last | {"reasoning": _take(record, _REASONING)}])
    return _turns(_take(record, _SYSTEM), "system") + turns if turns and turns[0]["role"] != "system" else turns


def _take(record: dict[str, Any], names: list[str]) -> Any:
    """Remove and return the value under the first of these names that is filled, or ''."""
    keys = sorted((names.index(name), key) for key in record if (name := normalize(str(key))) in names)
    filled = [(rank, key) for rank, key in keys if not is_blank(record[key])]
    values = [record.pop(key) for rank, key in filled if rank == filled[0][0]] or [""]
    if values[0] != values[-1]:
        raise InputError(f"two fields are called '{names[filled[0][0]]}'.", "Rename or remove one.")
    return str(values[0]) if isinstance(values[0], Number) else values[0]


def _is_chat(value: object) -> bool:
    in_a_cell = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""", value)
    return bool(in_a_cell) or (isinstance(value, list) and any(map(is_message, value[:1])))


def _turns(value: Any, role: str) -> list[dict[str, str]]:
    value = [value] if is_message(value) else value
    return _messages(value if _is_chat(value) else [{"role": role, "content": _text(value)}])


def _messages(chat: Any) -> list[dict[str, str]]:
    """The messages that are not blank, from a list or from a cell, where pandas writes a list as Python."""
    try:
        if isinstance(chat, str):
            chat = ast.literal_eval(chat.strip()) if re.match(r"[\s\[{]*'", chat) else json.loads(chat, strict=False)
    except (ValueError, SyntaxError, TypeError, MemoryError) as error:
        raise InputError(f"the chat is not valid JSON ({error}).", "Correct it.") from None
    if not isinstance(chat, list) or not all(is_blank(turn) or is_message(turn) for turn in chat):
        raise InputError(f"{reprlib.repr(chat)} is no chat.", 'Write [{"role": "user", "content": "..."}, ...].')
    return [message for turn in chat if not is_blank(turn) and (message := _message(dict(turn)))["content"]]


def _message(turn: dict[str, Any]) -> dict[str, str]:
    given, content, calls, thought = (_take(turn, names) for names in (_ROLE, _CONTENT, _CALLS, _REASONING))
    if not (role := next((role for role, names in _ROLES.items() if normalize(str(given)) in names), None)):
        raise InputError(f"the role {reprlib.repr(given)} is unknown.", "Use system, user, assistant or tool.")
    as_json = isinstance(content, dict) if content else isinstance(calls, dict | list)  # calls stand in for content
    text = _text(json.dumps(content or calls, ensure_ascii=False, default=str) if as_json else content or calls)
    if isinstance(thought, str | list) and not _SWITCH.fullmatch(steps := _text(thought).strip()):
        # As plain text, since many chat templates print no reasoning field, and some strip <think> blocks.
        text = re.sub("</?think>", "", text if steps in text else f"{steps}\n\n{text}").strip()
    return {"role": role, "content": text}


def _text(value: object) -> str:
    if is_blank(value):
        return ""
    if isinstance(value, str | bytes):  # JSON can hold half an emoji, which makes tokenizers fail
        return value.decode() if isinstance(value, bytes) else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if isinstance(value, list) and all(isinstance(p, str | None) or _has(p, ["type", *_PART]) for p in value):
        parts = (_take(dict(part), _PART) if isinstance(part, dict) else part for part in value)  # images have no text
        return "\n".join(filter(None, map(_text, parts)))
    raise InputError(f"{reprlib.repr(value)} is not text.", "Make it a string; from pandas, use orient='records'.")
