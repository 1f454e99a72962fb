import gzip
import json
from collections import Counter
from unittest.mock import Mock

import pytest
import tiny

from qkconvert import InputError
from qkconvert.data.builtin import TEXT_KINDS, documents
from qkconvert.data.selection import Selector
from qkconvert.data.windows import Packer
from qkconvert.families.architecture import Architecture
from qkconvert.options import FitOptions

CHAT = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}, {"role": "assistant", "content": "A"}]


def corpus(tokenizer=None, config=None, **options):
    return Selector(
        tokenizer or tiny.tokenizer(), Architecture(config or tiny.config()), FitOptions(**options)
    ).for_fit()


def jsonl(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_window_starts_as_the_tokenizer_starts_a_text(adds_bos):
    made = corpus(tiny.tokenizer(adds_bos, tiny.TEMPLATE if adds_bos else None))
    for window in made.windows + made.held_out:
        starts = [i for i in (window.ids == 0).nonzero().flatten().tolist() if i == 0 or window.ids[i - 1] != 1]
        assert starts == [0] * adds_bos or window.kind == "packed"  # any other follows EOS, between packed documents


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (tiny.TEMPLATE, "[system]S</s>[user]U</s>[assistant]A</s>\n\n"),
        (None, "S\nU\nA\n\n"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}",
            "S\n\nU\n\n",
        ),
    ],
)
def test_chat_goes_through_the_models_template(template, text):
    tokenizer = tiny.tokenizer(template=template)
    assert tokenizer.decode(list(Packer(tokenizer, 264).tokens([CHAT]))) == text


def test_rows_of_every_length_are_used_and_counted(tmp_path):
    made = corpus(data=jsonl(tmp_path, [{"text": "x" * 3}, {"text": "y" * 40}, {"text": "z" * 5000}]))
    windows = [window for window in made.windows + made.held_out if window.kind == "data"]
    text = "".join(tiny.tokenizer().decode(window.ids[1:]) for window in windows)
    assert [text.count(letter) for letter in "xyz"] == [3, 40, 5000]
    assert (made.used().rows, made.used().tokens) == (3, sum(len(window.ids) for window in made.windows))


@pytest.mark.parametrize("tokens", [64, 1024, 20_000])
def test_data_never_has_the_fit_or_the_check_to_itself(tmp_path, tokens):
    rows = jsonl(tmp_path, [{"text": f"Order {i} has shipped."} for i in range(3000)])
    made = corpus(config=tiny.config(max_position_embeddings=8192), data=rows, tokens=tokens)
    assert 0.3 < sum(len(w.ids) for w in made.windows if w.kind == "data") / made.used().tokens <= 0.5
    assert {window.origin for window in made.held_out} == {"built-in", "data"}


@pytest.mark.parametrize("field", ["system", "prompt"])
def test_a_long_opening_that_rows_share_is_used_once(tmp_path, field):
    rules = "".join(f"Rule {i} is firm. " for i in range(60))
    rows = [{"prompt": f"Question {i}?", "completion": f"Answer {i}."} for i in range(400)]
    made = corpus(data=jsonl(tmp_path, [row | {field: rules + row.get(field, "")} for row in rows]))
    text = "".join(tiny.tokenizer().decode(w.ids[1:]) for w in made.held_out + made.windows if w.kind == "data")
    assert (text.count("Rule 30 "), "Question 20?" in text, "long opening" in made.warnings[0]) == (1, True, True)


def test_both_the_fit_and_the_check_have_packed_documents_and_chat_markers():
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    made = corpus(tokenizer)
    for windows in (made.windows, made.held_out):
        text = "".join(tokenizer.decode(window.ids[1:]) for window in windows)
        assert text.count("</s>") > text.count("</s><s>") > 0
        assert "<|im_end|>\n<|im_start|>assistant\n" in text


def test_a_template_that_prints_the_date_gives_the_same_text_on_any_day():
    assert Packer(tiny.tokenizer(template="{{ strftime_now('%Y') }}"), 264).render(CHAT) == "2025"


