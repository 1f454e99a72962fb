"""A LoRA adapter as the model. The answers are those of peft's own unmerged model."""

import copy
import shutil

import peft
import pytest
import tiny
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, LlavaConfig
from transformers import AutoModelForImageTextToText as AutoWrapper
from transformers import AutoModelForTokenClassification as AutoTagger
from transformers.trainer_utils import align_special_tokens

import qkconvert
from qkconvert.checkpoint.checkpoint import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.1.self_attn.q_proj"
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]


@torch.no_grad()
def train(folder, base, auto=AutoModelForCausalLM, rows=None, loading=None, saving=None, **settings):
    """Move all that peft would train, and save it."""
    torch.manual_seed(1)
    model = auto.from_pretrained(base, dtype=torch.float32, **tiny.KERNELS, **loading or {})
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings))).eval()  # peft edits its lists
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model


@torch.no_grad()
def assert_converts_to(trained, adapter, out, auto=AutoModelForCausalLM, **options):
    report = tiny.convert(adapter, out, init="ones", tokens=64, **options)
    found, expected = (m(input_ids=tiny.IDS[:1])[0] for m in (tiny.without_norms(tiny.load(out, auto)), trained))
    assert (found - expected).norm() < 1e-4 * expected.norm()
    return report


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def trained(adapter, source):
    return train(adapter, source)


