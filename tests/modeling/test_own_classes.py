"""Granite and Qwen2-MoE keep their own arithmetic, so that they train as their sources do."""

import subprocess
import sys

import pytest
import tiny
import torch

import qkconvert

STORED = tiny.STORED / "0.3.0"
FAMILIES = ["granite", "qwen2_moe"]


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    for _ in range(3):
        model(tiny.IDS, labels=tiny.IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_without_its_norms_it_trains_step_for_step_as_its_source(source_of, converted_of, family):
    source = trained(tiny.load(source_of(family)))
    converted = trained(tiny.without_norms(tiny.load(converted_of(family, init="ones"))))
    torch.testing.assert_close(tiny.logits(converted), tiny.logits(source))


@pytest.mark.parametrize("style", tiny.STYLES)
def test_granite_takes_every_style(source_of, converted_of, style):
    folder = converted_of("granite", style, headroom=5)
    source = tiny.load(source_of("granite"))
    assert tiny.kl(source, tiny.load(folder)) < tiny.kl(source, tiny.load(converted_of("granite", init="rms"))) / 4
    assert qkconvert.verify(source_of("granite"), folder, tokens=256).changed_settings == []


def test_the_fit_sees_granites_logits_at_their_true_scale(tmp_path):
    ceilings = []
    for multiplier in (1 / 4, 1 / 64):  # with q scaled to match, these are one model
        source = tiny.save(tmp_path / str(multiplier), "granite", attention_multiplier=multiplier)
        tiny.edit_tensors(source, lambda s, m=multiplier: [t.div_(4 * m) for name, t in s.items() if "q_proj" in name])
        report = tiny.convert(source, tmp_path / f"out-{multiplier}", max_logit=10)
        ceilings.append([*(layer.ceiling for layer in report.layers), report.kl])
    assert ceilings[1] == pytest.approx(ceilings[0], rel=0.01)


def test_qwen2_moe_keeps_a_sliding_window_and_can_gain_biases(tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen2_moe", use_sliding_window=True, sliding_window=24, qkv_bias=False)
    tiny.convert(source, out, bias=True)
    assert tiny.load(out).model.layers[0].self_attn.k_proj.bias.any()
    assert tiny.kl(tiny.load(source), tiny.load(out)) < 0.02
    assert qkconvert.verify(source, out, tokens=64).changed_settings == []


@pytest.mark.slow
@pytest.mark.parametrize(("family", "style"), [("granite", "cosine"), ("qwen2_moe", "qwen3")])
def test_it_loads_and_is_saved_again_without_qkconvert(converted_of, tmp_path, monkeypatch, family, style):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = converted_of(family, style)
    script = (
        "import sys, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)\n"
        "model.save_pretrained(sys.argv[2])\n"
        "assert 'qkconvert' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "saved"], check=True, cwd=tmp_path)
    assert torch.equal(tiny.logits(tiny.load(tmp_path / "saved")), tiny.logits(tiny.load(folder)))
    assert {file.name for file in (tmp_path / "saved").glob("*.py")} == {file.name for file in folder.glob("*.py")}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stock_form_that_an_earlier_release_wrote_verifies_and_heals(tmp_path, out, family):
    source, converted = STORED / family / "source", STORED / family / "converted"
    assert qkconvert.verify(source, converted, tokens=256).failures() == []
    (tmp_path / "recipe.yaml").write_text("tokens: 256\nseq_len: 64\nbatch_windows: 2\n")
    qkconvert.heal(converted, out, teacher=source, recipe=tmp_path / "recipe.yaml")
    assert type(tiny.load(out)) is type(tiny.load(converted))
    assert tiny.kl(tiny.load(source), tiny.load(out)) < 0.02


def test_noise_that_training_would_lose_is_refused_until_it_is_turned_off(tmp_path, source_of, out, refused):
    source = tiny.save(tmp_path / "source", "mixtral", router_jitter_noise=0.1)
    assert "router_jitter_noise, so training would continue without it" in refused(source, "--out", out)
    tiny.convert(source, out, config=source_of("mixtral"), init="ones", tokens=64)
    assert qkconvert.verify(source, out, config=source, tokens=64).changed_settings == []
