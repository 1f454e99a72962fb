"""Each style is the norm that it claims to be, and works with the rest of the ecosystem."""

import functools
import json
import subprocess
import sys

import peft
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import FAMILIES, STYLES
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeRMSNorm
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import qkconvert
from qkconvert.modeling.modeling_qknorm import FullWidthNorm, PerHeadNorm

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("theirs", "offset"), [(Qwen3RMSNorm, 0), (Glm4MoeRMSNorm, 0), (Gemma3RMSNorm, 1)])
def test_per_head_equals_transformers_norms_given_the_same_gains(theirs, offset):
    gains, x = torch.randn(16), torch.randn(2, 5, 4, 16)
    ours, theirs = PerHeadNorm(4, 16, 1e-6, is_query=True), theirs(16, eps=1e-6)
    ours.load_state_dict({"weight": gains.repeat(4, 1), "temperature": torch.full((4,), 0.25)})
    theirs.load_state_dict({"weight": gains - offset})
    torch.testing.assert_close(ours(x), theirs(x))


def test_full_width_equals_olmo_2():
    ours, theirs, x = FullWidthNorm(4, 16, 1e-6, is_query=True), Olmo2RMSNorm(64, eps=1e-6), torch.randn(2, 5, 4, 16)
    theirs.weight.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x.flatten(2)).view_as(x))


@pytest.mark.parametrize("style", ["per-head", "cosine"])
@torch.no_grad()
def test_a_layer_equals_the_plain_formula(converted_of, style):
    layer, x = tiny.load(converted_of(style=style)).model.layers[0].self_attn, torch.randn(1, 9, 32)
    for parameter in (*layer.q_norm.parameters(), *layer.k_norm.parameters()):
        parameter.uniform_(0.2, 1)
    q, k, v = (proj(x)[0].view(9, -1, 16).transpose(0, 1) for proj in (layer.q_proj, layer.k_proj, layer.v_proj))
    if style == "cosine":
        q, k = (z / z.norm(dim=-1, keepdim=True) for z in (q, k))
    else:
        q, k = (
            z / z.square().mean(-1, keepdim=True).sqrt() * n.weight[:, None]
            for z, n in ((q, layer.q_norm), (k, layer.k_norm))
        )
    scores = q @ k.repeat_interleave(2, 0).mT * layer.q_norm.temperature[:, None, None]
    mixed = (scores + torch.full((9, 9), -torch.inf).triu(1)).softmax(-1) @ v.repeat_interleave(2, 0)
    no_rope = torch.ones(1, 9, 16), torch.zeros(1, 9, 16)
    close(layer(x, no_rope, None)[0][0], layer.o_proj(mixed.transpose(0, 1).flatten(1)))


@functools.cache
def patched_under_yarn(style):
    model = tiny.model(rope_parameters=YARN)
    return model, qkconvert.patch(model, tiny.tokenizer(), style=style, tokens=256)


@settings(max_examples=60)
@given(st.sampled_from(STYLES), st.integers(0, 999), st.integers(-6, 25), st.booleans())
@torch.no_grad()
def test_no_logit_passes_the_ceiling_whatever_q_and_k_are(style, seed, exponent, aligned):
    model, report = patched_under_yarn(style)
    attention, generator = model.model.layers[1].self_attn, torch.Generator().manual_seed(seed)
    q = torch.eye(64).view(1, 64, 4, 16) if aligned else torch.randn(1, 64, 4, 16, generator=generator)
    k = q.view(1, 64, 2, 2, 16).sum(3)
    q, k = (norm(z * 10.0**exponent).transpose(1, 2) for norm, z in ((attention.q_norm, q), (attention.k_norm, k)))
    q, k = apply_rotary_pos_emb(q, k, *model.model.rotary_emb(q, torch.arange(64)[None] + seed))
    peak = (q @ k.repeat_interleave(2, 1).mT).abs().max() * attention.scaling
    assert peak <= report.layers[1].ceiling
    assert not (aligned and 2 < exponent < 15) or peak > 0.999 * report.layers[1].ceiling  # and the bound is tight


@pytest.mark.parametrize("style", STYLES)
@torch.no_grad()
def test_values_are_never_normalized(converted_of, style):
    model, x = tiny.load(converted_of(style=style)).model, torch.randn(1, 9, 32)
    attention, rope = model.layers[0].self_attn, model.rotary_emb(x, torch.arange(9)[None])
    before = attention(x, rope, None)[0]
    attention.v_proj.weight *= 4
    close(attention(x, rope, None)[0], 4 * before)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", FAMILIES)
