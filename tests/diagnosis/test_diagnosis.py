"""`inspect RUN` and the choice that `rescue` makes, on short real runs that fail in known ways."""

import functools
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import resuming
import tiny
import torch
import transformers
from resuming import poison_weights
from tiny import TRAINED

import qkconvert
from qkconvert.data.builtin import documents
from qkconvert.diagnosis import measurements
from qkconvert.formats.saves.save import Save

TURN, END, LOW, HIGH = 20, 40, 1e-4, 1e-2
WINDOWS = torch.tensor(tiny.tokenizer()(" ".join(map(str, documents("prose", held_out=False)))).input_ids).unfold(
    0, 64, 64
)


@torch.no_grad()
def heat(model, factor, layers=None, rows=None):
    for layer in model.model.layers[:layers]:
        layer.self_attn.q_proj.weight[:rows] *= factor


def trainer(model, folder, fault=None, **settings):
    """The schedule is a share of `learning_rate`, as the Trainer's own are."""

    class Faulty(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            rises = fault in ("logits", "rate")
            share = lambda step: 1 if rises and step >= TURN else LOW / HIGH  # noqa: E731
            self.lr_scheduler = self.lr_scheduler or torch.optim.lr_scheduler.LambdaLR(self.optimizer, share)
            return self.lr_scheduler

        def training_step(self, model, inputs, *arguments):
            step = self.state.global_step
            if fault == "batches" and TURN <= step < TURN + 5:
                inputs = dict.fromkeys(inputs, torch.randint(2, 258, inputs["input_ids"].shape))
            if fault == "logits" and step == TURN:
                heat(model, -200)
            if fault == "growth" and step == TURN:
                heat(model, 300, layers=1, rows=16)
            if fault == "rate" and step == TURN:
                model.model.norm.weight.data.neg_()
            if fault == "nan" and step == TURN:
                model.model.norm.weight.data[0] = torch.tensor(1e5).half()
            return super().training_step(model, inputs, *arguments)

    settings = {"max_steps": END, "save_steps": 5, "learning_rate": HIGH, "per_device_train_batch_size": 8} | settings
    built = resuming.trainer(model, folder, Faulty, weight_decay=0, **settings)
    built.train_dataset = [{"input_ids": ids, "labels": ids} for ids in WINDOWS]
    return built


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    @functools.cache
    def trained(fault):
        folder, model = tmp_path_factory.mktemp("run"), tiny.load(TRAINED)
        if fault == "born high":
            heat(model, 30, layers=1)
        if fault == "growth":  # so that its head does no harm
            model.model.layers[0].self_attn.o_proj.weight.data[:, :32] = 0
        trainer(model, folder, fault).train()
        return folder

    return trained


@pytest.fixture
def failed(run_with, tmp_path):
    return shutil.copytree(run_with("logits"), tmp_path / "run")


def chosen(run, out, **options):
    return Path(qkconvert.rescue(run, out, tokens=tiny.TOKENS, dry_run=True, **options).source).name


def test_inspect_gives_each_checkpoint_a_row_and_a_command_that_works(failed, cli, tmp_path):
    poison_weights(failed / "checkpoint-40")
    (failed / "checkpoint-10/optimizer.pt").unlink()
    code, stdout, stderr = cli("inspect", failed, "--out", tmp_path / "page.html")
    rows = {line.split()[0]: line for line in stdout.splitlines() if line.startswith("checkpoint-")}
    assert (code, len(rows), "Measuring checkpoint-15" in stderr) == (0, 8, True)
    assert ("NaN" in rows["checkpoint-40"], "no optimizer" in rows["checkpoint-10"]) == (True, True)
    assert [name for name, row in rows.items() if "go on from here" in row] == ["checkpoint-20"]
    assert "exploded at the same time" in stdout and "rose from 0.0001 to 0.01" in stdout
    assert "go on from step 20" in (tmp_path / "page.html").read_text()

    code, stdout, _ = cli(*shlex.split(stdout.splitlines()[-1])[1:], "--tokens", tiny.TOKENS)
    assert (code, stdout.splitlines()[-1][:3]) == (0, "Go:")
    assert re.search("checkpoint-20, the last before the damage; 20 steps given up", stdout)


def test_a_rows_figures_are_transformers_own_and_the_logs(run_with, tmp_path):
    (tmp_path / "ids.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in WINDOWS[:4].tolist()))
    run = run_with("logits")
    row = qkconvert.inspect(run, data=tmp_path / "ids.jsonl").history[5]
    with torch.no_grad():
        assert row.loss == pytest.approx(
            tiny.load(run / "checkpoint-30")(WINDOWS[:4], labels=WINDOWS[:4]).loss.item(), rel=1e-3
        )
    entry = json.loads((run / "checkpoint-30/trainer_state.json").read_text())["log_history"][-1]
    assert row.logged.model_dump(exclude={"peak_logit"}).items() <= entry.items()


@pytest.mark.parametrize(
    ("fault", "logits", "step", "words"),
    [
        (None, "low", END, "The loss shows no damage"),
        ("born high", "high from the start", END, "Carry on as you are"),
        ("growth", "exploding", END, "before the loss suffers"),
        ("batches", "low", END, "Look at the batches"),
        ("nan", "low", TURN, "turned to NaN between steps 20 and 21"),
        ("rate", "low", TURN, "a learning rate of at most 0.0001"),
    ],
)
def test_the_verdict_names_the_cause(run_with, out, fault, logits, step, words):
    diagnosis = qkconvert.inspect(run_with(fault)).diagnosis
    assert (diagnosis.logits, diagnosis.step, bool(diagnosis.next_command)) == (logits, step, fault == "growth")
    assert words in diagnosis.verdict
    assert qkconvert.rescue(run_with(fault), out, dry_run=True).diagnosis == diagnosis


def test_go_and_dont_judge_the_run_and_not_the_checkpoint(run_with, tmp_path):
    def verdict(run, **options):
        return qkconvert.rescue(run, tmp_path / "out", tokens=tiny.TOKENS, overwrite=True, **options).verdict

    assert verdict(run_with("logits") / "checkpoint-15").startswith("Go:")
    assert re.match(
        r"Go, but this model is far worse .*\(--step 20 is not\)", verdict(run_with("logits"), step="latest")
    )
    assert verdict(run_with("born high")).startswith("Don't")


def test_where_only_damaged_checkpoints_are_left_the_least_damaged_is_taken_with_a_warning(failed, out):
    for step in range(5, 30, 5):
        shutil.rmtree(failed / f"checkpoint-{step}")
    result = qkconvert.rescue(failed, out, tokens=tiny.TOKENS)
    assert (result.resume.step, result.verdict[:7]) == (30, "Go, but")


@pytest.mark.parametrize("log", [lambda entries: [], lambda entries: entries[9::10]], ids=["none", "coarse"])
def test_without_a_fine_log_the_checkpoints_tell(failed, out, log):
    for path in failed.glob("*/trainer_state.json"):
        tiny.edit_json(path, log_history=log(json.loads(path.read_text())["log_history"]))
    assert chosen(failed, out) == "checkpoint-20"


@pytest.mark.parametrize("has_log", [True, False])
def test_fifty_checkpoints_take_at_most_ten_measurements_and_one_optimizer(tmp_path, out, monkeypatch, has_log):
    settings = {"max_steps": 50, "save_steps": 1, "logging_steps": 1 if has_log else 999}
    trainer(tiny.load(TRAINED), tmp_path / "run", "logits", **settings).train()
    measure, read, measured, opened = measurements.measure_layers, Save.read, [], []
    monkeypatch.setattr(measurements, "measure_layers", lambda *given: measured.append(given) or measure(*given))
    monkeypatch.setattr(
        Save, "read", lambda place, file: opened.append(f"{place.folder.name}/{file}") or read(place, file)
    )
    assert qkconvert.rescue(tmp_path / "run", out, tokens=tiny.TOKENS, bias=True).resume.step == TURN
    assert len(measured) <= 10
    assert [file for file in opened if "optimizer" in file] == ["checkpoint-20/optimizer.pt"]


@pytest.mark.parametrize(("asked", "rate"), [(None, HIGH), ("auto", LOW), (2e-3, 2e-3)])
def test_the_run_resumes_at_the_rate_that_was_asked_for_with_its_script_unchanged(run_with, out, asked, rate):
    result = qkconvert.rescue(run_with("logits"), out, tokens=tiny.TOKENS, learning_rate=asked)
    resumed = trainer(tiny.load(result.model), out, "rate", max_steps=TURN + 3)
    resumed.train(resume_from_checkpoint=True)
    assert resuming.logged(resumed, "learning_rate")[TURN:] == pytest.approx([rate] * 3)


def test_bad_wishes_are_refused(run_with, out, refused):
    assert "or latest" in refused("rescue", run_with(None), "--out", out, "--step", "last")
    assert "or auto" in refused("rescue", run_with(None), "--out", out, "--learning-rate", 0)
