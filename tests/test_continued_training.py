"""A user's own fine-tune needs nothing of ours. These are the snippets of docs/training.md."""

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl

LORA = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "modules_to_save": ["q_norm", "k_norm"]}
ARGUMENTS = {
    "max_steps": 8,
    "learning_rate": 1e-2,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "save_strategy": "no",
}
TEXT = "the same sentence, again and again"


def assert_learnt(trained, folder):
    ids, before, after = torch.tensor([tiny.tokenizer()(TEXT).input_ids]), tiny.load(folder), trained.merge_and_unload()
    assert after(ids, labels=ids).loss < before(ids, labels=ids).loss - 0.1
    assert not torch.equal(*(model.model.layers[0].self_attn.q_norm.weight for model in (before, after)))


def test_peft_with_trainer(converted_of, tmp_path):
    model, ids = (
        peft.get_peft_model(tiny.load(converted_of()), peft.LoraConfig(**LORA)),
        tiny.tokenizer()(TEXT).input_ids,
    )
    arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 8).train()
    assert_learnt(model, converted_of())


def test_trl(converted_of, tmp_path):
    rows, arguments = datasets.Dataset.from_dict({"text": [TEXT] * 8}), trl.SFTConfig(tmp_path, **ARGUMENTS)
    trainer = trl.SFTTrainer(str(converted_of()), arguments, train_dataset=rows, peft_config=peft.LoraConfig(**LORA))
    trainer.train()
    assert_learnt(trainer.model, converted_of())


@pytest.mark.parametrize("style", tiny.STYLES)
def test_trainer_keeps_gains_and_temperatures_out_of_weight_decay(converted_of, tmp_path, style):
    model = tiny.load(converted_of(style=style))
    decayed = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, **ARGUMENTS)
    ).get_decay_parameter_names(model)
    assert {name.split(".")[-2] for name in decayed if "self_attn" in name} == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_a_gradient_hook_keeps_a_qwen2s_output_bias_at_zero(converted_of, tmp_path):
    model = tiny.load(converted_of("qwen2"))
    for layer in model.model.layers:
        layer.self_attn.o_proj.bias.register_hook(torch.zeros_like)
    arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS | {"max_steps": 2})
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tiny.IDS]
    ).train()
    assert not any(layer.self_attn.o_proj.bias.any() for layer in model.model.layers)
