"""LogitWatch in a real Trainer: what it logs, and that the run is none the wiser."""

import copy
import json
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_watch import by_layer, true_peaks

import qkconvert

ROWS = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS[:, :32].repeat(8, 1)]
ARGUMENTS = {"max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1, "per_device_train_batch_size": 16}
ARGUMENTS |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def trainer_of(model, folder, every=2, **arguments):
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **ARGUMENTS | arguments), train_dataset=ROWS
    )
    if every:
        trainer.add_callback(qkconvert.LogitWatch(every))
    return trainer


def trained(model, folder, every=2, resume=None, **arguments):
    trainer = trainer_of(model, folder, every, **arguments)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def watched(history):
    return {entry["step"]: entry for entry in history if "attention/max_logit" in entry}


def assert_last_is_true(history, model, documents=tiny.IDS[:, :32]):
    assert list(watched(history)) == [2, 4]
    assert by_layer(watched(history)[4]) == pytest.approx(true_peaks(model, documents), rel=1e-4)


def assert_same_run(one, other):
    losses = [[entry for entry in run.state.log_history if "loss" in entry] for run in (one, other)]
    assert losses[0] == losses[1] != []
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


def test_figures_reach_tensorboard_and_only_one_is_printed(tmp_path, capsys):
    trainer = trained(tiny.model(), tmp_path, report_to=["tensorboard"], logging_steps=3)
    assert_last_is_true(trainer.state.log_history, trainer.model)
    board = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    for key in ("attention/max_logit", "attention/max_logit_layer_1"):
        logged = {step: pytest.approx(entry[key]) for step, entry in watched(trainer.state.log_history).items()}
        assert {event.step: event.value for event in board.Scalars(f"train/{key}")} == logged
    assert [event.step for event in board.Scalars("train/loss")] == [3]
    printed = capsys.readouterr().out
    assert (printed.count("attention/max_logit"), printed.count("_layer_")) == (2, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "neftune_noise_alpha": 5},
        {"gradient_checkpointing": True, "bf16": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["accumulation", "checkpointing", "reentrant"],
)
def test_the_run_and_its_random_state_are_unchanged(tmp_path, arguments):
    runs, states = [], []
    for every in (None, 2):
        runs.append(trained(tiny.model("mixtral", attention_dropout=0.1), tmp_path, every, **arguments))
        states.append(torch.get_rng_state())
    assert_same_run(*runs)
    assert torch.equal(*states)
    assert list(watched(runs[1].state.log_history)) == [2, 4]


def test_compiled_code_is_neither_skipped_nor_compiled_again(tmp_path):
    tiny.needs("torch", "2.9", "dynamo can't trace a model of transformers 5.5 as one graph")
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def run(every):
        torch.compiler.reset()
        graphs.clear()
        trainer = trainer_of(tiny.model(num_hidden_layers=1), tmp_path, every)
        trainer.model_wrapped = torch.compile(trainer.model, backend=counting, fullgraph=True)
        trainer.train()
        return trainer

    unwatched, trainer = run(None), run(2)
    assert len(graphs) == 1
    assert_same_run(unwatched, trainer)
    assert_last_is_true(trainer.state.log_history, trainer.model)


def test_trl_with_lora_keeps_its_own_metrics(converted_of, tmp_path):
    rows, runs = datasets.Dataset.from_dict({"input_ids": [tiny.IDS[0].tolist(), tiny.IDS[1, :9].tolist()]}), []
    for callbacks in ([], [qkconvert.LogitWatch(2)]):
        torch.manual_seed(0)
        arguments = trl.SFTConfig(tmp_path, **ARGUMENTS | {"logging_steps": 4})
        options = {"train_dataset": rows, "peft_config": peft.LoraConfig(), "callbacks": callbacks}
        runs.append(trl.SFTTrainer(str(converted_of()), arguments, **options))
        runs[-1].train()
    assert_same_run(*runs)
    reference = tiny.load(converted_of())
    reference.load_state_dict(runs[1].model.merge_and_unload().state_dict())
    assert_last_is_true(runs[1].state.log_history, reference, [tiny.IDS[0], tiny.IDS[1, :9]])


def test_trls_distillation_which_passes_its_loss_through_the_models_forward(source_of, tmp_path, capsys):
    rows = datasets.Dataset.from_dict({"prompt": ["The ferry", "def total"] * 2})
    changes = {"max_steps": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    if not hasattr(trl, "DistillationTrainer"):
        pytest.skip("this TRL has no DistillationTrainer")
    trainer = trl.DistillationTrainer(
        tiny.load(source_of()),
        teacher_model=tiny.load(source_of()),
        args=trl.DistillationConfig(tmp_path, **ARGUMENTS | changes),
        train_dataset=rows,
        processing_class=tiny.tokenizer(),
        callbacks=[qkconvert.LogitWatch(1)],
    )
    trainer.train()
    assert list(watched(trainer.state.log_history)) == [1, 2]
    assert "LogitWatch" not in capsys.readouterr().err


def test_a_tracker_that_rejects_our_figures_does_not_stop_the_run(tmp_path, capsys):
    class Strict(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            assert "attention/max_logit" not in logs

    trainer = trainer_of(tiny.model(), tmp_path)
    trainer.add_callback(Strict)
    assert trainer.train().global_step == 4
    assert capsys.readouterr().err.count("failed to log its figures") == 1


def test_nothing_of_ours_is_on_the_model_between_steps(converted_of, tmp_path):
    class Copies(transformers.TrainerCallback):
        def on_log(self, args, state, control, model, **kwargs):
            copies.append(pickle.dumps(model) + pickle.dumps(copy.deepcopy(model)))

    copies, trainer = [], trainer_of(tiny.load(converted_of("qwen2")), tmp_path, every=1, max_steps=2)
    trainer.add_callback(Copies)
    trainer.train()
    assert copies
    assert not any(b"qkconvert." in pickled for pickled in copies)
    assert not any(parameter._backward_hooks for parameter in trainer.model.parameters())


@pytest.mark.parametrize("restore", [False, True])
@pytest.mark.parametrize(("first", "then"), [(None, 2), (2, None), (2, 2)])
def test_it_can_join_or_leave_a_run_at_a_checkpoint(tmp_path, first, then, restore):
    saving = {"save_strategy": "steps", "save_steps": 1, "restore_callback_states_from_checkpoint": restore}
    whole = trained(tiny.model(), tmp_path, first, **saving)
    resumed = trained(tiny.model(), tmp_path, then, resume=tmp_path / "checkpoint-3", **saving)
    assert_same_run(whole, resumed)
    assert list(watched(resumed.state.log_history)) == [2] * bool(first) + [4] * bool(then)


def test_two_processes(converted_of, tmp_path):
    folder, program = converted_of("qwen2"), Path(__file__).with_name("watched_ranks.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    subprocess.run([*launch, program, folder, tmp_path], check=True, timeout=300)
    for kind in ("ddp", "fsdp"):
        model = tiny.load(folder)
        model.load_state_dict(torch.load(tmp_path / f"{kind}.pt"))
        assert_last_is_true(json.loads((tmp_path / f"{kind}.json").read_text()), model)
        assert not any(layer.self_attn.o_proj.bias.any() for layer in model.model.layers)
