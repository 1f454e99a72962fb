import json
import random
import shutil
import socket
import subprocess
import sys

import killing
import peft
import pytest
import tiny
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file

import qkconvert
from qkconvert.checkpoint.checkpoint import open_checkpoint
from qkconvert.healing import healer as healing
from qkconvert.healing import student
from qkconvert.healing.matching import AttentionMatching
from qkconvert.healing.recipes import FOLDER, shipped_names

SHORT = {"tokens": 4096, "seq_len": 64, "batch_windows": 3, "rank": 4, "save_every": 4, "attention_share": 0.6}


@pytest.fixture
def recipe(tmp_path):
    def write(**changes):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(SHORT | changes))
        return tmp_path / "recipe.yaml"

    return write


def assert_same_adapter(one, other):
    adapters = [tiny.tensors(folder / "adapter") for folder in (one, other)]
    assert adapters[0].keys() == adapters[1].keys()
    for name in adapters[0]:
        is_noisy = "_norm" in name and torch.__version__ < "2.9"  # in the channels that have next to no gradient
        torch.testing.assert_close(adapters[0][name], adapters[1][name], atol=2e-3 if is_noisy else 2e-4, rtol=0)
    assert tiny.kl(tiny.load(one), tiny.load(other)) < 1e-5


@pytest.mark.parametrize(
    ("family", "style"),
    [
        *((family, "qwen3") for family in tiny.ALL_FAMILIES),
        *(("llama", style) for style in tiny.STYLES[1:]),
        ("mixtral", "cosine"),
    ],
)
def test_healing_lowers_kl_and_the_adapter_gives_the_merged_model(source_of, converted_of, out, recipe, family, style):
    folder = converted_of(family, style, "rms")
    report = qkconvert.heal(folder, out, recipe=recipe())
    source, before, after = (tiny.load(f) for f in (source_of(family), folder, out))
    assert type(after) is type(before)
    assert tiny.kl(source, after) < tiny.kl(source, before)
    assert report.kl == pytest.approx(min(report.healing[0].kl_by_step.values()), rel=0.05)
    assert report.kl < 0.95 * report.healing[0].kl_before
    assert tiny.tensors(out).keys() == tiny.tensors(folder).keys()
    assert not (out / "adapter_config.json").exists()
    assert "KL before healing" in (out / "README.md").read_text()
    adapted = peft.PeftModel.from_pretrained(before, out / "adapter")
    torch.testing.assert_close(tiny.logits(adapted), tiny.logits(after), atol=1e-3, rtol=0)


@pytest.mark.parametrize("attention_share", [0, 1])
def test_either_loss_heals_alone(converted_of, out, recipe, attention_share):
    report = qkconvert.heal(
        converted_of(init="ones"), out, recipe=recipe(attention_share=attention_share, learning_rate=0.15)
    )
    assert report.kl < 0.9 * report.healing[0].kl_before


def test_an_eighth_of_the_steps_attend_across_gaps_that_span_the_context(converted_of, out, recipe, monkeypatch):
    calls, match = [], AttentionMatching._match

    def note(self, source, attention, args, kwargs, output):
        if self._is_on and attention.layer_idx == 0:
            calls.append(kwargs)
        return match(self, source, attention, args, kwargs, output)

    monkeypatch.setattr(AttentionMatching, "_match", note)
    qkconvert.heal(converted_of(), out, recipe=recipe(batch_windows=1, attention_share=1, tokens=32 * 64))
    lasts = [int(call["position_ids"].max()) for call in calls]
    assert (len(lasts), sum(last > 63 for last in lasts)) == (32, 4)
    assert 192 < max(lasts) < tiny.config().max_position_embeddings
    assert all(call["attention_mask"] is None for call in calls)  # plainly causal, and not cut into documents


@pytest.mark.parametrize("style", tiny.STYLES)
def test_the_ballast_stays_out_of_the_logits_and_no_gain_grows(converted_of, out, recipe, style):
    qkconvert.heal(converted_of(style=style), out, recipe=recipe(learning_rate=1e-3))
    before, after = tiny.tensors(converted_of(style=style)), tiny.tensors(out)
    for name in before:
        if "q_norm" in name or "k_norm" in name:
            assert "temperature" in name or not torch.equal(before[name], after[name])  # those would only grow
            assert (after[name].abs() <= before[name].abs()).all()
            assert torch.equal(before[name] == 2**-14, after[name] == 2**-14)
        elif style == "cosine":
            assert torch.equal(before[name].any(-1), after[name].any(-1))


