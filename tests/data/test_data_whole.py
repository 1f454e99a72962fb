"""Whatever text a row holds for training reaches the fit."""

import json

import pytest
import tiny

from qkconvert.data.reading import read_rows
from qkconvert.data.selection import Selector
from qkconvert.data.templates import render_whole
from qkconvert.options import FitOptions

LOOP = "{% for m in messages %}{% set text = m.content %}BODY{% endfor %}"
CUT = "{% set text = text.split('</think>')[-1] %}"
PRINT = "[{{ m.role }}]{{ text }};"
CUTS_ALL = LOOP.replace("BODY", CUT + PRINT)
CUTS_EARLIER = LOOP.replace("BODY", "{% if not loop.last %}" + CUT + "{% endif %}" + PRINT)
TWO_ROLES = LOOP.replace("BODY", "{% if m.role in ('user', 'assistant') %}" + PRINT + "{% endif %}")
QUOTES_TOOLS = LOOP.replace("BODY", "{% if m.role == 'tool' %}{% set text = text|tojson %}{% endif %}" + PRINT)
PAIR = {"instruction": "Q", "output": "A"}


def chat(**contents):
    return [{"role": role.rstrip("2"), "content": content} for role, content in contents.items()]


THINKING = chat(user="Q", assistant="<think>T</think>A", user2="R", assistant2="<think>U</think>B")


@pytest.mark.parametrize(
    ("template", "turns", "text"),
    [
        (CUTS_ALL, THINKING, "[user]Q;[assistant]<think>T</think>A;[user]R;[assistant]<think>U</think>B;"),
        (CUTS_EARLIER, THINKING, "[user]Q;[assistant]<think>T</think>A;[user]R;[assistant]<think>U</think>B;"),
        (CUTS_ALL, chat(user="Q", assistant="T</think>A"), "[user]Q;[assistant]T</think>A;"),
        (TWO_ROLES, chat(system="S", user="Q", tool="X", assistant="A"), "[user]S\n\nQ;[user]X;[assistant]A;"),
        (QUOTES_TOOLS, chat(user="Q", tool='a"b'), '[user]Q;[tool]"a\\"b";'),
        ("{{ messages[-1].content }}", chat(user="Q", assistant="A"), "Q\nA"),
    ],
)
def test_a_template_cuts_nothing(template, turns, text):
    assert render_whole(tiny.tokenizer(template=template), turns) == text


def test_reasoning_that_the_template_cuts_is_in_the_fit(tmp_path):
    rows = [{"messages": chat(user=f"Q{i}", assistant=f"<think>{'Why. ' * 40}</think>A")} for i in range(30)]
    (data := tmp_path / "a.json").write_text(json.dumps(rows))
    tokenizer = tiny.tokenizer(template=CUTS_ALL)
    corpus = Selector(tokenizer, tiny.architecture(), FitOptions(data=data, tokens=2048)).for_fit()
    text = "".join(tokenizer.decode(window.ids[1:]) for window in corpus.windows if window.kind == "data")
    assert text.count("Why.") > 150


AFTER_HISTORY = chat(system="S", user="H", assistant="I", user2="Q", assistant2="A")
CALL = {"type": "tool_use", "name": "f", "input": {"x": 1}}


@pytest.mark.parametrize(
    ("record", "row"),
    [
        (PAIR | {"system": "S", "history": [["H", "I"]]}, AFTER_HISTORY),
        (PAIR | {"system": "S", "history": "[('H', 'I')]"}, AFTER_HISTORY),
        (PAIR | {"system": "S", "history": '[["H", "I"]]'}, AFTER_HISTORY),
        (PAIR | {"system": "S", "history": ["H", "I"]}, AFTER_HISTORY),
        (PAIR | {"system": "S", "history": [{"user": "H", "bot": "I"}]}, AFTER_HISTORY),
        (PAIR | {"chatHistory": AFTER_HISTORY[:3]}, AFTER_HISTORY),
        (PAIR | {"conversation": AFTER_HISTORY[:3]}, AFTER_HISTORY),
        (PAIR | {"messages": AFTER_HISTORY, "solution": "Other"}, AFTER_HISTORY),
        (PAIR | {"history": "[]", "tools": "[]", "cot": True}, chat(user="Q", assistant="A")),
        ({"text": "D", "history": {"edits": 3}}, "D"),
        ({"text": "D", "reasoning": "T"}, "T\n\nD"),
        ({"problem": "Q", "solution": "So it is 4.", "answer": "4"}, chat(user="Q", assistant="So it is 4.\n\n4")),
        (PAIR | {"rationale": "T", "thinking": "U"}, chat(user="Q", assistant="U\n\nT\n\nA")),
        (PAIR | {"reasoning": {"effort": "high"}}, chat(user="Q", assistant="A")),
        (PAIR | {"reasoning_details": [{"type": "x", "summary": "T"}]}, chat(user="Q", assistant="T\n\nA")),
        (PAIR | {"input": "X", "context": "Y", "question": "Z"}, chat(user="Q\n\nX\n\nY\n\nZ", assistant="A")),
        ({"passage": "P", "question": "Q", "answer": True}, chat(user="Q\n\nP", assistant="True")),
        (PAIR | {"choices": ["X", "Y"]}, chat(user="Q\n\nX\nY", assistant="A")),
        (PAIR | {"text": "### Q ### A"}, chat(user="Q", assistant="A")),
        (PAIR | {"tools": [{"name": "f"}]}, chat(system='[{"name": "f"}]', user="Q", assistant="A")),
        ({"messages": chat(system="S", user="Q"), "system": "T"}, chat(system="S\n\nT", user="Q")),
        (
            [{"role": "assistant", "content": "A", "tool_calls": [{"name": "f"}]}],
            chat(assistant='A\n\n[{"name": "f"}]'),
        ),
        (chat(assistant=["A", CALL]), chat(assistant=f"A\n{json.dumps(CALL)}")),
    ],
)
def test_every_column_of_text_is_in_the_row(tmp_path, record, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert list(read_rows(str(tmp_path / "a.jsonl"))) == [row]