def test_a_missing_library_is_not_taken_for_a_fussy_template(monkeypatch):
    tokenizer = tiny.tokenizer()
    monkeypatch.setattr(tokenizer, "apply_chat_template", Mock(side_effect=ImportError("jinja2")))
    with pytest.raises(ImportError):
        Packer(tokenizer, 264).render(CHAT)


def test_endless_tokens_are_refused_at_once(source_of, converted_of, out, refused):
    for command in ([source_of()], ["heal", converted_of()]):
        assert "the limit of" in refused(*command, "--out", out, "--tokens", 10**10, "--dry-run")


def test_too_little_text_says_how_much_is_needed(tmp_path):
    with pytest.raises(InputError, match="gives 13 tokens, and at least 2,176 are needed"):
        corpus(data=jsonl(tmp_path, [{"text": "ten tokens"}]))


def test_a_wide_model_gets_ten_tokens_a_unit_with_long_windows_and_no_repeats():
    made = corpus(config=tiny.config(hidden_size=8192, max_position_embeddings=8192))
    lengths = [len(window.ids) for window in made.windows]
    assert (sum(lengths), lengths.count(4096)) == (10 * 8192, 5)
    assert len({tuple(window.ids.tolist()) for window in made.windows}) == len(lengths)


def test_a_wide_models_later_layers_keep_two_thirds_of_each_kind_of_text_unless_tokens_are_given():
    config = tiny.config(hidden_size=4096, max_position_embeddings=8192)
    made = corpus(config=config)
    whole, lasting = (Counter(w.kind for w in windows) for windows in (made.windows, made.windows[made.early_only :]))
    assert all(abs(lasting[kind] - 0.65 * count) <= 0.5 for kind, count in whole.items())
    assert 4096 in [len(window.ids) for window in made.windows[made.early_only :]]
    assert corpus(config=config, tokens=40960).early_only == corpus().early_only == 0


def test_a_short_fit_meets_most_documents_of_other_languages():
    fitted = "".join(tiny.tokenizer().decode(window.ids) for window in corpus(tokens=24_000).windows)
    assert sum(row[-20:] in fitted for row in documents("scripts", held_out=False)) >= 15


def test_held_out_text_never_enters_the_fit():
    fitted = "".join(tiny.tokenizer().decode(window.ids) for window in corpus(tokens=200_000).windows)
    for kind in TEXT_KINDS:
        for row in documents(kind, held_out=True):
            assert (row if isinstance(row, str) else row[-1]["content"])[-150:-30] not in fitted


def test_the_recall_probe_marks_answers_that_came_earlier():
    probe = corpus().held_out[-1]
    answer = tiny.tokenizer().decode(probe.ids[list(probe.answers)]).split()[0]
    assert f" {answer}" in tiny.tokenizer().decode(probe.ids[: probe.answers[0]])


@pytest.mark.parametrize(
    ("family", "window", "longest"), [("mistral", 4096, 4608), ("mistral", 32768, 384), ("qwen2", 4096, 384)]
)
def test_the_fit_and_the_check_reach_past_a_live_sliding_window(family, window, longest):
    made = corpus(config=tiny.config(family, sliding_window=window, max_position_embeddings=32768), tokens=20_000)
    assert max(len(window.ids) for window in made.held_out) == longest
    assert max(len(window.ids) for window in made.windows) == max(longest, 4096)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl.gz", "notes.txt"])
def test_the_same_text_in_another_file_gives_the_same_tokens(tmp_path, name):
    texts = [f"Café {i} is open." for i in range(200)]
    saved = {
        "rows.csv": "".join(f"{line}\r\n" for line in ["Text", *texts]).encode("cp1252"),
        "rows.jsonl.gz": gzip.compress("\n\n".join(json.dumps({"text": text}) for text in texts).encode()),
        "notes.txt": ("\r\n\r\n".join(texts) + "\r\n").encode("utf-16"),
    }
    (tmp_path / name).write_bytes(saved[name])
    clean = corpus(data=jsonl(tmp_path, [{"text": text} for text in texts]))
    assert corpus(data=tmp_path / name).used().digest == clean.used().digest
