"""Qwen2's huge key biases: out of the ceiling, yet right at the far end of the context."""

import pytest
import tiny
import torch

import qkconvert

SIZES = {"head_dim": 32, "initializer_range": 0.125}
SLOWEST = slice(15, None, 16)  # both channels of each head's last RoPE pair


def with_offsets(folder, theta, context):
    rope = {"rope_type": "default", "rope_theta": theta}
    model = tiny.model("qwen2", rope_parameters=rope, max_position_embeddings=context, **SIZES)
    with torch.no_grad():
        for layer in model.model.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                projection.weight.view(-1, 16, 32)[:, 9:] *= 0.1  # as in a wide head, some slow pair is cheap
        attention = model.model.layers[0].self_attn
        attention.k_proj.weight[SLOWEST] *= 0.02
        attention.k_proj.bias[SLOWEST], attention.q_proj.bias[SLOWEST] = 170, 45
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def kl_over(context, source, out):
    """With the tokens evenly far apart, unlike the self-check's."""
    positions = torch.linspace(0, context - 1, tiny.IDS.shape[1]).long().expand_as(tiny.IDS)
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tiny.IDS)}
    a, b = (tiny.load(folder)(tiny.IDS, **inputs).logits.log_softmax(-1) for folder in (source, out))
    return (a.exp() * (a - b)).sum(-1).mean().item()


@pytest.mark.parametrize(("theta", "context"), [(1e5, 8192), (1e6, 32768), (1e9, 256)])
@pytest.mark.parametrize("style", ["qwen3", "per-head"])
def test_they_leave_the_ceiling_and_still_act_at_long_range(tmp_path, out, theta, context, style):
    source = with_offsets(tmp_path / "source", theta, context)
    report = tiny.convert(source, out, style=style)
    assert (report.passed, report.cooling) == (True, None)
    assert report.layers[0].ceiling < report.layers[0].source_peak / 20
    assert max(kl_over(96, source, out), kl_over(context, source, out)) < 0.004


def test_merely_removing_them_fails_the_self_check(tmp_path, out, monkeypatch):
    monkeypatch.setattr("qkconvert.fit.offsets._Term._error", lambda *_: 0)
    source = with_offsets(tmp_path / "source", 1e5, 8192)
    report = tiny.convert(source, out, max_kl=0.002)
    assert report.kl < 0.002 < kl_over(8192, source, out) / 2
    assert "at distances of up to 8,192" in report.failures()[0]
    assert not qkconvert.verify(source, out, tokens=256, max_kl=0.002).passed


def test_an_offset_that_turns_too_far_to_rebuild_stays(tmp_path, out):
    source = with_offsets(tmp_path / "source", 1e5, 2**18)
    report = tiny.convert(source, out, max_logit="none")
    assert report.layers[0].ceiling > report.layers[0].source_peak / 2
    assert kl_over(2**18, source, out) < 0.1