# The base's config, how the adapter is trained, and whether the output is tied.
KINDS = {
    "all linear": ({}, {"target_modules": "all-linear"}, False),
    "rsLoRA with patterns": (
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 3, "proj": 99}},
        False,
    ),
    "DoRA": ({"intermediate_size": 300}, {"use_dora": True, "target_modules": ["k_proj", "up_proj", *ENDS]}, False),
    "pickled": ({}, {"saving": {"safe_serialization": False}, "task_type": None}, False),
    "biases": ({"family": "qwen2"}, {"bias": "all", "lora_bias": True}, False),
    "fused projections": ({"family": "phi3"}, {"target_modules": "all-linear"}, False),
    "norms saved": (TIED, {"modules_to_save": ["norm"]}, True),
    "resized past a block": ({}, {"rows": 4200, "target_modules": ["q_proj", *ENDS]}, False),
    "resized and saved": ({}, {"rows": 272, "modules_to_save": ENDS}, False),
    "tied and resized": (TIED, {"rows": 272}, True),
    "tied, resized, embedding saved": (TIED, {"rows": 272, "modules_to_save": ENDS[:1]}, False),
    "tied, embedding saved": (TIED, {"modules_to_save": ENDS[:1]}, False),
    "tied, head saved": (TIED, {"modules_to_save": ENDS[1:]}, False),
    "tied, saved as one": (TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}, True),
    "tied, embedding adapted": (TIED, {"target_modules": ENDS[:1], "rows": 272}, False),
    "tied, adapted as one": (TIED, {"target_modules": ENDS, "ensure_weight_tying": True}, True),
    "tied, with multipliers": ({"family": "granite"}, {"target_modules": ["q_proj", "o_proj", "lm_head"]}, False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_merge_is_the_model_that_was_trained(tmp_path, adapter, out, kind):
    config, settings, stays_tied = KINDS[kind]
    assert_converts_to(train(adapter, tiny.save(tmp_path / "base", **config), **settings), adapter, out)
    if settings.get("ensure_weight_tying"):
        tiny.needs("peft", "0.19", "ensure_weight_tying leaves the two apart")
    assert ("lm_head.weight" not in tiny.tensors(out)) == stays_tied


@pytest.mark.parametrize(
    ("auto", "task", "labels"),
    [
        (AutoModelForSequenceClassification, "SEQ_CLS", 1),
        (AutoTagger, "TOKEN_CLS", 3),
        (AutoModel, "FEATURE_EXTRACTION", 2),
        (AutoModel, None, 2),
    ],
)
def test_another_task_on_a_language_model(source, adapter, out, auto, task, labels):
    trained = train(adapter, source, auto, loading={"num_labels": labels}, task_type=task)
    assert_converts_to(trained, adapter, out, auto)
    assert "lm_head.weight" not in tiny.tensors(out)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_wrappers_adapter_under_the_names_of_transformers_5_and_4(tmp_path, adapter, prefix):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(text_config=tiny.config(), vision_config=tower | {"image_size": 8, "patch_size": 4})
    AutoWrapper.from_config(config).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    expected = train(adapter, tmp_path / "base", AutoWrapper).merge_and_unload().state_dict()
    rename = {name: name.replace("model.language_model.", prefix) for name in tiny.tensors(adapter)}
    tiny.edit_tensors(adapter, lambda stored: stored.update({new: stored.pop(old) for old, new in rename.items()}))
    merged = open_checkpoint(adapter, "any").tensors
    torch.testing.assert_close({name: merged[name].load() for name in merged}, dict(expected))


def test_a_bf16_base_is_merged_in_fp32_and_rounded_once(tmp_path, adapter, out):
    base = tiny.save(tmp_path / "base", dtype=torch.bfloat16, **TIED)
    expected = train(adapter, base, target_modules="all-linear", modules_to_save=["lm_head"]).merge_and_unload()
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(open_checkpoint(adapter).tensors[name].load(), expected.get_parameter(name))
    tiny.convert(adapter, out, init="ones", tokens=64)
    found = tiny.tensors(out)
    assert {tensor.dtype for tensor in found.values()} == {torch.bfloat16}
    for name, tensor in expected.state_dict().items():
        assert (found[name] != tensor.bfloat16()).float().mean() < 0.002


def test_every_command_takes_the_adapter_as_the_source(trained, source, adapter, out, tmp_path):
    before = tiny.contents(adapter), tiny.contents(source)
    report = tiny.convert(adapter, out)
    assert (report.source.name, report.source.base, report.source.config) == (str(adapter), str(source), None)
    assert tiny.kl(trained, tiny.load(out)) < tiny.kl(trained, tiny.load(source))
    assert qkconvert.verify(adapter, out, tokens=256).passed
    assert "model.layers.0.self_attn.v_proj.weight" in qkconvert.verify(source, out, tokens=256).changed_tensors
    (tmp_path / "recipe.yaml").write_text("tokens: 256\nseq_len: 64\nbatch_windows: 2\n")
    assert qkconvert.heal(out, tmp_path / "healed", recipe=tmp_path / "recipe.yaml").source == report.source
    trained.merge_and_unload().save_pretrained(tmp_path / "merged")
    found, expected = (qkconvert.inspect(m, tokenizer=source, tokens=256) for m in (adapter, tmp_path / "merged"))
    assert found.layers[1].peak_logit == pytest.approx(expected.layers[1].peak_logit, rel=1e-4)
    assert (tiny.contents(adapter), tiny.contents(source)) == before


def test_the_output_has_the_adapters_tokenizer_and_both_licences(trained, source, adapter, out):
    tiny.tokenizer(template="{{ messages[0].content }}").save_pretrained(adapter)
    for folder, licence in ((source, "llama3"), (adapter, "mit")):
        (folder / "LICENSE").write_text(licence)
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    (adapter / "optimizer.pt").write_bytes(b"")
    (adapter / "trainer_state.json").write_text('{"global_step": 5, "max_steps": 9}')
    assert "optimizer state belongs to the adapter" in assert_converts_to(trained, adapter, out).warnings[0]
    files = tiny.contents(out)
    assert files["chat_template.jinja"] == b"{{ messages[0].content }}"
    assert (files["LICENSE"], files["LICENSE.adapter"]) == (b"llama3", b"mit")
    assert b"license: llama3" in files["README.md"]
    assert not {SETTINGS, "optimizer.pt", "trainer_state.json"} & files.keys()


def test_a_config_beside_the_adapter_is_the_one_that_it_was_trained_with(source, adapter, out):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    trained = train(adapter, source, loading=rope)
    trained.config.save_pretrained(adapter)
    assert assert_converts_to(trained, adapter, out).source.config is None


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_at_the_adapters_new_eos(trained, source, adapter, out, has_generation_config):
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|pad|>"})
    tokenizer.save_pretrained(adapter)
    tiny.convert(adapter, out, init="ones", tokens=64)
    align_special_tokens(trained, tokenizer)  # what the Trainer does before the first step
    converted = tiny.load(out)
    assert converted.generation_config.eos_token_id == trained.generation_config.eos_token_id == [258, 1]
    assert converted.config.pad_token_id == converted.generation_config.pad_token_id == 259
    result = qkconvert.verify(adapter, out, tokens=64)
    assert (result.changed_settings, result.changed_tensors) == ([], [])


@pytest.mark.parametrize("subfolder", ["lora_adapter", "checkpoint-6"])
def test_an_adapter_inside_its_base_is_passed_as_the_message_says(source, out, refused, subfolder):
    trained = train(source / subfolder, source)
    assert f"pass {source}/{subfolder}, with base_model_name_or_path" in refused(source, "--out", out)
    assert_converts_to(trained, source / subfolder, out)


def test_a_runs_earlier_checkpoints_are_no_part_of_its_result(trained, source, adapter, tmp_path, out):
    merged = shutil.copytree(source, tmp_path / "merged")
    for run in (adapter, merged):
        train(run / "checkpoint-6", source)
        assert tiny.convert(run, out, dry_run=True).warnings == []


def test_an_untrained_adapter_is_refused_although_it_saves_whole_modules(source, adapter, out, refused):
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=list(ENDS), use_dora=True)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), lora).save_pretrained(adapter)
    assert "changes nothing in its base" in refused(adapter, "--out", out)
    tiny.edit_tensors(adapter, lambda stored: [t.mul_(2) for name, t in stored.items() if "lm_head" in name])
    assert tiny.convert(adapter, out, dry_run=True).warnings == []


