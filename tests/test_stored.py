"""What users have stored with a release opens whole in this one. tests/stored/README.md describes the samples."""

import json
import shutil
from unittest.mock import Mock

import pytest
import resuming
import tiny

import qkconvert
from qkconvert.data import builtin
from qkconvert.fit import FIT_VERSION
from qkconvert.healing.loop import Trainer
from qkconvert.results.record import read_record

STORED = tiny.STORED
V1, V030, V04 = STORED / "v1", STORED / "0.3.0", STORED / "0.4"
RUN = ("--teacher", V1 / "source", "--recipe", V1 / "recipe.yaml")


@pytest.mark.parametrize(
    "name", ["v1/converted", "v1/per-head", "v1/healed", "0.3.0/converted", "0.4/converted", "0.4/healed"]
)
def test_a_stored_folder_verifies_and_heals(out, name):
    recorded = json.loads((STORED / name / "qkconvert.json").read_text())
    verification = qkconvert.verify(V1 / "source", STORED / name, tokens=256)
    assert verification.passed
    assert [x.ceiling for x in verification.layers] == pytest.approx([x["ceiling"] for x in recorded["layers"]])

    report = qkconvert.heal(STORED / name, out, teacher=V1 / "source", recipe=V1 / "recipe.yaml")
    assert len(report.healing) == len(recorded["healing"]) + 1
    assert report.fit_version == recorded.get("fit_version")
    assert tiny.kl(tiny.load(V1 / "source"), tiny.load(out)) < 0.05


def assert_holds(opened, stored):
    """Every stored value is as it was. What a key that was added since means for old records has its own test."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(opened[key], value)
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == stored


@pytest.mark.parametrize("path", sorted(STORED.rglob("qkconvert.json")), ids=lambda path: str(path.relative_to(STORED)))
def test_a_stored_record_opens_whole(path):
    stored = json.loads(path.read_text())
    record = qkconvert.Reversion.model_validate(stored) if "reverted_from" in stored else read_record(path)
    stored.pop("files", None)  # the manifest is no part of the report
    assert_holds(record.model_dump(mode="json"), stored)
    assert V04 in path.parents or (record.fit_version, record.options.bias) == (None, False)


def test_a_new_record_says_which_fit_made_it_even_after_healing(converted_of, out):
    qkconvert.heal(converted_of(), out, recipe=V030 / "recipe.yaml", tokens=64)
    assert json.loads((out / "qkconvert.json").read_text())["fit_version"] == FIT_VERSION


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


STOPPED = {
    "stopped-heal": ("heal", V030 / "converted", "--teacher", V1 / "source"),
    "stopped-convert-heal": ("convert", V1 / "source", "--tokens", 1024),
}
OLD_DEFAULTS = ("--no-bias", "--max-logit", "none")


@pytest.mark.parametrize(
    ("name", "flags"), [("stopped-heal", ()), ("stopped-convert-heal", ()), ("stopped-convert-heal", OLD_DEFAULTS)]
)
def test_a_run_that_0_3_0_began_ends_as_it_would_have(tmp_path, out, steps, cli, name, flags):
    shutil.copytree(V030 / name, tmp_path / "out.partial")
    code, stdout, stderr = cli(*STOPPED[name], *flags, "--out", out, "--recipe", V030 / "recipe.yaml", "--json")
    assert (code, len(steps), "Starting again" in stderr) == (0, 4, False)
    found, whole = json.loads(stdout), json.loads((V030 / "qkconvert.json").read_text())
    assert found["healing"][0]["kl_by_step"] == pytest.approx(whole["healing"][0]["kl_by_step"], rel=1e-3)
    as_begun = whole["healing"][0]["recipe"] | {"train_biases": False, "spread_share": 0, "hold_ceiling": False}
    assert (found["healing"][0]["recipe"], found["fit_version"]) == (as_begun, None)


@pytest.mark.parametrize("name", STOPPED)
def test_an_edited_recipe_neither_applies_to_it_nor_deletes_it(tmp_path, out, refused, name):
    partial = shutil.copytree(V030 / name, tmp_path / "out.partial")
    (tmp_path / "recipe.yaml").write_text((V030 / "recipe.yaml").read_text().replace("rank: 4", "rank: 8"))
    message = refused(*STOPPED[name], "--out", out, "--recipe", tmp_path / "recipe.yaml")
    assert "the recipe's rank (was 4, now 8)" in message
    assert tiny.contents(partial) == tiny.contents(V030 / name)


def test_a_rescued_checkpoint_resumes_as_it_did_under_0_3_0(tmp_path):
    trainer = resuming.trainer(tiny.load(V030 / "rescued"), tmp_path)
    trainer.add_callback(qkconvert.LogitWatch())
    trainer.train(resume_from_checkpoint=str(V030 / "rescued"))
    assert trainer.state.global_step == resuming.STEPS
    tiny.needs("accelerate", "1.16", "the rows may come in another order than they did for the stored losses")
    for key, values in json.loads((V030 / "resumed.json").read_text()).items():
        assert resuming.logged(trainer, key) == pytest.approx(values, rel=1e-3)


def test_a_rescued_checkpoint_can_be_rescued_again_with_its_state(tmp_path, out):
    report = tiny.convert(V030 / "rescued", out, max_logit=40)
    assert (report.resume.step, report.ceiling <= 40) == (resuming.SAVED, True)
    trainer = resuming.trainer(tiny.load(out), tmp_path / "run")
    trainer.train(resume_from_checkpoint=str(out))
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {resuming.STEPS}


def test_what_0_4_wrote_reverts_as_it_did(out):
    assert qkconvert.verify(V1 / "source", V04 / "reverted", tokens=256).passed
    qkconvert.revert(V04 / "converted", out, tokens=tiny.TOKENS)
    assert tiny.kl(tiny.load(V04 / "reverted"), tiny.load(out)) < 1e-4


def test_a_healing_run_that_0_4_began_ends_as_it_would_have(tmp_path, out, steps):
    shutil.copytree(V04 / "stopped-heal", tmp_path / "out.partial")
    report = qkconvert.heal(V04 / "converted", out, teacher=V1 / "source", recipe=V030 / "recipe.yaml")
    assert len(steps) == 4
    whole = read_record(V04 / "healed/qkconvert.json")
    assert report.healing[0].kl_by_step == pytest.approx(whole.healing[0].kl_by_step, rel=1e-2)


def test_a_run_that_0_4_rescued_resumes_and_can_be_rescued_again(tmp_path, out):
    run = shutil.copytree(V04 / "new-run", tmp_path / "run")
    assert qkconvert.rescue(run, out, tokens=tiny.TOKENS).resume.step == resuming.SAVED
    trainer = resuming.trainer(tiny.load(run / "model"), run)
    trainer.train(resume_from_checkpoint=True)
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {resuming.STEPS}
