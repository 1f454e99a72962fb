"""Nothing that may be uploaded holds a path of the user's, and `heal` finds its teacher all the same."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import resuming
import tiny

import qkconvert
from qkconvert.results.privacy import without_paths

STORED = tiny.STORED
SHORT = {"recipe": STORED / "0.3.0" / "recipe.yaml", "tokens": 64}
SECRET = "Ann O'Secret"
OPENING = "You are the clerk of a ferry line, and you answer in one sentence. " * 8


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A private folder, on a machine that has converted nothing yet."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / SECRET).mkdir()
    return tmp_path / SECRET


def leaks(folder, *words):
    """The files that hold any of the words."""
    return [name for name, content in tiny.contents(folder).items() if any(str(w).encode() in content for w in words)]


def test_no_output_holds_a_path(source_of, home, tmp_path):
    source = shutil.copytree(source_of(), home / "runs" / "ferry")
    tiny.edit_json(source / "config.json", _name_or_path=str(home / "base"), notes={"teacher": [str(home / "big")]})
    tiny.edit_json(source / "tokenizer_config.json", name_or_path=f"../{SECRET}/base", vocab_file=str(home / "vocab"))
    (source / "README.md").write_text(f"---\nbase_model: {home}/base\nlicense: mit\n---\n")
    rows = (json.dumps({"text": f"{OPENING}Ferry {number} is late. " + "Sorry. " * 9}) for number in range(99))
    (home / "chats.jsonl").write_text("\n".join(rows))

    report = tiny.convert(source, "out/converted", data=f"{SECRET}/chats.jsonl")
    assert (report.source.name, SECRET in str(report.warnings)) == (str(source), True)
    qkconvert.heal("out/converted", "out/healed", data=home / "chats.jsonl", **SHORT)
    qkconvert.inspect([source, source], "out/page.html", tokens=64)

    assert leaks(tmp_path / "out", "Secret", tmp_path.name) == []
    record = json.loads(Path("out/healed/qkconvert.json").read_text())
    assert (record["source"]["name"], record["source"]["digest"]) == ("ferry", report.source.digest)
    assert record["options"]["data"] == record["healing"][0]["data"] == "chats.jsonl"
    assert "rows of chats.jsonl repeat" in str(record["warnings"])
    adapter = json.loads(Path("out/healed/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "converted"


def test_labels_and_tokens_that_look_like_paths_stay(source, out):
    tiny.edit_json(source / "config.json", id2label={"0": "/Arts/Music"}, label2id={"/Arts/Music": 0})
    tiny.edit_json(source / "generation_config.json", stop_strings=["/end/turn"], _name_or_path="owner/model")
    tiny.convert(source, out)
    assert tiny.load(out).config.id2label == {0: "/Arts/Music"}
    assert (out / "generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()


@pytest.mark.parametrize("given", ["{home}/rescued", "Secret/rescued", "./runs/Secret/rescued/"])
def test_the_resume_lines_have_the_path_only_in_the_terminal(home, cli, given):
    given = given.format(home=home)
    _, stdout, _ = cli(STORED / "0.3.0" / "rescued", "--out", given, "--tokens", 256, "--max-logit", 40, "--json")
    assert "Secret/rescued" in json.loads(stdout)["resume"]["script"][0]
    assert leaks(Path(given), "Secret", STORED) == []
    stored = json.loads(Path(given, "qkconvert.json").read_text())["resume"]
    assert (stored["step"], 'from_pretrained("rescued' in stored["script"][0]) == (resuming.SAVED, True)


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("See /mnt/ann/run/a.png, and ~/x/b.png or ../y/c.png.", "See a.png, and b.png or c.png."),
        (r"Not in C:\Users\ann\run.", "Not in run."),
        ("/data/Ann Lee/pictures/a.png is gone", "a.png is gone"),
        ("/model", "model"),
        ("owner/model", None),
        ("1/2 of some/name at https://example.org/a/b, q / k, </s> and /think", None),
    ],
)
def test_paths_in_a_sentence(text, public):
    assert without_paths(text, ["/data/Ann Lee/model", "/model", "owner/rows.txt"]) == (public or text)


def test_heal_finds_its_teacher_and_a_borrowed_tokenizer_after_the_output_has_moved(source_of, home):
    source = shutil.copytree(source_of(), home / "a" / "llama-3-8b", ignore=shutil.ignore_patterns("tokenizer*"))
    tiny.tokenizer().save_pretrained(home / "b" / "words")
    tiny.convert(source, "converted", tokenizer=home / "b" / "words")
    moved = shutil.move("converted", home / "c" / "renamed")
    assert qkconvert.heal(moved, "healed", **SHORT).source.name == str(source)
    assert qkconvert.heal("healed", "again", **SHORT).source.tokenizer == str(home / "b" / "words")


def test_on_another_machine_it_takes_only_the_right_neighbour(source_of, home, tmp_path, refused):
    source = shutil.copytree(source_of(), home / "llama-3-8b")  # an alias too, which must not be downloaded
    tiny.convert(source, "converted")
    shutil.rmtree("assets")
    assert "No folder llama-3-8b is known on this machine. Give --teacher" in refused("heal", "converted", "--out", "b")
    neighbour = shutil.copytree(source, tmp_path / "llama-3-8b")
    assert qkconvert.heal("converted", "a", **SHORT).source.name == str(neighbour)
    tiny.edit_tensors(neighbour, lambda stored: stored["model.layers.1.self_attn.k_proj.weight"].mul_(2))
    assert "is not the model" in refused("heal", "converted", "--out", "b")


def test_an_old_record_leads_to_its_teacher_and_its_paths_are_not_passed_on(home, out):
    source = shutil.copytree(STORED / "v1" / "source", home / "source")
    old = shutil.copytree(STORED / "0.3.0" / "converted", "old")
    record = json.loads(Path(old, "qkconvert.json").read_text())
    record["source"]["name"], record["options"]["data"] = str(source), "/gone/Top Secret/rows.txt"
    record["warnings"] = ["3 rows of /gone/Top Secret/rows.txt repeat.", f"{source} has both."]
    Path(old, "qkconvert.json").write_text(json.dumps(record))
    qkconvert.heal(old, out, **SHORT)
    assert leaks(out, "Secret") == []


def test_the_card_says_that_the_class_has_changed(converted_of):
    card = (converted_of() / "README.md").read_text()
    assert "changed from `LlamaForCausalLM` to `Qwen3ForCausalLM`.** Don't load it as `LlamaForCausalLM`" in card
