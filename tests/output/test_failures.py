"""Nothing is lost, and nothing partial loads, whatever stops a run."""

import errno
import os
import random
import shutil
from types import SimpleNamespace

import killing
import pytest
import tiny
import torch

import qkconvert
from qkconvert.engine import walk
from qkconvert.engine.converted_layers import ConvertedLayers
from qkconvert.output import preflight
from qkconvert.output.job_record import JobRecord
from qkconvert.output.staging import staged

HEADROOM = "--headroom (was left out, now 3.0)"


def test_a_killed_conversion_resumes_to_the_same_bytes(tmp_path):
    source = tiny.save(tmp_path / "source", num_hidden_layers=4)
    calls = killing.run("convert", source, tmp_path / "whole", tokens=tiny.TOKENS)
    for moment in random.Random(0).sample(range(calls // 5, calls - 3), 20):
        out = tmp_path / str(moment)
        killing.run("convert", source, out, kill_at=moment, tokens=tiny.TOKENS)
        assert not out.exists()
        tiny.convert(source, out)
        assert tiny.contents(out) == tiny.contents(tmp_path / "whole")
    assert not list(tmp_path.glob("*.partial"))


@pytest.fixture
def failing(monkeypatch):
    """Make the second layer fail once. Returns the layers written after that."""

    monkeypatch.setattr(walk, "SECONDS_PER_BYTE_SAVED", 0)

    def arm(error):
        written, pending, keep = [], [error], ConvertedLayers.add

        def add(self, layer, *parts):
            if layer == 1 and pending:
                written.clear()
                raise pending.pop()
            written.append(layer)
            keep(self, layer, *parts)

        monkeypatch.setattr(ConvertedLayers, "add", add)
        return written

    return arm


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "is full"),
        (torch.OutOfMemoryError("CUDA out of memory"), 2, "out of memory"),
    ],
)
def test_a_failure_keeps_the_earlier_output_and_the_progress(
    source_of, converted_of, out, cli, failing, error, code, message
):
    earlier, expected = (tiny.contents(converted_of(init=init)) for init in ("rms", "ballast"))
    shutil.copytree(converted_of(init="rms"), out)
    written = failing(error)
    command = (source_of(), "--out", out, "--tokens", tiny.TOKENS, "--overwrite")
    result = cli(*command)
    assert (result[0], message in result[2]) == (code, True)
    assert tiny.contents(out) == earlier
    assert not list(out.with_name("out.partial").rglob("config.json"))
    assert cli(*command)[0] == 0
    assert written == [1]
    assert tiny.contents(out) == expected


@pytest.mark.parametrize("change", [HEADROOM, "the source", "qkconvert's version", "the fit's version"])
def test_a_changed_job_starts_afresh_and_says_so(source, out, failing, change, capsys):
    written = failing(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        tiny.convert(source, out)
    if change == "the source":
        tiny.edit_tensors(source, lambda stored: stored["model.layers.0.mlp.up_proj.weight"].mul_(2))
    elif change == "qkconvert's version":
        tiny.edit_json(out.with_name("out.partial") / "job.json", release="0.0.1")
    elif change == "the fit's version":
        tiny.edit_json(out.with_name("out.partial") / "job.json", drop=["fit_version"])
    tiny.convert(source, out, **{"headroom": 3} if change == HEADROOM else {})
    assert written == [0, 1]
    assert f"Starting again: {change} changed" in capsys.readouterr().err


def test_two_runs_on_one_output_do_not_mix(source, out):
    with staged(out, JobRecord(heals=False, models={}, asked={}, resolved={}), overwrite=False) as stage:
        (stage.files / "mine").touch()
        with pytest.raises(qkconvert.InputError, match="Another run"):
            tiny.convert(source, out)
    assert [path.name for path in out.iterdir()] == ["mine"]


def test_disk_and_memory_are_checked_first(source, out, refused, monkeypatch):
    monkeypatch.setattr(preflight, "free_memory", lambda device: 10)
    assert "of memory on cpu" in refused(source, "--out", out, "--device", "cpu")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    assert "of disk in" in refused(source, "--out", out)


def resave(source):
    """With the old size and time, as rsync leaves a file."""
    before = (source / "model.safetensors").stat()
    content = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(content[:-4] + bytes(4))
    os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "model.safetensors": resave,
    "config.json": lambda source: tiny.edit_json(source / "config.json", rms_norm_eps=1e-4),
    "tokenizer.json": lambda source: tiny.edit_json(source / "tokenizer.json", padding=None),
    "train.log": lambda source: (source / "train.log").write_text("step 2"),
}


@pytest.mark.parametrize("file", CHANGES)
def test_a_source_that_changes_during_the_run_stops_it(source, out, cli, monkeypatch, file):
    (source / "train.log").write_text("step 1")
    keep = ConvertedLayers.add
    monkeypatch.setattr(
        ConvertedLayers, "add", lambda self, i, *parts: keep(self, i, *parts) or i or CHANGES[file](source)
    )
    code, _, stderr = cli(source, "--out", out, "--tokens", 256)
    matters = file != "train.log"
    assert (code, f"{file} changed while" in stderr, out.exists()) == (2 * matters, matters, not matters)
