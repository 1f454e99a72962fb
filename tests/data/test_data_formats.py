import csv
import gzip
import io
import json
import tracemalloc
import zipfile

import pytest

from qkconvert.data.reading import decoding, read_rows
from qkconvert.errors import InputError

TEXTS = ["Café, noir", 'He said "no"']
A, B = (json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS)
CSV = 'id,text\n1,"Café, noir"\n2,"He said ""no"""\n'
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief"}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(str(tmp_path / name)))

    return write_and_read


def parquet(**columns):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "text")
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.json", "données [1].JSONL"])
@pytest.mark.parametrize(
    "content",
    [
        f"{A}\n\n  \n{B}",
        f"{A}\r\n{B}\r\n".encode("utf-8-sig"),
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"{A}\n{B}\n".encode("cp1252"),
        json.dumps(TEXTS),
        f'[{A[:-1]}, "score": 0.5, "hash": {2**70}}}, null, {{}}, {B}]',
    ],
)
def test_json_in_lines_or_an_array_whatever_the_suffix(read, name, content):
    assert read(name, content) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        f"[\n{A},\n{B}\n]",
        f'{{"version": 1.25, "tags": ["x"], "anything": [{A}, {B}], "count": 2}}',
        f'{{"train": [{A}], "test": [{B}]}}',
    ],
)
def test_a_json_file_may_span_lines_and_wrap_its_rows(read, content):
    assert read("a.json", content) == TEXTS


def test_json_lines_are_read_as_python_writes_them(read):
    rows = [{"text": "half \ud83d", "score": float("nan")}, {"text": "\ude00 😀", "spans": [{"text": "no"}]}]
    assert read("a.jsonl", "\n".join(map(json.dumps, rows))) == ["half \ufffd", "\ufffd 😀"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("line", ["// a comment", "```", f"[{B},]", f"\ufeff{B}", "{'text': 'a'}", B[:-4]])
def test_broken_json_is_refused_at_its_line(read, name, line):
    with pytest.raises(InputError, match=rf"{name}, line 3: this is not valid JSON \(.+\)"):
        read(name, f"{A}\n\n{line}\n{A}\n")


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r").encode("cp1252"),
        CSV.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(CSV.encode("utf-8-sig"), mtime=0),
        "Export, March\n\n" + CSV + "\n,\n",
        "Messages\n" + CSV,
        'sep=;\nID; Text \n1; Café, noir\n2; "He said ""no"""',
        'id|TEXT\n1|Café, noir\nid|TEXT\n2|He said "no"\n3|NULL',
        'id\ttext\t\n1\tCafé, noir\t\n2\t"He said ""no"""\t',
        'text\nCafé, noir\nHe said "no"',
        'text;\nCafé, noir;\nHe said "no";',
    ],
)
def test_table_layouts(read, content):
    assert read("a.CSV", content) == TEXTS


@pytest.mark.parametrize("late", [['"No', "plain", 'he said"'], ['"No," he said', "plain"], ['"Never closed', "plain"]])
def test_a_stray_quote_in_a_tsv_merges_no_rows(read, late):
    texts = ["a b" * 2000] * 300 + late
    with pytest.raises(InputError, match=r"a\.tsv, line 302: .*quote"):
        read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_quoted_cell_stays_whole(read, separator):
    texts, file = ['Two\n"lines"', "a\tb", "  indented; a | b, c"], io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert read("a.tsv", file.getvalue()) == texts


@pytest.mark.parametrize("cell", [json.dumps(CHAT).replace('"', '""'), repr(CHAT)])
def test_a_chat_in_a_cell(read, cell):
    assert read("a.csv", f'messages,text\n"{cell}",\n,plain\n') == [CHAT, "plain"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_with_mixed_kinds(read, pack):
    content = parquet(Text=["plain", None, None], messages=[None, CHAT, None], image=[b"\xff"] * 3)
    assert read("a.parquet.gz", pack(content)) == ["plain", CHAT]


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({" Content ": "plain"}, "plain"),
        ({"dialogue": "[Ann] Hi"}, "[Ann] Hi"),
        (CHAT, CHAT),
        ({"messages": CHAT, "text": "<s>Hi"}, CHAT),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "GPT", "value": "Hello"}]}, CHAT),
        ({"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]}, CHAT[:1]),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]},
            [{"role": "assistant", "content": '[{"name": "f"}]'}],
        ),
        ({"prompt": "Hi", "completion": "Hello", "text": None}, CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"prompt": "Hi", "chosen": CHAT}, CHAT),
        ({"prompt": "Hi"}, CHAT[:1]),
        ({"systemPrompt": "Be brief", "Question": "Hi", "Answer": "Hello"}, [SYSTEM, *CHAT]),
        ({"input": "Hi", "output": "Hello"}, CHAT),
        (
            {"instruction": "Add", "input": "1 -1", "output": 0},
            [{"role": "user", "content": "Add\n\n1 -1"}, {"role": "assistant", "content": "0"}],
        ),
    ],
)
def test_row_shapes(read, record, row):
    assert read("a.json", json.dumps(record)) == [row]


