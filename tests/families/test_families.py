"""Every family and every kind of model, against transformers' plain forward."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
import transformers

import qkconvert
from qkconvert.checkpoint.checkpoint import open_checkpoint
from qkconvert.data.windows import Window
from qkconvert.engine import attention, stores
from qkconvert.engine.model import Model
from qkconvert.engine.walk import Walk
from qkconvert.families import targets
from qkconvert.families.table import SOURCES

TASKS = {"ForSequenceClassification": "score_shift", "ForTokenClassification": "score_shift", "": "cosine"}
OWN_CLASS = ("granite", "qwen2_moe")
ONLY_MEASURED = {
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": {},
    "qwen3": {},
    "phi": {},
}


@torch.no_grad()
def streamed(folder, scratch):
    checkpoint = open_checkpoint(folder, "any")
    walk = Walk("", Model(checkpoint.architecture, checkpoint.tensors, torch.device("cpu")), scratch, visible=False)
    activations = walk.add_activations("text", [Window(ids, "text") for ids in tiny.IDS])
    walk.run(activations.advance)
    return torch.stack([torch.cat(list(walk.model.unembed(hidden)), 1) for hidden in activations.states()])


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=1e-4)


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr("qkconvert.lazy.BLOCK_ROWS", 50)
    monkeypatch.setattr(attention, "_QUERIES_PER_CHUNK", 40)
    monkeypatch.setattr(stores, "_BESIDE_A_LAYER", 0)


@pytest.mark.parametrize("family", tiny.ALL_FAMILIES)
def test_the_walk_gives_what_from_pretrained_does(source_of, converted_of, tmp_path, request, family):
    folders = source_of(family), converted_of(family)
    request.getfixturevalue("in_pieces")  # only now: other tests share that conversion, and pieces round otherwise
    for folder in folders:
        close(streamed(folder, tmp_path), tiny.logits(tiny.load(folder)))


@pytest.mark.parametrize("family", ONLY_MEASURED)
def test_any_decoder_is_walked_and_inspected(tmp_path, in_pieces, family):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny.config(family, **ONLY_MEASURED[family]), attn_implementation="eager"
    )
    for saved in (model.eval(), tiny.tokenizer()):
        saved.save_pretrained(tmp_path / "model")
    close(streamed(tmp_path / "model", tmp_path), tiny.logits(model))
    for layer in qkconvert.inspect(tmp_path / "model", tokens=256).layers:
        assert layer.ceiling is None if family in ("gemma2", "phi") else max(layer.peak_logit) < layer.ceiling < 100


@pytest.mark.parametrize("family", tiny.RELATIVES)
def test_without_its_norms_a_relative_is_its_source(source_of, converted_of, family):
    converted = tiny.load(converted_of(family, init="ones"))
    assert type(converted).__module__.startswith("qkconvert." if family in OWN_CLASS else "transformers.")
    close(tiny.logits(tiny.without_norms(converted)), tiny.logits(tiny.load(source_of(family))))


@pytest.mark.parametrize("family", tiny.RELATIVES)
def test_ballast_keeps_a_relatives_outputs_with_a_real_norm(source_of, converted_of, family):
    source, folder = tiny.load(source_of(family)), converted_of(family, headroom=5)
    assert tiny.kl(source, tiny.load(folder)) < tiny.kl(source, tiny.load(converted_of(family, init="rms"))) / 4
    result = qkconvert.verify(source_of(family), folder, tokens=256)
    assert result.is_conversion
    assert result.failures() == []


def test_a_tied_granite_with_biases(tmp_path, out):
    source = tiny.save(tmp_path / "source", "granite", tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    tiny.convert(source, out, init="ones")
    close(tiny.logits(tiny.without_norms(tiny.load(out))), tiny.logits(tiny.load(source)))


def test_the_self_check_sees_a_translation_that_is_wrong(source_of, out, monkeypatch):
    forgetful = replace(SOURCES["granite"], target=lambda config: targets.ours(config, "attention_multiplier"))
    monkeypatch.setitem(SOURCES, "granite", forgetful)
    assert not tiny.convert(source_of("granite"), out).passed


@torch.no_grad()
def returned(model):
    output = model(tiny.IDS[:1])
    return output.logits if "logits" in output else output.last_hidden_state


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("family", "style"), [("llama", "qwen3"), ("qwen2_moe", "qwen3"), ("mixtral", "per-head")])
def test_a_task_head_stays_one(tmp_path, out, family, style, task):
    auto, labels = getattr(transformers, f"AutoModel{task}"), {"id2label": {0: "bad", 1: "fair", 2: "good"}}
    source = tiny.save(tmp_path / "source", family, auto=auto, tie_word_embeddings=True, **labels)
    report = tiny.convert(source, out, style=style, init="ones")
    before, after = tiny.load(source, auto), tiny.load(out, auto)
    assert after.config.architectures == [type(after).__name__]
    assert (after.config.id2label, report.kl) == (labels["id2label"], None)

    qkconvert.patch(patched := tiny.load(source, auto), tiny.tokenizer(), style=style, init="ones", tokens=256)
    assert torch.equal(returned(patched), returned(after))
    close(returned(tiny.without_norms(after)), returned(before))


@pytest.mark.parametrize("task", TASKS)
def test_the_self_check_compares_what_the_model_returns(tmp_path, out, cli, refused, task):
    auto = getattr(transformers, f"AutoModel{task}")
    source, text = tiny.save(tmp_path / "source", auto=auto), tiny.TEXTS[0]
    (tmp_path / "text.txt").write_text(text)
    tiny.convert(source, out, init="rms")
    _, stdout, _ = cli("verify", source, out, "--data", tmp_path / "text.txt", "--tokens", 64, "--json")

    with torch.no_grad():
        models, ids = [tiny.load(folder, auto) for folder in (source, out)], tiny.IDS[:1, :64]
        prefixes = [ids[:, : i + 1] for i in range(64)] if task == "ForSequenceClassification" else [ids]
        a, b = (torch.cat([m(prefix)[0].flatten(0, -2) for prefix in prefixes]) for m in models)
    pooled = torch.cosine_similarity(a.cumsum(0), b.cumsum(0)).minimum(torch.cosine_similarity(a, b))
    expected = (a - b).square().mean(1).sqrt().mean() / a.var(0).mean().sqrt() if task else pooled.mean()
    assert json.loads(stdout)["fidelity"][TASKS[task]] == pytest.approx(expected.item(), rel=1e-3)
    assert cli("verify", source, out, "--max-kl", 1e-6, "--tokens", 64)[0] == 3
    assert "next-token" in refused("heal", out, "--out", tmp_path / "healed")


def test_an_embedder_keeps_its_pipeline_and_a_reward_model_its_value_head(tmp_path, out):
    source = tiny.save(tmp_path / "source", auto=transformers.AutoModel)
    parts = ("modules.json", "sentence_bert_config.json", "2_Dense/model.safetensors", "value_head.safetensors")
    (source / "2_Dense").mkdir()
    for part in parts:
        (source / part).write_text(part)
    tiny.convert(source, out)
    assert [(out / part).read_text() for part in parts] == list(parts)
    assert "pipeline_tag: feature-extraction" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "llama4", "text_config": {"model_type": "llama4_text"}}, "Llama 4's chunked attention"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "its class, LlamaForQuestionAnswering,"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "its class, LlamaBidirectionalModel,"),
    ],
)
def test_what_has_no_exact_target_is_refused_with_the_reason(source, out, refused, changes, reason):
    tiny.edit_json(source / "config.json", **changes)
    assert reason in refused(source, "--out", out)


def test_a_task_that_the_one_target_lacks_is_refused(tmp_path, out, refused):
    tiny.needs("transformers", "5.6", "there is no HYV3")
    source = tiny.save(tmp_path / "source", mlp_bias=True, auto=transformers.AutoModelForSequenceClassification)
    assert "hy_v3, has no AutoModelForSeq" in refused(source, "--out", out)


def test_another_style_needs_qwen3(source_of, out, refused):
    assert "Leave out --style" in refused(source_of("qwen2_moe"), "--out", out, "--style", "cosine")
