"""The new run mirrors the old: its checkpoint's name and place, its tensors' prefixes, and every other file."""

import json
import shutil
from pathlib import Path

import accelerate
import pytest
import resuming
import tiny
import torch
import torch.distributed.checkpoint as dcp
from resuming import exploded
from safetensors.torch import load_file
from tiny import TRAINED

import qkconvert


@pytest.fixture
def lent(source_of):
    return {"config": TRAINED, "tokenizer": source_of(), "tokens": tiny.TOKENS}


class Holder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels=None, use_cache=False):
        return self.model(input_ids, labels=labels, use_cache=use_cache)


def trained_holder():
    holder = Holder(exploded())
    optimizer = torch.optim.AdamW(holder.parameters(), 1e-4, weight_decay=0)
    resuming.step(holder, optimizer)
    return holder, optimizer


def files_in(folder):
    return {name for name in tiny.contents(folder) if not name.startswith("_")}


@pytest.mark.parametrize("place", ["step_{}", "checkpoints/checkpoint_{}", "ckpt/_actor/global_step{}", "{}"])
def test_the_checkpoint_keeps_its_name_its_place_and_its_other_files(tmp_path, out, lent, place):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(*trained_holder())
    for step in (6, 12):
        accelerator.save_state(tmp_path / "run" / place.format(step))
    last = tmp_path / "run" / place.format(12)
    (last.parent / "latest").write_text(last.name)
    (last / "loader").mkdir()
    (last / "loader/position.dat").write_text("4096")
    tiny.save(last / "export")
    result = qkconvert.rescue(tmp_path / "run", out, step=12, **lent)
    assert result.out == str(out / place.format(12))
    assert (out / place.format(12) / "loader/position.dat").read_text() == "4096"
    assert (Path(result.out).with_name("latest").read_text(), Path(result.out, "export").exists()) == (last.name, False)

    accelerator, holder = accelerate.Accelerator(cpu=True), Holder(tiny.load(result.model))
    _, optimizer = accelerator.prepare(holder, torch.optim.AdamW(holder.parameters(), weight_decay=0))
    accelerator.load_state(result.out)
    assert len(optimizer.state) == len(list(holder.parameters()))
    qkconvert.rescue(tmp_path / "run", out, step=6, overwrite=True, **lent)


@pytest.mark.parametrize("name", ["checkpoints/epoch=0-step={}.ckpt", "ep0-ba{}-rank0.pt"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_checkpoint_that_is_a_file_is_one_again(tmp_path, out, lent, name, is_named):
    holder, optimizer = trained_holder()
    for step in (3, 6):
        (path := tmp_path / "run" / name.format(step)).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"state_dict": holder.state_dict(), "optimizer_states": [optimizer.state_dict()]}, path)
    path.with_name("last.ckpt").symlink_to(path.name)
    result = qkconvert.rescue(path if is_named else tmp_path / "run", out, learning_rate=1e-5, **lent)
    assert files_in(out) == {path.name if is_named else name.format(6)}
    saved, resumed = torch.load(result.out), Holder(tiny.load(result.model))
    resumed.load_state_dict(saved["state_dict"])
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(1e-5)


def test_a_trainer_around_a_holder_finds_its_names_and_its_frameworks_files(tmp_path, out, lent):
    resuming.trainer(Holder(tiny.model()), tmp_path / "run", max_steps=3, learning_rate=1e-4).train()
    (tmp_path / "run/checkpoint-3/tokens_state.json").write_text('{"total": 4096}')
    result = qkconvert.rescue(tmp_path / "run", out, **lent | {"config": lent["tokenizer"]})
    assert files_in(tmp_path / "run") <= files_in(out)
    assert (
        load_file(out / "checkpoint-3/model.safetensors").keys() <= Holder(tiny.load(result.model)).state_dict().keys()
    )