ASKED, ANSWERED = CHAT
THOUGHT = [ASKED, {"role": "assistant", "content": "Greet back.\n\nHello"}]
PARTS = [{"type": "thinking", "thinking": "Greet back.\n"}, {"type": "text", "text": "Hello"}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED, ANSWERED | {"reasoning_content": "Greet back."}]},
        {"messages": [ASKED | {"thinking": None}, ANSWERED | {"thinking": "<think>\nGreet back.</think>"}]},
        {"messages": [ASKED, {"role": "assistant", "content": PARTS}]},
        {"messages": [ASKED, {"role": "assistant", "reasoning": "Greet back.\n\nHello"}]},
        {"messages": CHAT, "reasoning": "Greet back."},
        {"question": "Hi", "Reasoning": ["Greet back."], "answer": "Hello"},
        {"prompt": "Hi", "reasoning": "Greet back.", "response": "<think>Greet back.</think>\n\nHello"},
    ],
)
def test_reasoning_opens_the_answer_as_plain_text(read, record):
    assert read("a.json", json.dumps(record)) == [THOUGHT]


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"conversations": [ASKED], "chosen": {"from": "gpt", "value": "Hello"}, "rejected": ASKED}, CHAT),
        ({"messages": [ASKED], "chosen": "Hello", "rejected": "No"}, CHAT),
        ({"messages": [ASKED], "chosen": [ANSWERED]}, CHAT),
        ({"messages": [ASKED], "chosen": CHAT}, CHAT),
        ({"messages": [ASKED], "response": "Hello"}, CHAT),
        ({"messages": CHAT, "chosen": "Other"}, CHAT),
        ({"prompt": "Hi", "chosen": ANSWERED}, CHAT),
        ({"chosen": CHAT, "rejected": [ASKED], "score": 1.5}, CHAT),
        ({"chosen": json.dumps(CHAT), "rejected": "[]", "system": "Be brief"}, [SYSTEM, *CHAT]),
        ({"chosen": "Human: Hi", "rejected": "Human: No"}, "Human: Hi"),
        ({"prompt": [ASKED], "ability": "math", "reward_model": {"ground_truth": "7"}}, [ASKED]),
        ({"prompt": "Hi", "label": "7"}, [ASKED]),
        ({"input": [ASKED], "output": "Hello", "reasoning": "on"}, CHAT),
    ],
)
def test_preference_and_reward_rows(read, record, row):
    assert read("a.jsonl", json.dumps(record)) == [row]
    assert read("a.parquet", parquet(**{name: [value] for name, value in record.items()})) == [row]


def test_text_is_cut_at_paragraph_ends(read):
    text = ("A sentence. " * 50 + "\n\n") * 200
    pieces = read("code.py", text)
    assert "".join(pieces) == text
    assert all(len(piece) <= 8000 and piece.endswith("\n\n") for piece in pieces)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.csv", "text\n", "holds no text"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "incomplete gzip"),
        ("a.parquet", "PAR1 and no more", "is damaged or is not Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.pdf", "%PDF-1.7", "is a PDF"),
        ("a.json", f"[{A},\n{B}", "line 2: .*premature EOF"),
        ("a.json", f'[{A},\n{{"score": NaN}}]', "line 2: this is not valid JSON.*jsonl"),
        ("a.jsonl", f"[\n{A}\n]", "line 1: this is not valid JSON.*rename the file to .json"),
        ("a.json", f'{{"text": "about", "data": [{A}]}}', "line 1: both this object and .* 'data'"),
        ("a.json", f'{{"data": [{A}], "text": "about"}}', "line 1: both this object and .* 'data'"),
        ("a.json", json.dumps({"data": TEXTS}), "no column .* 'data'"),
        ("a.jsonl", "[" * 100_000, "not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", "[1, 2]", "1 is not a row"),
        ("a.json", '{"text": {"0": "a"}}', "orient='records'"),
        ("a.json", '{"text": "a", "Text": "b"}', "two fields"),
        ("a.jsonl", f'{A}\n{{"prompt": "a", "antwort": "b"}}', "line 2: no column .* 'prompt', 'antwort'"),
        ("a.json", json.dumps({"prompt": CHAT[:1], "antwort": "b", "label": 1}), "no column"),
        ("a.json", '{"messages": [{"role": "Ann", "content": "a"}]}', "role 'Ann' is unknown"),
        ("a.csv", "Title\nid,notes\n1,a\n", "line 2: no column .* 'id', 'notes'"),
        ("a.csv", "notes\nRain, then sun\n", "line 1: no column .* 'notes'"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', r"line 4: the header names 2 column\(s\), but this row has 3"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: the row's quotes are broken"),
        ("a.csv", "text,id\nRain fell,1\nTotal: 1\n", "line 3: the header names 2"),
        ("a.csv", "```csv\ntext\nRain fell\n```\n", "line 1: this is a code fence"),
        ("a.csv", 'messages\n"[{""role"": "\n', "line 2: the chat is not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_name_the_file_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_spreadsheet_is_refused_whatever_its_suffix(read):
    with pytest.raises(InputError, match="Office file"):
        read("a.csv", zipped())


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("a.json", '["', "a"),
        ("a.json", '{"tags": [', '"abcdefgh",'),
        ("a.jsonl", '"', "a"),
        ("a.csv", "", "a"),
        ("a.csv", 'text\n"', "a\n"),
    ],
)
def test_an_endless_row_is_refused(read, monkeypatch, name, start, unit):
    monkeypatch.setattr(decoding, "MAX_ROW_CHARS", 1000)
    with pytest.raises(InputError, match="longer than 1,000 characters"):
        read(name, start + unit * 5000)


