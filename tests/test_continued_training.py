"""A user's own fine-tune needs nothing of ours. The snippets of docs/training.md are run as they are written."""

import re
from functools import partial
from types import SimpleNamespace

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl

import qkconvert

DOC = "".join((tiny.ROOT / page).read_text("utf-8") for page in ("docs/training.md", "docs/reference/watching.md"))
SNIPPETS = re.findall(r"```python\n(.*?)```", DOC, re.DOTALL)
ARGUMENTS = {"max_steps": 8, "learning_rate": 5e-4, "use_cpu": True, "report_to": [], "save_strategy": "no"}
IDS = tiny.IDS[:, :32]
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]


def run_snippet(holding, names):
    (snippet,) = [snippet for snippet in SNIPPETS if holding in snippet]
    exec(snippet, names)


def gains(model):
    return torch.cat([gain.float() for name, gain in model.named_parameters() if re.search(r"[qk]_norm", name)])


@pytest.fixture
def patched(converted_of, tmp_path, monkeypatch):
    """./patched, in bf16 as published models are."""
    monkeypatch.chdir(tmp_path)
    tiny.load(converted_of(), dtype=torch.bfloat16).save_pretrained("patched")
    tiny.tokenizer().save_pretrained("patched")
    return tmp_path / "patched"


@pytest.mark.parametrize(
    ("trainer", "arguments"), [(transformers.Trainer, transformers.TrainingArguments), (trl.SFTTrainer, trl.SFTConfig)]
)
def test_the_lora_snippet_trains_every_gain(patched, trainer, arguments):
    library = {"Trainer": trainer, "TrainingArguments": partial(arguments, **ARGUMENTS)}
    library["AutoModelForCausalLM"] = transformers.AutoModelForCausalLM
    names = {"transformers": SimpleNamespace(**library), "rows": datasets.Dataset.from_list(ROWS)}
    run_snippet("peft.LoraConfig", names)

    before, after = tiny.load(patched), names["merged"]
    assert (gains(after) != gains(before)).all()
    assert after(IDS, labels=IDS).loss < before(IDS, labels=IDS).loss


def test_the_loop_snippet(source_of, capsys):
    names = {"qkconvert": qkconvert, "model": tiny.load(source_of()), "torch": torch, "tokenizer": tiny.tokenizer()}
    run_snippet("watch.step", names | {"batches": [dict.fromkeys(("input_ids", "labels"), IDS[:1, :4])] * 50})
    assert capsys.readouterr().out.split()[::2] == ["50"]


@pytest.mark.parametrize(("is_cast", "warnings"), [(False, 1), (True, 0)])
def test_logit_watch_notices_gains_whose_updates_round_away(patched, capsys, is_cast, warnings):
    lora = peft.LoraConfig(modules_to_save=["q_norm", "k_norm"])
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(patched), lora)
    if is_cast:
        peft.cast_mixed_precision_params(model, torch.bfloat16)
    before = gains(model)
    arguments = transformers.TrainingArguments("tuned", bf16=True, warmup_steps=1, **ARGUMENTS | {"max_steps": 3})
    transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=[qkconvert.LogitWatch()]).train()
    assert capsys.readouterr().err.count("can't move: they are in bfloat16") == warnings
    assert ((gains(model) != before).float().mean() > 0.4) == is_cast  # half are the adapter's frozen originals


def test_logit_watch_notices_gains_outside_the_optimizer(capsys):
    model = tiny.model()
    too_early = torch.optim.SGD(model.parameters())
    qkconvert.patch(model, tiny.tokenizer(), tokens=256, max_kl=1)
    qkconvert.LogitWatch().start(model, torch.optim.SGD(model.parameters()))
    assert "can't move" not in capsys.readouterr().err
    qkconvert.LogitWatch().start(model, too_early)
    assert "can't move, because they are not in the optimizer" in capsys.readouterr().err


@pytest.mark.parametrize("style", tiny.STYLES)
def test_trainer_keeps_gains_and_temperatures_out_of_weight_decay(converted_of, tmp_path, style):
    model = tiny.load(converted_of(style=style))
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **ARGUMENTS))
    decayed = trainer.get_decay_parameter_names(model)
    assert {name.split(".")[-2] for name in decayed if "self_attn" in name} == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_the_gradient_hook_keeps_a_qwen2s_output_bias_at_zero(converted_of, tmp_path):
    model = tiny.load(converted_of("qwen2"))
    run_snippet("register_hook", {"model": model, "torch": torch})
    arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS | {"max_steps": 2})
    transformers.Trainer(model, arguments, train_dataset=ROWS).train()
    assert not any(layer.self_attn.o_proj.bias.any() for layer in model.model.layers)
