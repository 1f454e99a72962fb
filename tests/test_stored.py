"""What users have stored with a release opens whole in this one. tests/stored/README.md describes the samples."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny

import qkconvert
from qkconvert.healing.loop import Trainer
from qkconvert.results.record import read_record
from qkconvert.text import builtin

V1 = Path(__file__).parent / "stored" / "v1"
RUN = ("--teacher", V1 / "source", "--recipe", V1 / "recipe.yaml")


@pytest.mark.parametrize("name", ["converted", "per-head", "healed"])
def test_a_stored_folder_verifies_and_heals(out, name):
    recorded = json.loads((V1 / name / "qkconvert.json").read_text())
    verification = qkconvert.verify(V1 / "source", V1 / name, tokens=256)
    assert verification.passed
    assert [x.ceiling for x in verification.layers] == pytest.approx([x["ceiling"] for x in recorded["layers"]])

    report = qkconvert.heal(V1 / name, out, teacher=V1 / "source", recipe=V1 / "recipe.yaml")
    assert len(report.healing) == len(recorded["healing"]) + 1
    assert tiny.kl(tiny.load(V1 / "source"), tiny.load(out)) < 0.05


def holds(whole, part):
    """A later release may add keys."""
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("folder", [".", "converted", "per-head", "healed"])
def test_a_stored_record_opens_whole(folder):
    path = V1 / folder / "qkconvert.json"
    assert holds(read_record(path).model_dump(mode="json"), json.loads(path.read_text()))


@pytest.fixture
def steps(monkeypatch):
    """The windows of each step that healing takes."""
    taken, step = [], Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda self, *a: taken.append(a[0].windows) or step(self, *a))
    return taken


def test_a_killed_run_of_format_1_carries_on_from_its_saved_step(tmp_path, out, steps, cli):
    shutil.copytree(V1 / "killed-heal", tmp_path / "out.partial")
    code, stdout, stderr = cli("heal", V1 / "converted", "--out", out, *RUN, "--json")
    assert (code, len(steps), "Carrying on from step 4" in stderr) == (0, 4, True)
    found, whole = (json.loads(text)["healing"][0] for text in (stdout, (V1 / "healed/qkconvert.json").read_text()))
    assert found["kl_by_step"] == pytest.approx(whole["kl_by_step"], rel=1e-3)


def test_it_keeps_its_own_rank_and_length_under_other_defaults(tmp_path, out, steps):
    shutil.copytree(V1 / "killed-heal", tmp_path / "out.partial")
    recipe = qkconvert.heal(V1 / "converted", out, teacher=V1 / "source", tokens=512).healing[0].recipe
    assert (recipe.rank, recipe.seq_len, len(steps)) == (4, 64, 4)


def test_what_its_recipe_left_out_is_as_in_the_release_that_began_it(tmp_path, out):
    shutil.copytree(V1 / "killed-heal", tmp_path / "out.partial")
    recipe = qkconvert.heal(V1 / "converted", out, teacher=V1 / "source", tokens=512).healing[0].recipe
    assert (recipe.optimizer, recipe.learning_rate) == ("adam", 0.01)
    assert (recipe.attention_share, recipe.generated_share, recipe.evaluations) == (0.94, 0.075, 2)


def test_a_killed_run_of_another_model_is_neither_used_nor_lost(tmp_path, out, refused):
    partial = shutil.copytree(V1 / "killed-heal", tmp_path / "out.partial")
    tiny.convert(V1 / "source", tmp_path / "other", init="rms")
    assert "run of another model" in refused("heal", tmp_path / "other", "--out", out, *RUN)
    assert tiny.contents(partial / "state") == tiny.contents(V1 / "killed-heal" / "state")


def test_a_run_outlives_copied_files_and_a_release_with_other_text(tmp_path, out, steps, monkeypatch):
    arguments = {"teacher": V1 / "source", "recipe": V1 / "recipe.yaml"}
    qkconvert.heal(V1 / "converted", tmp_path / "whole", **arguments)
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(Trainer, "_save", Mock(side_effect=KeyboardInterrupt))
        qkconvert.heal(V1 / "converted", out, **arguments)
    tiny.edit_json(tmp_path / "out.partial" / "job.json", release="0.1.9")
    monkeypatch.setattr(builtin, "_SHARES", {"code": 1})
    qkconvert.heal(shutil.copytree(V1 / "converted", tmp_path / "copy", copy_function=shutil.copy), out, **arguments)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole" / "model.safetensors").read_bytes()


def test_a_stored_record_says_how_it_was_healed():
    recipe = read_record(V1 / "healed/qkconvert.json").healing[0].recipe
    assert recipe.optimizer == "adam"
