"""What frameworks do around a run: Liger's kernels, optimizers that shapes can't name, and their own settings."""

import json
import pickle
import sys
from types import MethodType, ModuleType

import pytest
import resuming
import tiny
import torch
import yaml
from resuming import exploded
from test_watch_rescue import assert_same_weights, calm, rescues, run, script
from transformers.models.llama import modeling_llama

import qkconvert


def ligers(value):
    value.__module__ = "liger_kernel.transformers"
    return value


@pytest.fixture
def liger(monkeypatch):
    """Patches as Liger does. Its kernels need the device of the run, so these refuse any other model."""
    calls, stock_forward = [], modeling_llama.LlamaForCausalLM.forward

    @ligers
    class LigerMLP(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            for name, child in stock_mlp(config).named_children():
                if name != "act_fn":
                    self.add_module(name, child)

        def forward(self, x):
            assert self.up_proj.weight.requires_grad, "a kernel ran in a model that isn't the run's"
            calls.append("mlp")
            return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))

    @ligers
    def fused_loss(self, input_ids=None, labels=None, **inputs):
        assert self.config.pretraining_tp == 1  # as Liger's checks, though Qwen3 has no such key
        calls.append("loss")
        return stock_forward(self, input_ids, labels=labels, **inputs)

    def apply(model=None):
        monkeypatch.setattr(modeling_llama, "LlamaMLP", LigerMLP)
        if model is None:
            monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", fused_loss)
            return calm()
        model.forward = MethodType(fused_loss, model)
        for layer in model.model.layers:
            layer.mlp.forward = MethodType(LigerMLP.forward, layer.mlp)
        return model

    stock_mlp, apply.calls = modeling_llama.LlamaMLP, calls
    return apply


@pytest.mark.parametrize("is_loaded_first", [True, False], ids=["as the Trainer does", "as axolotl does"])
def test_a_run_with_ligers_kernels_is_rescued_and_keeps_them(tmp_path, liger, is_loaded_first):
    first, second = (calm(), calm()) if is_loaded_first else (None, None)
    trainer = run(tmp_path, liger(first), max_steps=6)
    assert rescues(trainer) == [4]
    liger.calls.clear()
    tiny.logits(trainer.model)
    assert liger.calls == ["loss", "mlp", "mlp"]
    torch.testing.assert_close(tiny.logits(trainer.model), tiny.logits(tiny.load(tmp_path / "checkpoint-6")))
    assert_same_weights(
        run(tmp_path, liger(second), max_steps=6, resume=str(tmp_path / "checkpoint-4")).model, trainer.model
    )


def test_ligers_fused_loss_is_kept_under_mixed_precision(tmp_path, liger):
    trainer = run(tmp_path, liger(), max_steps=5, bf16=True, per_device_train_batch_size=4)
    assert rescues(trainer) == [4]
    assert liger.calls[-3:] == ["loss", "mlp", "mlp"]


def test_a_watched_run_is_never_asked_for_its_parameters_names(tmp_path):
    def shuffled(model):
        parameters = list(model.parameters())
        order = torch.randperm(len(parameters), generator=torch.Generator().manual_seed(0))
        return torch.optim.AdamW([parameters[index] for index in order], lr=1e-4, weight_decay=0)

    trainer = script(tmp_path / "run", exploded(), explosions=(), optimizer=shuffled, max_steps=2)
    trainer.train()
    result = qkconvert.rescue(tmp_path / "run", tmp_path / "new", tokens=tiny.TOKENS)
    assert (result.resume.lost, "optimizer" in result.resume.parts) == ([], True)
    saved = torch.load(tmp_path / "new/checkpoint-2/optimizer.pt")["state"].values()
    for name, state in resuming.moments(trainer.model, trainer.optimizer).items():
        assert "attn" in name or any(torch.equal(state["exp_avg"], each["exp_avg"]) for each in saved)

    tiny.edit_json(tmp_path / "run/checkpoint-2/trainer_state.json", stateful_callbacks={})
    with pytest.raises(qkconvert.InputError, match="--param-names"):
        qkconvert.rescue(tmp_path / "run", tmp_path / "other", tokens=tiny.TOKENS)


@pytest.mark.parametrize(
    ("module", "marker", "expected"),
    [
        ("llamafactory.hparams", None, {"model_name_or_path": "new/model", "overwrite_output_dir": False}),
        (None, "trainer_log.jsonl", {"model_name_or_path": "new/model", "overwrite_output_dir": False}),
        ("axolotl.core", None, {"base_model": "new/model", "auto_resume_from_checkpoints": True}),
        ("swift.trainers", "args.json", {"template": "llama3", "resume_from_checkpoint": "new/checkpoint-3"}),
        ("my_own.script", "args.json", None),
    ],
)
def test_the_change_is_printed_in_the_frameworks_own_keys(cli, tmp_path, monkeypatch, module, marker, expected):
    folder = tmp_path / "run/v0-20260101"
    resuming.trainer(exploded(), folder, max_steps=3, learning_rate=1e-4).train()
    (folder / "checkpoint-3/training_args.bin").unlink()
    if module:
        for name in (module.partition(".")[0], module):
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[module].Arguments = type("Arguments", (), {"__module__": module})
        torch.save(sys.modules[module].Arguments(), folder / "checkpoint-3/training_args.bin", pickle)
    if marker:
        (folder / marker).write_text(json.dumps({"template": "llama3", "model_type": "llama"}))
    monkeypatch.chdir(tmp_path)
    stdout = cli("rescue", "run", "--out", "new", "--tokens", tiny.TOKENS)[1]
    assert ("from_pretrained" in stdout) == (expected is None)
    if expected:
        printed = yaml.safe_load("\n".join(line for line in stdout.splitlines() if line.startswith("    ")))
        assert printed.items() >= (expected | {"output_dir": "new"}).items()