def test_bf16_weights_train_with_fp32_gains_and_merge_with_one_rounding(tmp_path, out, recipe, monkeypatch):
    monkeypatch.setattr(student, "training_dtype", lambda device: torch.bfloat16)
    tiny.convert(tiny.save(tmp_path / "source", dtype=torch.bfloat16), tmp_path / "rms", init="rms")
    qkconvert.heal(tmp_path / "rms", out, recipe=recipe(gradient_checkpointing=True))
    name, adapter = "model.layers.0.self_attn.q_proj", tiny.tensors(out / "adapter")
    update = adapter[f"base_model.model.{name}.lora_B.weight"] @ adapter[f"base_model.model.{name}.lora_A.weight"]
    assert update.any()
    assert {tensor.dtype for tensor in adapter.values()} == {torch.float32}
    expected = (tiny.tensors(tmp_path / "rms")[f"{name}.weight"].float() + update).bfloat16()
    assert torch.equal(tiny.tensors(out)[f"{name}.weight"], expected)


def test_the_chunked_loss_has_the_value_and_gradient_of_plain_kl(converted_of, monkeypatch):
    monkeypatch.setattr(student, "_LOGITS_PER_CHUNK", 1000)
    head = student.Head(open_checkpoint(converted_of(), "converted"), torch.device("cpu"))
    wanted, given = torch.randn(2, 9, 32), torch.randn(2, 9, 32, requires_grad=True)
    a, b = ((hidden @ head.weight.T).log_softmax(-1) for hidden in (wanted, given))
    plain, chunked = (a.exp() * (a - b)).sum(-1).mean(), head.kl(wanted, given)
    torch.testing.assert_close(
        (chunked, torch.autograd.grad(chunked, given)), (plain, torch.autograd.grad(plain, given))
    )


def test_a_gain_without_a_gradient_stops_the_run(converted_of):
    with pytest.raises(qkconvert.InputError, match="gets no gradient"):
        student.Gains(tiny.load(converted_of()), offset=0, may_grow=True).hold_ballast()


@pytest.mark.parametrize("fault", ["diverges", "is lost in the merge"])
def test_it_never_returns_a_worse_model(converted_of, out, recipe, monkeypatch, fault):
    if fault != "diverges":
        merge = healing.with_adapter
        monkeypatch.setattr(
            healing, "with_adapter", lambda base, new: merge(base, {n: t.flip(0) for n, t in new.items()})
        )
    report = qkconvert.heal(converted_of(), out, recipe=recipe(learning_rate=1 if fault == "diverges" else 1e-3))
    assert (report.healing[0].kept_step, report.kl) == (0, report.healing[0].kl_before)
    adapted = peft.PeftModel.from_pretrained(tiny.load(converted_of()), out / "adapter")
    assert tiny.kl(tiny.load(converted_of()), tiny.load(out)) == tiny.kl(adapted, tiny.load(out)) == 0


def test_accumulation_and_checkpointing_change_nothing(converted_of, tmp_path, recipe):
    qkconvert.heal(converted_of(init="rms"), tmp_path / "a", recipe=recipe(micro_batch_windows=3))
    qkconvert.heal(
        converted_of(init="rms"), tmp_path / "b", recipe=recipe(micro_batch_windows=2, gradient_checkpointing=True)
    )
    assert_same_adapter(tmp_path / "a", tmp_path / "b")


