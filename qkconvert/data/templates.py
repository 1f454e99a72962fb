"""Render a chat with the model's own template."""

import json
import re
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from .reading.chats import THINK_TAG, Chat

# Some templates print today's date, and a run must give the same bytes on any day.
_DATE = "|replace('%Y', '2025')|replace('%m', '01')|replace('%d', '15')|replace('%b', 'Jan')|replace('%B', 'January')"
_FIXED_DATE = "{% macro strftime_now(form) %}{{ form" + _DATE + " }}{% endmacro %}"
_PLACEHOLDER = re.compile(r"QKCONVERT(\d+)MESSAGE")


def render(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str:
    """The chat as the template prints it, or its messages as lines if no template takes it."""
    for turns in (chat, _without_system_role(chat)):
        if (text := _applied(tokenizer, turns)) is not None:
            return text
    return _as_lines(chat)


def render_whole(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str:
    """The same, with all of the chat's text. Templates cut <think> blocks, and pass over roles they don't know."""
    for turns in (chat, _without_system_role(chat), _without_system_role(_without_tool_role(chat))):
        for text in _renderings(tokenizer, turns):
            if _holds_all(text, turns):
                return text
    return _as_lines(chat)


def _renderings(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> Iterator[str]:
    """The template's text, then that with its earlier messages, and with all, hidden from it behind placeholders."""
    for hidden in (0, len(chat) - 1, len(chat)):
        turns = [turn | {"content": f"QKCONVERT{number}MESSAGE"} for number, turn in enumerate(chat[:hidden])]
        text = _applied(tokenizer, turns + chat[hidden:])
        if text is not None:
            contents = {str(number): turn["content"] for number, turn in enumerate(chat[:hidden])}
            yield _filled(text, contents)


def _filled(text: str, contents: dict[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: contents.get(match[1], match[0]), text)


def _holds_all(text: str, chat: Chat) -> bool:
    """Whether the messages are all there, in order. A template may move the system prompt, or quote a tool."""
    position = 0
    for number, turn in enumerate(chat):
        is_system_prompt = number == 0 and turn["role"] == "system"
        for piece in map(str.strip, THINK_TAG.split(turn["content"])):
            found = text.find(piece, position)
            if found < 0 and turn["role"] == "tool":
                found = text.find(json.dumps(piece, ensure_ascii=False)[1:-1], position)
            if found < 0:
                return False
            if not is_system_prompt:
                position = found + len(piece)
    return True


def _applied(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str | None:
    if not tokenizer.chat_template:
        return None
    try:
        template = _FIXED_DATE + tokenizer.get_chat_template()
        return tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    except ImportError:
        raise
    except Exception:  # templates reject a role, or an order of roles, by raising whatever they like
        return None


def _as_lines(chat: Chat) -> str:
    return "\n".join(turn["content"] for turn in chat)


def _without_system_role(chat: Chat) -> Chat:
    if len(chat) < 2 or chat[0]["role"] != "system":
        return chat
    system, first, *rest = chat
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _without_tool_role(chat: Chat) -> Chat:
    return [turn | {"role": "user"} if turn["role"] == "tool" else turn for turn in chat]