def test_a_lora_run_gets_a_folder_that_a_trainer_can_start_in(tmp_path, out):
    import peft

    exploded().save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(tiny.load(tmp_path / "base"), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    resuming.trainer(model, tmp_path / "run", max_steps=3).train()
    result = qkconvert.rescue(tmp_path / "run", out, allow_state_loss=True, tokens=tiny.TOKENS)
    assert (result.ceiling < 100, result.out, list(out.glob("checkpoint-*"))) == (True, str(out / "model"), [])
    assert result.verdict.startswith("Go, but as a new run")
    assert resuming.run_printed(result.resume.script, tmp_path / "run", max_steps=2) == [1, 2]


def save_as_megatron(folder):
    dcp.save({"decoder.layers.self_attention.linear_qkv.weight": torch.ones(2, 8, 4)}, checkpoint_id=folder)


def save_under(name):
    def save(folder):
        (folder / name).parent.mkdir(parents=True)
        torch.save({"model": {}}, folder / name)

    return save


@pytest.mark.parametrize(
    ("save", "route"),
    [
        (save_as_megatron, "Export the model"),
        (save_under("actor/model_world_size_2_rank_0.pt"), "iter_0000006/actor --target_dir"),
        (save_under("mp_rank_00/model_optim_rng.pt"), "export script"),
        (save_under("engine/part.pt"), "Export the model"),
    ],
)
def test_what_we_cannot_read_gets_a_route(tmp_path, out, refused, lent, save, route):
    save(tmp_path / "run/iter_0000006")
    message = refused("rescue", tmp_path / "run", "--out", out, "--config", TRAINED, "--tokenizer", lent["tokenizer"])
    assert (route in message, "download" in message) == (True, False)


def test_an_optimizer_that_labels_its_parameters_is_not_restarted_in_part(tmp_path, out):
    resuming.trainer(exploded(), tmp_path / "run", max_steps=3, learning_rate=1e-4).train()
    saved = torch.load(path := tmp_path / "run/checkpoint-3/optimizer.pt")
    for number, state in saved["state"].items():
        state |= {"seed": number, "projector": {"rank": 4}}
    torch.save(saved, path)
    result = qkconvert.rescue(tmp_path / "run", out, allow_state_loss=True, tokens=tiny.TOKENS)
    assert (result.resume.resumes, "may need the seed" in result.resume.lost[0].cause) == (False, True)


def test_dpo_keeps_its_reference_with_the_printed_lines_and_is_stopped_without(tmp_path, out):
    import datasets
    import trl

    def script(model, folder):
        rows = [{"prompt": text[:12], "chosen": " the river", "rejected": " 0123 4567"} for text in tiny.TEXTS * 4]
        settings = {"max_steps": 6, "save_steps": 4, "learning_rate": 1e-3, "logging_steps": 1, "use_cpu": True}
        arguments = trl.DPOConfig(str(folder), gradient_checkpointing=False, bf16=False, **settings)
        tokenizer = tiny.tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        return trl.DPOTrainer(tiny.load(model), args=arguments, **data)

    tiny.needs("trl", "1.0", "DPO copies the policy for its reference")
    exploded().save_pretrained(tmp_path / "base")
    alone = script(tmp_path / "base", tmp_path / "run")
    alone.train()
    result = qkconvert.rescue(tmp_path / "run", out, step=4, tokens=tiny.TOKENS)
    assert "reference model" in result.verdict and not any("from_pretrained" in line for line in result.resume.script)

    wrong = script(result.model, shutil.copytree(out, tmp_path / "wrong"))
    wrong.add_callback(qkconvert.LogitWatch())
    with pytest.raises(qkconvert.InputError, match="The reference model is"):
        wrong.train(resume_from_checkpoint=True)

    names = {"qkconvert": qkconvert, "trainer": (right := script(tmp_path / "base", out)), "training_args": right.args}
    exec("\n".join(result.resume.script), names)
    assert json.loads((out / "checkpoint-6/config.json").read_text())["model_type"] == "qwen3"
    assert resuming.logged(right, "loss")[4] < 0.2 + resuming.logged(alone, "loss")[4] < 0.6