class TestEveryStyleAndFamily:
    @pytest.fixture(params=["converted", "patched"])
    def model(self, request, source_of, converted_of, family, style):
        if request.param == "converted":
            return tiny.load(converted_of(family, style))
        model = tiny.load(source_of(family))
        qkconvert.patch(model, tiny.tokenizer(), style=style, tokens=256)
        return model

    def test_it_generates_trains_merges_and_reloads(self, model, tmp_path):
        expected = tiny.logits(model)
        self.check_cached_generation_with_left_padding(model)
        model.set_attn_implementation("eager")
        close(tiny.logits(model), expected)
        self.check_gradient_checkpointing(model)

        lora = peft.get_peft_model(
            model.eval(), peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
        )
        adapted = tiny.logits(lora)
        assert not torch.allclose(adapted, expected, atol=1e-2)
        lora.merge_and_unload().save_pretrained(tmp_path)
        close(tiny.logits(tiny.load(tmp_path)), adapted)

    def test_it_compiles(self, converted_of, family, style):
        model = tiny.load(converted_of(family, style))
        torch.compiler.reset()
        is_one_graph = family != "mixtral" and torch.__version__ >= "2.9"  # as for the stock class
        close(tiny.logits(torch.compile(model, backend="eager", fullgraph=is_one_graph)), tiny.logits(model))

    @staticmethod
    def check_cached_generation_with_left_padding(model):
        ids, mask = tiny.IDS[:, :30], torch.ones(2, 30, dtype=torch.long)
        mask[1, :7] = 0
        options = {"max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 1, "do_sample": False}
        cached = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options)
        close(torch.stack(cached.logits)[:, 1], tiny.logits(model, cached.sequences[1:, 7:-1])[0, -4:])

    @staticmethod
    def check_gradient_checkpointing(model):
        gains = [parameter for name, parameter in model.named_parameters() if "q_norm" in name or "k_norm" in name]
        plain = torch.autograd.grad(model.train()(tiny.IDS, labels=tiny.IDS).loss, gains)
        model.gradient_checkpointing_enable()
        close(torch.autograd.grad(model(tiny.IDS, labels=tiny.IDS).loss, gains), plain)
        assert all(gradient.any() for gradient in plain)


def test_it_loads_without_qkconvert(converted_of, tmp_path):
    resaved = tiny.model("mixtral", rope_parameters=YARN)
    qkconvert.patch(resaved, tiny.tokenizer(), style="cosine", tokens=256)
    resaved.save_pretrained(tmp_path / "resaved")
    folders = [converted_of("llama", "per-head"), converted_of("mixtral", "full-width"), tmp_path / "resaved"]
    script = f"""
import sys, torch, transformers as t
sys.modules["qkconvert"] = None
for i, folder in enumerate(sys.argv[1:]):
    t.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
    model = t.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    torch.save(model(torch.tensor({tiny.IDS.tolist()})).logits, f"{{i}}.pt")
    model.save_pretrained(f"again{{i}}")
"""
    subprocess.run([sys.executable, "-c", script, *folders], cwd=tmp_path, check=True)
    for i, folder in enumerate(folders):
        close(torch.load(tmp_path / f"{i}.pt"), tiny.logits(tiny.load(folder)))
        close(torch.load(tmp_path / f"{i}.pt"), tiny.logits(tiny.load(tmp_path / f"again{i}")))
        assert (tmp_path / f"again{i}" / "modeling_qknorm.py").exists()


def test_a_custom_style_has_no_legacy_rope_keys_to_crash_its_tokenizer(tmp_path, out):
    tiny.convert(tiny.save(tmp_path / "source", rope_parameters=YARN), out, style="cosine")
    config = json.loads((out / "config.json").read_text())
    assert ("rope_scaling" in config, config["model_type"]) == (False, "qknorm")
    script = (
        "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)"
    )
    subprocess.run([sys.executable, "-c", script, out], check=True)


@pytest.mark.parametrize("task", ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_task_heads_keep_the_trunk(converted_of, family, task):
    folder = converted_of(family, "per-head")
    model = getattr(transformers, f"AutoModel{task}").from_pretrained(folder)
    close(model.base_model(tiny.IDS).last_hidden_state, tiny.load(folder).model(tiny.IDS).last_hidden_state)


def test_peft_has_default_targets_and_servers_are_not_misled(converted_of):
    model = tiny.load(converted_of(style="per-head"))
    norm = model.model.layers[0].self_attn.q_norm
    assert not type(norm).__name__.endswith("RMSNorm")
    assert not list(norm.normalize.parameters())
    assert not [pattern for pattern in model.config.base_model_tp_plan if "self_attn" in pattern]
    assert peft.get_peft_model(model, peft.LoraConfig()).peft_config["default"].target_modules == {"q_proj", "v_proj"}