def test_a_killed_run_resumes_to_the_same_bytes(converted_of, tmp_path, recipe):
    folder, path = converted_of(init="rms"), recipe()
    calls, resumed = killing.run("heal", folder, tmp_path / "whole", recipe=path), 0
    for moment in random.Random(0).sample(range(calls // 5, calls - 3), 6):
        killing.run("heal", folder, tmp_path / str(moment), kill_at=moment, recipe=path)
        resumed += (tmp_path / f"{moment}.partial" / "state" / "trainer.pt").exists()
        qkconvert.heal(folder, tmp_path / str(moment), recipe=path)
        assert tiny.contents(tmp_path / str(moment)) == tiny.contents(tmp_path / "whole")
    assert resumed >= 2


@pytest.mark.parametrize("program", [["-m", "qkconvert"], [tiny.SUPPORT / "forced_fsdp.py"]], ids=["ddp", "fsdp"])
def test_two_processes_give_the_result_of_one(converted_of, tmp_path, recipe, program):
    folder, path = converted_of(init="rms"), recipe(gradient_checkpointing=True)
    qkconvert.heal(folder, tmp_path / "one", recipe=path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    command = ["heal", folder, "--out", tmp_path / "two", "--recipe", path, "--device", "cpu", "--json"]
    result = subprocess.run([*launch, *program, *command], stdout=subprocess.PIPE, check=True, timeout=300)
    printed = result.stdout[result.stdout.index(b"{") :]  # in torch 2.10, Gloo greets on stdout
    assert json.loads(printed)["healing"][0]["kept_step"] > 0
    assert_same_adapter(tmp_path / "one", tmp_path / "two")


def test_convert_with_heal_equals_the_two_commands(source_of, converted_of, tmp_path, recipe, cli):
    qkconvert.heal(converted_of(init="rms"), tmp_path / "two", recipe=recipe())
    arguments = ("--init", "rms", "--tokens", tiny.TOKENS, "--heal", "--recipe", recipe())
    code, _, stderr = cli(source_of(), "--out", tmp_path / "one", *arguments)
    assert (code, "held-out KL" in stderr, "tokens/s" in stderr) == (0, True, True)
    assert tiny.kl(tiny.load(tmp_path / "one"), tiny.load(tmp_path / "two")) == 0


def test_own_data_a_flag_over_the_recipe_and_a_tracker(converted_of, tmp_path, out, recipe, cli):
    data = tmp_path / "chat.jsonl"
    data.write_text(
        "".join(json.dumps({"prompt": f"What is {i} + 1?", "completion": str(i + 1)}) + "\n" for i in range(99))
    )
    arguments = ("--recipe", recipe(), "--data", data, "--tokens", 960, "--log-with", "tensorboard", "--json")
    code, stdout, _ = cli("heal", converted_of(init="rms"), "--out", out, *arguments)
    assert (code, json.loads(stdout)["healing"][0]["tokens"]) == (0, 960)
    assert b"held_out_kl" in next((tmp_path / "out.logs").rglob("events.*")).read_bytes()


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_recipe_runs_and_says_whether_it_was_run(converted_of, out, name):
    assert qkconvert.heal(converted_of(init="rms"), out, recipe=name, tokens=4096).healing[0].tokens == 4096
    assert "Has been run:" in (FOLDER / f"{name}.yaml").read_text()


def test_accelerate_reads_the_shipped_fsdp_config():
    config = load_config_from_file(str(FOLDER / "accelerate" / "fsdp.yaml"))
    assert (config.distributed_type, config.fsdp_config["fsdp_version"]) == ("FSDP", 2)


def test_the_teacher_must_be_the_source(source, converted_of, tmp_path, out, recipe, refused):
    assert "not a converted model" in refused("heal", source, "--out", out)
    bare = shutil.copytree(converted_of(), tmp_path / "bare")
    (bare / "qkconvert.json").unlink()
    assert "--teacher" in refused("heal", bare, "--out", out)
    assert qkconvert.heal(bare, tmp_path / "healed", teacher=source, recipe=recipe(tokens=256)).options is None

    tiny.edit_tensors(source, lambda stored: stored["model.layers.1.mlp.up_proj.weight"].mul_(2))
    assert "up_proj.weight differs" in refused("heal", bare, "--out", out, "--teacher", source)
    tiny.edit_tensors(source, lambda stored: stored["model.layers.1.self_attn.k_proj.weight"].mul_(2))
    assert "is not the model" in refused("heal", converted_of(), "--out", out, "--teacher", source)
    assert "inside the input" in refused("heal", bare, "--out", source, "--teacher", source, "--overwrite")


def test_it_starts_from_the_kl_that_the_conversion_printed(converted_of, out, recipe):
    report = qkconvert.heal(converted_of(), out, recipe=recipe(tokens=256))
    printed = json.loads((converted_of() / "qkconvert.json").read_text())["kl"]
    assert report.healing[0].kl_before == pytest.approx(printed, rel=1e-3)


def test_convert_with_heal_logs_beside_its_output(source_of, tmp_path, out, recipe, cli, refused):
    command = (source_of(), "--out", out, "--tokens", 256, "--log-with")
    assert "Add --heal" in refused(*command, "tensorboard")
    assert "Did you mean 'wandb'" in refused(*command, "wand", "--heal")
    cli(*command, "tensorboard", "--recipe", recipe(tokens=64))
    assert b"held_out_kl" in next((tmp_path / "out.logs").rglob("events.*")).read_bytes()


def test_a_dry_run_shows_the_steps_the_rank_and_the_learning_rate(source_of, converted_of, out, recipe, cli):
    shown = "22 steps of 192 tokens; LoRA of rank 4; Adam at a peak learning rate of 0.01\n"
    for command in (("heal", converted_of()), ("convert", source_of())):
        assert shown in cli(*command, "--out", out, "--recipe", recipe(optimizer="adam"), "--dry-run")[1]


def test_a_batch_past_the_limit_is_refused(converted_of, tmp_path, out, refused):
    (tmp_path / "recipe.yaml").write_text("batch_windows: 1000000000")
    assert "limit of 4,096" in refused("heal", converted_of(), "--out", out, "--recipe", tmp_path / "recipe.yaml")
