"""`qkconvert rescue`: from a run's folder to a new run's, in one command."""

import json
import os
import random
import shutil
from pathlib import Path

import killing
import loops
import numpy as np
import pytest
import resuming
import tiny
import torch
from resuming import exploded, poison_weights
from safetensors.torch import load_file
from tiny import TRAINED

import qkconvert
from qkconvert.checkpoint.run import Run
from qkconvert.data.builtin import documents
from qkconvert.output.new_run import NewRun
from qkconvert.resume.run import SavedRun

SCRIPT = {"save_steps": 1, "save_total_limit": 2, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    resuming.trainer(exploded(), folder, max_steps=3, save_steps=1, learning_rate=1e-4).train()
    return folder


@pytest.fixture
def run(saved_run, tmp_path):
    return shutil.copytree(saved_run, tmp_path / "run")


def planned(run, out, **options):
    """The name of the checkpoint that is taken."""
    plan = qkconvert.rescue(run, out, tokens=tiny.TOKENS, dry_run=True, **options)
    assert not out.exists()
    return Path(plan.source).name


def test_one_command_then_the_printed_lines_on_every_start(cli, run, out):
    before = tiny.contents(run)
    code, stdout, stderr = cli("rescue", run, "--out", out)
    assert code == 0, stdout + stderr
    assert f"Taking {run / 'checkpoint-3'}" in stderr
    record, last = json.loads((out / "checkpoint-3/qkconvert.json").read_text()), stdout.splitlines()[-1]
    assert last.startswith(f"Go: loss {record['fidelity']['loss_before']:.3f} → {record['fidelity']['loss_after']:.3f}")
    assert f"peak logit {record['cooling']['peak_before']:,.0f} → at most" in last
    assert last.endswith("carried step, optimizer state, schedule, random state, place in the data.")
    assert not {"optimizer.pt", "trainer_state.json"} & set(tiny.contents(out / "model"))

    lines = [line.strip() for line in stdout.splitlines() if line.startswith("    ")]
    assert lines[-1] == "trainer.train(resume_from_checkpoint=True)"
    assert resuming.run_printed(lines, run, max_steps=6, **SCRIPT) == [4, 5, 6]
    assert not (out / "checkpoint-3").exists()  # save_total_limit has deleted it
    assert resuming.run_printed(lines, run, max_steps=7, **SCRIPT) == [7]
    assert tiny.contents(run) == before
    assert "checkpoint-7" in cli("rescue", run, "--out", out, "--overwrite")[2]


def test_the_loss_is_judged_on_the_runs_token_ids(run, out, tmp_path):
    ids = tiny.tokenizer()(" ".join(map(str, documents("prose", held_out=True)))).input_ids[1:97]
    np.save(tmp_path / "ids.npy", np.array([np.roll(ids, shift % 4) for shift in range(200)]))
    result = qkconvert.rescue(run, out, data=tmp_path / "ids.npy", tokens=tiny.TOKENS)
    rows = torch.from_numpy(np.load(tmp_path / "ids.npy"))
    for folder, said in ((result.checkpoint, result.fidelity.loss_before), (result.model, result.fidelity.loss_after)):
        with torch.no_grad():
            assert said == pytest.approx(tiny.load(folder)(rows, labels=rows).loss.item(), abs=0.02)
    assert "on your data" in result.verdict


def test_a_run_whose_logits_are_not_the_trouble_gets_a_dont(cli, tmp_path, out):
    resuming.trainer(tiny.load(TRAINED), tmp_path / "run", learning_rate=1e-4).train()
    code, stdout, stderr = cli("rescue", tmp_path / "run", "--out", out, "--tokens", tiny.TOKENS, "--json")
    assert (code, json.loads(stdout)["passed"], json.loads(stdout)["cooling"]) == (3, False, None)
    assert stderr.splitlines()[-1].startswith("Don't: The attention logits have not exploded, so QK-norm won't cure")


def test_a_cap_that_costs_too_much_gets_a_dont(cli, run, out):
    code, stdout, _ = cli("rescue", run, "--out", out, "--tokens", tiny.TOKENS, "--max-logit", 2)
    assert code == 3
    assert stdout.splitlines()[-1].startswith("Don't: Cooling to 2 costs")


def poison_moments(folder):
    saved = torch.load(folder / "optimizer.pt")
    saved["state"][5]["exp_avg_sq"][-1, -1] = torch.inf
    torch.save(saved, folder / "optimizer.pt")


def keep_only_the_model(folder):
    for file in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"):
        (folder / file).unlink()


@pytest.mark.parametrize(
    ("spoil", "flaw"),
    [
        (lambda folder: (folder / "trainer_state.json").unlink(), "trainer_state.json is missing"),
        (lambda folder: (folder / "rng_state.pth").unlink(), "no random state"),
        (lambda folder: os.truncate(folder / "optimizer.pt", 9000), "optimizer.pt is truncated"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "model.safetensors is truncated"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "has no weights"),
        (keep_only_the_model, "no training state"),
        (poison_weights, "up_proj.weight holds NaN"),
    ],
)
def test_a_half_saved_or_poisoned_checkpoint_is_passed_over(run, out, capsys, spoil, flaw):
    spoil(run / "checkpoint-3")
    assert planned(run, out) == "checkpoint-2"
    (said,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Passing over checkpoint-3")]
    assert flaw in said


def test_a_step_or_one_checkpoint_can_be_named(run, out, refused):
    (run / "checkpoint-1").rename(run / "checkpoint-10")
    assert planned(run, out) == "checkpoint-10"
    assert planned(run, out, step=2) == planned(run / "checkpoint-2", out) == "checkpoint-2"
    assert "one of 10, 3, 2" in refused("rescue", run, "--out", out, "--step", 4)
    poison_weights(run / "checkpoint-2")
    assert "NaN" in refused("rescue", run, "--out", out, "--step", 2, "--allow-state-loss")


@pytest.mark.parametrize("spoil", [keep_only_the_model, lambda folder: (folder / "scheduler.pt").unlink()])
def test_a_loss_of_state_must_be_accepted(run, out, refused, spoil):
    for folder in run.iterdir():
        spoil(folder)
    assert "--allow-state-loss" in refused("rescue", run, "--out", out)
    assert planned(run, out, allow_state_loss=True) == "checkpoint-3"


def test_the_old_run_is_never_written_to(run, refused):
    before = tiny.contents(run)
    for given, out in ((run, run), (run, run / "rescued"), (run, run.parent), (run / "checkpoint-3", run)):
        refused("rescue", given, "--out", out, "--overwrite")
    assert tiny.contents(run) == before


@pytest.mark.parametrize("place", [".", "tokenizer", "../base"])
def test_the_tokenizer_is_found_where_the_run_left_it(run, out, place, refused):
    for file in run.glob("*/tokenizer*"):
        file.unlink()
    assert "--tokenizer" in refused("rescue", run, "--out", out)
    tiny.tokenizer().save_pretrained(run / place)
    if place == "../base":
        tiny.edit_json(run / "checkpoint-3/config.json", _name_or_path=str(run / place))
    assert planned(run, out) == "checkpoint-3"


def test_a_hand_written_loops_run_and_a_rescue_that_was_stopped(tmp_path, out, monkeypatch):
    loop, run = loops.Flat(exploded()), tmp_path / "run"
    loop.model.config.save_pretrained(run)
    tiny.tokenizer().save_pretrained(run)
    for _ in range(2):
        loop.train(1)
        loop.save(run / f"checkpoint/step-{loop.step}")
    (run / "checkpoint/step-2/.metadata").unlink()  # which torch writes last
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(NewRun, "link_model", lambda self: 1 / 0)
        qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    result = qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert (list(result.passed_over), result.out) == (["step-2"], str(out / "checkpoint/step-1"))
    resumed = loops.Flat(tiny.load(result.model))
    resumed.load(out / "checkpoint/step-1")
    assert resumed.step == 1
    assert not list((out / "model").glob("*.distcp"))
    assert (
        load_file(out / "model/model.safetensors").keys()
        == load_file(out / "checkpoint/step-1/model.safetensors").keys()
    )


def test_a_run_whose_gains_have_grown_is_rescued_again(run, out, tmp_path):
    model = tiny.load(qkconvert.rescue(run, out, tokens=tiny.TOKENS).model)
    with torch.no_grad():
        model.model.layers[0].self_attn.q_norm.weight *= 100
    resuming.trainer(model, tmp_path / "second", learning_rate=1e-4).train()
    again = qkconvert.rescue(tmp_path / "second", tmp_path / "third", tokens=tiny.TOKENS)
    assert again.peak_before > 200 > again.ceiling
    assert resuming.run_printed(again.resume.script, tmp_path / "second", max_steps=6) == [6]


def test_push_to_hub_sends_nothing_of_ours_and_the_model_still_loads(run, out):
    qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert resuming.pushed(out) == []
    moved = out.rename(out.with_name("moved"))
    assert torch.equal(tiny.logits(tiny.load(moved / "model")), tiny.logits(tiny.load(moved / "checkpoint-3")))


def test_without_links_the_printed_lines_name_a_folder_that_exists(run, out, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    for name in ("symlink_to", "hardlink_to"):
        monkeypatch.setattr(Path, name, refuse)
    result = qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert resuming.pushed(out) == []
    assert resuming.run_printed(result.resume.script, run, max_steps=4) == [4]


def during_the_state(monkeypatch, event):
    write_state = SavedRun.write_state

    def interrupted(*arguments):
        monkeypatch.setattr(SavedRun, "write_state", write_state)
        event()
        write_state(*arguments)

    monkeypatch.setattr(SavedRun, "write_state", interrupted)


def test_what_appears_in_the_new_run_meanwhile_is_never_deleted(run, out, monkeypatch):
    during_the_state(monkeypatch, lambda: tiny.save(out / "model"))
    with pytest.raises(qkconvert.InputError, match="qkconvert didn't write it"):
        qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert tiny.load(out / "model").config.model_type == "llama"


def test_two_rescues_of_different_steps_do_not_share_a_folder(run, out, monkeypatch):
    def second():
        with pytest.raises(qkconvert.InputError, match="Another run is writing"):
            qkconvert.rescue(run, out, step=2, tokens=tiny.TOKENS)

    during_the_state(monkeypatch, second)
    qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-3"]


def test_an_earlier_step_replaces_a_dont(run, out, refused):
    assert "--overwrite" in qkconvert.rescue(run, out, tokens=tiny.TOKENS, max_logit=2).verdict
    assert "Pass --overwrite" in refused("rescue", run, "--out", out, "--step", 2)
    qkconvert.rescue(run, out, step=2, tokens=tiny.TOKENS, overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["_model", "_qkconvert.json", "checkpoint-2", "model"]


def test_the_same_command_works_after_ctrl_c_though_the_trainer_has_saved_again(run, out, monkeypatch):
    def ctrl_c():
        raise KeyboardInterrupt

    (run / "checkpoint-3").rename(run.parent / "later")
    during_the_state(monkeypatch, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    (run.parent / "later").rename(run / "checkpoint-3")
    assert qkconvert.rescue(run, out, tokens=tiny.TOKENS).resume.step == 3
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "run"]


@pytest.mark.parametrize("verb", [qkconvert.rescue, qkconvert.convert])
def test_a_checkpoint_that_is_deleted_during_the_work_is_named(run, out, monkeypatch, verb):
    during_the_state(monkeypatch, lambda: shutil.rmtree(run / "checkpoint-3"))
    with pytest.raises(qkconvert.InputError, match="checkpoint-3 was deleted while it was being read"):
        verb(run / "checkpoint-3", out, tokens=tiny.TOKENS)
    assert not out.exists()


@pytest.mark.parametrize(("deleted", "taken"), [("checkpoint-2", "checkpoint-3"), ("checkpoint-3", "checkpoint-4")])
def test_a_trainers_tidying_does_not_cost_the_latest_checkpoint(run, out, monkeypatch, deleted, taken):
    missing_part = Run.missing_part

    def after_tidying(*arguments):
        if (run / deleted).exists():
            (run / deleted).rename(run / "checkpoint-4" if taken == "checkpoint-4" else run.parent / "gone")
        return missing_part(*arguments)

    monkeypatch.setattr(Run, "missing_part", after_tidying)
    assert planned(run, out) == taken


def flip_a_bit(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(where * len(content))] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("where", [0.001, 0.3, 0.9])
def test_state_that_fails_its_own_checksum_is_never_given_a_good_one(run, out, refused, where):
    flip_a_bit(run / "checkpoint-3/optimizer.pt", where)
    assert "fails its own checksum" in refused(run / "checkpoint-3", "--out", out, "--tokens", tiny.TOKENS)
    result = qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert (result.resume.step, "fails its own checksum" in result.passed_over["checkpoint-3"]) == (2, True)


def test_state_that_turns_out_to_hold_infinity_is_passed_over(run, out):
    poison_moments(run / "checkpoint-3")
    result = qkconvert.rescue(run, out, tokens=tiny.TOKENS)
    assert (result.resume.step, "holds NaN or infinity" in result.passed_over["checkpoint-3"]) == (2, True)


@pytest.mark.parametrize("ranks", [[0], [1], [0, 2]])
def test_a_missing_ranks_random_state_is_a_loss(run, out, refused, ranks):
    for rank in ranks:
        shutil.copy(run / "checkpoint-3/rng_state.pth", run / f"checkpoint-3/rng_state_{rank}.pth")
    (run / "checkpoint-3/rng_state.pth").unlink()
    assert "would lose the random state: rng_state_" in refused("rescue", run, "--out", out, "--step", 3)
    result = qkconvert.rescue(run, out, step=3, allow_state_loss=True, tokens=tiny.TOKENS)
    assert ("random_state" in result.resume.parts, "optimizer" in result.resume.parts) == (False, True)


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_run_whole_and_the_same_bytes_come_after(run, out):
    options = {"tokens": tiny.TOKENS, "max_logit": 30, "bias": True}
    before = tiny.contents(run)
    calls = killing.run("rescue", run, out, **options)
    expected = tiny.contents(out)
    late = [calls - back for back in (5, 200, 3000, 9000, 15000)]  # while the state and the model are written
    for moment in [*late, *random.Random(0).sample(range(1, calls), 3)]:
        shutil.rmtree(out)
        killing.run("rescue", run, out, kill_at=moment, **options)
        assert not out.exists() or tiny.contents(out) == expected
        killing.run("rescue", run, out, overwrite=out.exists(), **options)
        assert tiny.contents(out) == expected
        assert tiny.contents(run) == before
