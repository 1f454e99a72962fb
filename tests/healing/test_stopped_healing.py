"""A stopped healing run's saved training is deleted only with --overwrite."""

import shutil

import pytest
import tiny

import qkconvert
from qkconvert.healing.loop import Trainer

V1 = tiny.STORED / "v1"
RECIPE = "tokens: 512\nseq_len: 64\nrank: 4\nsave_every: 2\n"
TEXT = "".join(f"Ferry {number} left at {number % 24} o'clock.\n" for number in range(400))


@pytest.fixture(scope="module")
def stopped(converted_of, tmp_path_factory):
    """A folder with a recipe, data, and `out.partial` of a run that stopped after its first save."""
    folder, save = tmp_path_factory.mktemp("stopped"), Trainer._save
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "data.txt").write_text(TEXT)

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.chdir(folder)
        patch.setattr(Trainer, "_save", save_and_stop)
        qkconvert.heal(converted_of(), "out", recipe="recipe.yaml", data="data.txt", tokens=256)
    return folder


@pytest.fixture
def here(stopped, tmp_path, monkeypatch):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


FLAGS = "--out out --recipe recipe.yaml --data data.txt --tokens 256"


@pytest.mark.parametrize(
    ("command", "edits", "named"),
    [
        ("heal MODEL --out out --recipe recipe.yaml --data data.txt", {}, "--tokens (was 256, now left out)"),
        ("heal MODEL --out out --recipe recipe.yaml --tokens 256", {}, "--data (was data.txt, now left out)"),
        ("heal MODEL --out out --data data.txt --tokens 256", {}, "--recipe (was recipe.yaml, now left out)"),
        (f"heal MODEL {FLAGS}", {"recipe.yaml": RECIPE + "seed: 3"}, "the recipe's seed (was left out, now 3)"),
        (f"heal MODEL {FLAGS}", {"data.txt": TEXT.upper()}, "the healing text"),
        (f"heal MODEL {FLAGS}", {"out.partial/job.json": "{"}, "job.json"),
        (f"heal OTHER {FLAGS}", {}, "the model"),
        ("convert SOURCE --out out", {}, "the command (was `heal`, now `convert`)"),
        ("convert SOURCE --out out --recipe recipe.yaml", {}, "the command (was `heal`, now `convert --heal`)"),
    ],
)
def test_another_command_is_refused_by_its_difference(here, source_of, converted_of, refused, command, edits, named):
    models = {"MODEL": converted_of(), "OTHER": converted_of(init="rms"), "SOURCE": source_of()}
    for name, content in edits.items():
        (here / name).write_text(content)
    before = tiny.contents(here)
    assert f"differs from it in {named}. " in refused(*(models.get(word, word) for word in command.split()))
    assert tiny.contents(here) == before


def test_the_same_run_spelled_otherwise_carries_on(here, converted_of, cli):
    (here / "renamed.yaml").write_text(RECIPE.replace("512", "256"))
    code, _, stderr = cli("heal", converted_of(), "--out", "out", "--recipe", "renamed.yaml", "--data", "./data.txt")
    assert (code, "Healing 3/4" in stderr, "Healing 1/4" in stderr) == (0, True, False)


def test_overwrite_starts_again(here, source_of, cli):
    code, _, stderr = cli(source_of(), "--out", "out", "--tokens", tiny.TOKENS, "--overwrite")
    assert (code, "Starting again: the command" in stderr, (here / "out.partial").exists()) == (0, True, False)


def test_a_conversion_keeps_off_a_run_of_format_1(source_of, tmp_path, out, refused):
    partial = shutil.copytree(V1 / "killed-heal", tmp_path / "out.partial")
    assert "differs from it in the command" in refused(source_of(), "--out", out)
    assert tiny.contents(partial) == tiny.contents(V1 / "killed-heal")