def test_neither_folder_may_be_the_output(trained, source, adapter, refused):
    before = tiny.contents(adapter), tiny.contents(source)
    for out in (adapter, source, source / "inside"):
        assert str(out) in refused(adapter, "--out", out, "--overwrite")
    assert (tiny.contents(adapter), tiny.contents(source)) == before


@pytest.mark.parametrize("changed", ["scale", "adapter", "base"])
def test_a_stopped_run_does_not_carry_on_with_another_merge(source, adapter, out, monkeypatch, changed):
    train(adapter, source, target_modules=["v_proj"])  # which leaves the digest of q and k alone
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr("qkconvert.output.writer.write_shards", interrupt)
        tiny.convert(adapter, out, tokens=64)
    if changed == "scale":
        tiny.edit_json(adapter / SETTINGS, lora_alpha=40)
    else:
        folder = adapter if changed == "adapter" else source
        tiny.edit_tensors(folder, lambda stored: [t.mul_(2) for name, t in stored.items() if "v_proj" in name])
    for folder in (out, out.with_name("fresh")):
        tiny.convert(adapter, folder, tokens=64)
    torch.testing.assert_close(tiny.tensors(out), tiny.tensors(out.with_name("fresh")), rtol=0, atol=0)


def interrupt(*arguments):
    raise KeyboardInterrupt


def with_settings(**changes):
    return lambda folder: tiny.edit_json(folder / SETTINGS, **changes)


def with_tensors(edit):
    return lambda folder: tiny.edit_tensors(folder, edit)


