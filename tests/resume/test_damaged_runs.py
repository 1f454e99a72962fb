"""Training state is never lost in silence, and an output never holds a part that would resume wrongly."""

import json
import os
import shutil
from pathlib import Path

import pytest
import resuming
import tiny
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import qkconvert
from qkconvert.verbs import convert

STATE = {"optimizer.pt", "scheduler.pt", "trainer_state.json", "rng_state.pth"}
QUICK = {"init": "rms", "max_kl": 100}


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    resuming.trainer(tiny.model(), folder).train()
    return folder / f"checkpoint-{resuming.SAVED}"


@pytest.fixture
def checkpoint(saved_checkpoint, tmp_path):
    return shutil.copytree(saved_checkpoint, tmp_path / "checkpoint")


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def with_dtensors(path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        saved, mesh = torch.load(path), init_device_mesh("cpu", (1,))
        for state in saved["state"].values():
            state["exp_avg"] = distribute_tensor(state["exp_avg"], mesh, [Shard(0)])
        torch.save(saved, path)
    finally:
        dist.destroy_process_group()


def of_another_model(path):
    model = tiny.model(hidden_size=48)
    optimizer = torch.optim.AdamW(model.parameters())
    resuming.step(model, optimizer)
    torch.save(optimizer.state_dict(), path)


DAMAGE = [
    ("scheduler.pt", Path.unlink, "schedule", "scheduler.pt is missing"),
    ("scheduler.pt", cut, "schedule", "scheduler.pt is truncated"),
    ("scheduler.pt", lambda path: torch.save(None, path), "schedule", "not the state of a scheduler"),
    ("trainer_state.json", Path.unlink, "step", "trainer_state.json is missing"),
    ("trainer_state.json", cut, "step", "trainer_state.json is truncated"),
    ("trainer_state.json", lambda path: path.write_text("{}"), "step", "no global_step"),
    ("optimizer.pt", Path.unlink, "optimizer", "has no optimizer.pt"),
    ("optimizer.pt", cut, "optimizer", "optimizer.pt is truncated"),
    ("optimizer.pt", lambda path: torch.save([1, 2], path), "optimizer", "not the state of a torch optimizer"),
    ("optimizer.pt", with_dtensors, "optimizer", "DTensors"),
    ("optimizer.pt", of_another_model, "optimizer", ""),
]


@pytest.mark.parametrize(("file", "spoil", "part", "cause"), DAMAGE)
def test_damage_is_refused_or_leaves_the_model_alone(refused, checkpoint, out, file, spoil, part, cause):
    spoil(checkpoint / file)
    message = refused(checkpoint, "--out", out)
    assert cause in message
    assert "--allow-state-loss" in message
    resume = tiny.convert(checkpoint, out, allow_state_loss=True, **QUICK).resume
    assert ([lost.part for lost in resume.lost], resume.parts, resume.carried) == ([part], [], [])
    assert "trainer.train()" in resume.script
    assert not STATE & set(os.listdir(out))  # noqa: PTH208


def test_a_cut_random_state_costs_only_that(checkpoint, out):
    cut(checkpoint / "rng_state.pth")
    with pytest.raises(qkconvert.InputError, match="would lose the random state"):
        tiny.convert(checkpoint, out, dry_run=True)
    resume = tiny.convert(checkpoint, out, allow_state_loss=True, **QUICK).resume
    assert resume.parts == ["step", "optimizer", "schedule", "data_loader"]
    assert [lost.part for lost in resume.lost] == ["random_state"]
    assert STATE - {path.name for path in out.iterdir()} == {"rng_state.pth"}


def test_a_checkpoint_of_weights_alone_has_nothing_to_lose(checkpoint, out):
    for file in STATE - {"trainer_state.json"}:
        (checkpoint / file).unlink()
    resume = tiny.convert(checkpoint, out, **QUICK).resume
    assert (resume.step, resume.resumes, resume.lost) == (resuming.SAVED, False, [])
    assert not (out / "trainer_state.json").exists()  # with it, the schedule would start again in mid-run


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
def test_a_file_that_is_saved_again_during_the_work_stops_it(checkpoint, out, monkeypatch, file):
    def save_again_and_write(*arguments):
        (checkpoint / file).write_bytes((checkpoint / file).read_bytes())
        write_weights(*arguments)

    write_weights = convert.write_weights
    monkeypatch.setattr(convert, "write_weights", save_again_and_write)
    with pytest.raises(qkconvert.InputError, match=f"{file} changed while"):
        tiny.convert(checkpoint, out, **QUICK)
    assert not out.exists()


def test_torchs_older_format_gives_the_same_file(checkpoint, tmp_path):
    tiny.convert(checkpoint, tmp_path / "new", **QUICK)
    path = checkpoint / "optimizer.pt"
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    tiny.convert(checkpoint, tmp_path / "old", **QUICK)
    assert (tmp_path / "old/optimizer.pt").read_bytes() == (tmp_path / "new/optimizer.pt").read_bytes()


def test_the_printed_lines_survive_a_requeue_and_spare_the_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    resuming.trainer(tiny.model(), tmp_path / "run", max_steps=3, **best).train()
    before = tiny.contents(tmp_path / "run")
    assert json.loads(before["checkpoint-3/trainer_state.json"])["best_global_step"] == 1
    report = tiny.convert(tmp_path / "run/checkpoint-3", "~/rescued")
    assert "checkpoint-1" in " ".join(report.warnings)
    assert resuming.run_printed(report.resume.script, tmp_path / "run", max_steps=5, **best) == [4, 5]
    assert resuming.run_printed(report.resume.script, tmp_path / "run", max_steps=7, **best) == [6, 7]
    assert tiny.contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("family", "style", "is_own"), [("llama", "qwen3", False), ("llama", "cosine", True), ("ministral3", "qwen3", True)]
)
def test_our_own_classes_are_loaded_with_their_code(tmp_path, out, family, style, is_own):
    model = tiny.model(family)
    resuming.trainer(model, tmp_path / "run").train()
    loading = "".join(tiny.convert(tmp_path / "run/checkpoint-3", out, style=style, **QUICK).resume.script)
    assert ("trust_remote_code=True" in loading) == is_own
    assert hasattr(transformers.AutoConfig.from_pretrained(out, trust_remote_code=False), "auto_map") == is_own
