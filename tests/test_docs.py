"""The commands and snippets of the README and the guides run as written, on tiny models, and no link is broken."""

import functools
import re
import shlex
import shutil
import subprocess
import sys
from inspect import signature
from pathlib import Path

import pytest
import resuming
import tiny
import transformers
from accelerate.state import AcceleratorState

import qkconvert
from qkconvert.flags import COMMANDS

PAGES = sorted([*tiny.ROOT.glob("*.md"), *(tiny.ROOT / "docs").rglob("*.md")])
GUIDES = [f"docs/{name}.md" for name in ("convert", "rescue", "training", "ship")]
OTHERS_PROGRAMS = ("scripts/run", "vllm", "hf", "python")
SHORT = {"use_cpu": True, "max_steps": 40, "save_steps": 20, "per_device_train_batch_size": 2, "disable_tqdm": True}


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """What the pages take a reader to have: a model, a text, a failed run, and a script's own variables."""
    monkeypatch.chdir(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(shutil.copytree(tiny.TRAINED, "llama-3-8b"))  # a folder comes before an alias
    shutil.copy(Path(qkconvert.__file__).parent / "data/samples/prose.txt", "train.txt")
    resuming.trainer(resuming.exploded(), "run", learning_rate=1e-4).train()
    monkeypatch.setattr(transformers, "TrainingArguments", functools.partial(transformers.TrainingArguments, **SHORT))
    return {
        "training_args": transformers.TrainingArguments("run", learning_rate=1e-4),
        "rows": [{"input_ids": ids, "labels": ids} for ids in resuming.IDS],
        "batches": [{"input_ids": tiny.IDS, "labels": tiny.IDS}] * 2,
    }


@pytest.mark.parametrize("pages", [["README.md"], GUIDES], ids=["README", "guides"])
def test_they_can_be_followed_in_order(reader, cli, monkeypatch, pages):
    text = "".join((tiny.ROOT / page).read_text("utf-8") for page in pages)
    commands = 0
    for language, block in re.findall(r"```(bash|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            AcceleratorState._reset_state()  # as in a new process
            monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
            exec(block, reader)
            continue
        for program, *words in (shlex.split(line, comments=True) for line in block.splitlines()):
            if program in OTHERS_PROGRAMS:
                continue
            if words[0] == "watch":  # its trainer is not installed, and tests/watch runs real ones
                assert "Can't start" in cli(*words)[2]
                continue
            quick = ["--recipe", tiny.STORED / "0.3.0/recipe.yaml"] if "heal" in words or "--heal" in words else []
            code, stdout, stderr = cli(*words, *quick)
            assert (program, code) == ("qkconvert", 0), stderr
            assert len(stdout.splitlines()) <= 14, stdout
            commands += 1
    assert commands >= 4


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(tiny.ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_page_of_flags_is_what_the_code_gives():
    written = subprocess.run([sys.executable, tiny.ROOT / "scripts/write-flags"], capture_output=True, text=True)
    assert written.stdout == (tiny.ROOT / "docs/reference/flags.md").read_text("utf-8")


@pytest.mark.parametrize("verb", sorted(COMMANDS.keys() - {"watch"}))
def test_a_commands_flags_are_its_functions_parameters(cli, verb):
    command = COMMANDS[verb]
    assert {*command.arguments, *command.flags} - {"json", "verbose"} == set(
        signature(getattr(qkconvert, verb)).parameters
    )
    assert (command.summary in cli("--help")[1], "Main options:" in cli(verb, "--help")[1]) == (True, True)