FAULTS = {
    "sets peft_type to IA3": with_settings(peft_type="IA3"),
    "No weights can stand for": with_settings(peft_type="PREFIX_TUNING"),
    "sets task_type to QUESTION_ANS": with_settings(task_type="QUESTION_ANS"),
    "sets target_parameters": with_settings(target_parameters=["mlp.experts.down_proj"]),
    "sets layer_replication": with_settings(layer_replication=[[0, 2], [1, 2]]),
    "sets trainable_token_indices": with_settings(trainable_token_indices=[3]),
    "sets use_next_years_lora": with_settings(use_next_years_lora=True),
    "sets init_lora_weights to pissa": with_settings(init_lora_weights="pissa"),
    "alpha_pattern in adapter_config.json": with_settings(alpha_pattern={"(": 2}),
    "has shape [4, 32], not [8, 32]": with_settings(r=8),
    "other tensors for model.layers.0.self_attn.q_proj": with_settings(use_dora=True),
    "lacks lm_head.weight": with_settings(modules_to_save=["lm_head"]),
    "other tensors for model.layers.1.self_attn.q_proj": with_tensors(lambda s: s.pop(f"{Q}.lora_B.weight")),
    "q_proj.lora_E, which has no place": with_tensors(lambda s: s.update({f"{Q}.lora_E": torch.ones(4)})),
    "without being gathered": with_tensors(lambda s: s.update({name: torch.empty(0) for name in s})),
    "lora_alpha of 0": with_settings(lora_alpha=0),
    "changes nothing in its base": with_tensors(lambda s: [t.zero_() for name, t in s.items() if "lora_B" in name]),
    "holds non_lora_trainables.bin": lambda folder: torch.save({}, folder / "non_lora_trainables.bin"),
    "a LoRA adapter in second/": lambda folder: shutil.copytree(folder, folder / "second"),
    "holds no tensors": with_tensors(dict.clear),
    "save_embedding_layers=True": with_tensors(
        lambda s: s.update({"base_model.model.model.embed_tokens.weight": torch.ones(272, 32)})
    ),
    "names no base model": with_settings(base_model_name_or_path=None),
    "no such folder": with_settings(base_model_name_or_path="llama-3-8b"),
    "holds an adapter too": lambda folder: with_settings(base_model_name_or_path=str(folder))(folder),
    f"but no {WEIGHTS}": lambda folder: (folder / WEIGHTS).unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_would_not_merge_exactly_is_refused_by_name(trained, adapter, out, refused, message):
    FAULTS[message](adapter)
    assert message in refused(adapter, "--out", out)


def test_a_lost_or_quantized_base_is_replaced_as_the_message_says(trained, source, adapter, out, refused):
    moved = source.rename(source.with_name("moved"))
    assert f"Set base_model_name_or_path in {SETTINGS}" in refused(adapter, "--out", out)
    shutil.copytree(moved, source)
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    tiny.edit_tensors(source, lambda stored: stored.update({"lm_head.weight.absmax": torch.ones(1)}))
    assert "hub id of the unquantized model" in refused(adapter, "--out", out)
    tiny.edit_json(adapter / SETTINGS, base_model_name_or_path=str(moved))
    assert_converts_to(trained, adapter, out)


@pytest.mark.parametrize("is_merged", [True, False])
def test_whole_weights_beside_an_adapter_are_parted_as_the_message_says(
    trained, source, adapter, out, refused, is_merged
):
    if is_merged:
        (trained := trained.merge_and_unload()).save_pretrained(source)
    for file in (SETTINGS, WEIGHTS):
        shutil.copy(adapter / file, source)
    assert "apply the adapter twice" in refused(source, "--out", out)
    for file in (SETTINGS, WEIGHTS):
        (source / file).replace(adapter / file)
    assert_converts_to(trained, source if is_merged else adapter, out)


def test_an_adapter_of_a_converted_model_is_only_measured_or_cooled(converted_of, source, adapter, out, refused):
    trained = train(adapter, converted_of())
    assert "already has QK-norm" in refused(adapter, "--out", out)
    assert "is a PEFT adapter, not a converted model" in refused("heal", adapter, "--teacher", source, "--out", out)
    tiny.convert(adapter, out, max_logit=1e4, tokens=64)
    assert tiny.kl(trained, tiny.load(out)) < 1e-6
