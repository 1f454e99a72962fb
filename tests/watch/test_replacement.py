"""A sharded run's checkpoint is replaced by its conversion, and a kill at any point is made good by the restart."""

import json
import shutil
from pathlib import Path

import pytest
import resuming
import tiny
import torch
from test_watch_rescue import born_hot, rescues, run, script
from transformers.trainer_utils import get_last_checkpoint

import qkconvert
from qkconvert.watch.replacement import Replacement

CPU = torch.device("cpu")


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A run whose rescue has begun, and its checkpoint's conversion, which the real child process makes."""
    folder = tmp_path_factory.mktemp("begun") / "run"
    trainer = script(folder, born_hot(), explosions=(), max_steps=2)
    trainer.remove_callback(qkconvert.LogitWatch)
    trainer.train()
    replacement = Replacement(folder, 2)
    with replacement.begun() as inputs:
        trainer.model.config.save_pretrained(inputs)
        tiny.tokenizer().save_pretrained(inputs)
    replacement._convert_in_child(CPU)
    return folder, replacement.converted.rename(folder.parent / "converted")


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_leaves_a_checkpoint_and_the_restart_finishes_the_rescue(converted, tmp_path, monkeypatch, renames):
    folder, done, rename = shutil.copytree(converted[0], tmp_path / "run"), [], Path.rename

    def convert(self, device):
        rename(shutil.copytree(converted[1], self.run / "_rescuing/partial"), self.converted)

    def rename_until_killed(path, target):
        if len(done) == renames:
            raise Killed
        done.append(path)
        return rename(path, target)

    def kill(*arguments, **options):
        raise Killed

    monkeypatch.setattr(Replacement, "_convert_in_child", convert)
    with monkeypatch.context() as killing, pytest.raises(Killed):
        killing.setattr(Path, "rename", rename_until_killed)
        killing.setattr(*((Replacement, "_convert_in_child") if renames == 4 else (shutil, "rmtree")), kill)
        killing.setattr("qkconvert.files.shutil", type("Unpatched", (), {"rmtree": staticmethod(lambda *_, **__: 0)}))
        Replacement(folder, 2).finish(CPU)
    assert json.loads(Path(get_last_checkpoint(folder), "trainer_state.json").read_text())["global_step"] == 2
    assert resuming.pushed(folder) == []

    restarted = run(folder, born_hot(), explosions=(), max_steps=3, resume=True)
    assert (rescues(restarted), type(restarted.model).__name__) == ([2], "Qwen3ForCausalLM")
    assert not (folder / "_rescuing").exists()
    assert tiny.contents(folder / "_before-rescue/checkpoint-2") == tiny.contents(converted[0] / "checkpoint-2")


def test_the_batches_of_a_rescue_that_no_restart_takes_up_are_deleted(converted, tmp_path):
    folder = shutil.copytree(converted[0], tmp_path / "run")
    run(folder, explosions=(), max_steps=1)
    assert not (folder / "_rescuing").exists()