@pytest.mark.parametrize(
    ("name", "start", "unit", "end"),
    [
        ("a.txt", "", "{}", ""),
        ("a.jsonl", "", '{{"text": "{}"}}\n', ""),
        ("a.json", "[", '"{}",', "null]"),
        ("a.json", '{"data": [', '{{"text": "{}"}},', "null]}"),
        ("a.csv", "text\n", "{}\n", ""),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, start, unit, end):
    (tmp_path / name).write_text(start + unit.format("a" * 10_000) * 1600 + end)
    tracemalloc.start()
    try:
        length = sum(map(len, read_rows(str(tmp_path / name))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert length == 16_000_000
    assert peak < 8_000_000


@pytest.mark.parametrize(
    "content",
    [
        "id,type,words\n1,article,The ferry left\n2,blog,By noon\n",
        "id,type,words\n\n1,article,The ferry left\n\n2,blog,By noon\n",
        "type;words\nblog;By noon\nstory;The ferry left\nnews;Rain\n",
        "type\twords\n\narticle\tThe ferry left\nblog\tBy noon\n",
        "type, words\narticle, ferry\nblog, noon\n",
        ",type,words\n0,question,answer\n1,blog,By noon\n",
        "type,words\n1,article,The ferry left\n2,blog,By noon\n",
        'id,words\n1,"Part one\n\nStory\nOnce"\n',
        "id,title,notes\n1,Story,The ferry left\n2,A long day,By noon\n",
        "1,article,The ferry left\n2,blog,By noon\n",
        "article,The ferry left\nblog,By noon\narticle,Rain\n",
    ],
)
def test_a_row_is_never_taken_for_the_header(read, content):
    with pytest.raises(InputError, match=r"a\.csv, line [12]: (no column is known|this looks like a row)"):
        read("a.csv", content)


@pytest.mark.parametrize("title", ["Export", "Export, March\n", "Report,,\n,,", "By,Ann\nOn,Monday", "# a, b, c, d"])
def test_titles_may_lie_above_the_header(read, title):
    assert read("a.csv", f"{title}\nid,text,word count\n1,Rain fell,2\n2,text,1\n") == ["Rain fell", "text"]


def test_a_row_of_one_column_is_no_header(read):
    texts = ["Rain", "body, mind and soul", "Question, answer", "story"]
    assert read("a.csv", "\n".join(["My export", "text", *texts])) == texts


def pair(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ({"prompt": ["q1", "q2"], "completion": ["a1", "a2"], "id": [1, 2]}, [pair("q1", "a1"), pair("q2", "a2")]),
        ({"question": [None, "q2"], "answer": ["a1", 2]}, ["a1", pair("q2", "2")]),
        (
            {"instruction": ["q1", "q2"], "input": ["", "x"], "output": ["a", ""]},
            [pair("q1", "a"), pair("q2\n\nx", "")[:1]],
        ),
        ({"system": "Be brief", "prompt": ["Hi"], "completion": ["Hello"]}, [[SYSTEM, *CHAT]]),
        ({"text": ["a", "", "b"]}, ["a", "b"]),
        ({"messages": [CHAT, pair("q", "a")]}, [CHAT, pair("q", "a")]),
    ],
)
def test_a_list_for_each_column_gives_its_rows(read, columns, rows):
    assert read("a.json", json.dumps(columns)) == rows


@pytest.mark.parametrize("answers", [["a1"], "a1"])
def test_columns_of_different_lengths_are_refused(read, answers):
    with pytest.raises(InputError, match="line 1: one column is a list of 2 rows, but 'completion' is not"):
        read("a.json", json.dumps({"prompt": ["q1", "q2"], "completion": answers}))


@pytest.mark.parametrize(("write", "limit"), [(json.dumps, "8,000,000"), (repr, "1,000,000")])
def test_a_chat_in_a_cell_has_a_limit(read, write, limit):
    cell = write(pair("a" * int(limit.replace(",", "")), "b")).replace('"', '""')
    with pytest.raises(InputError, match=f"line 2: .* limit of {limit} characters"):
        read("a.csv", f'messages\n"{cell}"\n')


def test_a_chat_in_a_cell_may_be_a_printed_array(read):
    assert read("a.csv", f'messages\n"[{CHAT[0]}\n {CHAT[1]}]"\n') == [CHAT]
