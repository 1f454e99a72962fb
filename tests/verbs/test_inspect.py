import json

import pytest
import tiny
import torch

import qkconvert


def test_entropy_is_that_of_transformers_attention(source_of, tmp_path):
    text = "".join(f"{i} squared is {i * i}. " for i in range(40))
    (tmp_path / "text.txt").write_text(text)
    found = qkconvert.inspect(source_of("ministral"), data=tmp_path / "text.txt", tokens=256)
    model = tiny.load(source_of("ministral"), attn_implementation="eager")
    attentions = model(torch.tensor([tiny.tokenizer()(text).input_ids[:256]]), output_attentions=True).attentions
    for layer, p in zip(found.layers, attentions, strict=True):
        assert layer.entropy == pytest.approx(torch.special.entr(p[0]).sum(-1).mean(-1).tolist(), rel=1e-3)


def test_an_offset_is_told_from_a_spread(tmp_path):
    source = tiny.save(
        tmp_path, "qwen2", num_hidden_layers=3, rope_parameters={"rope_type": "default", "rope_theta": 1e8}
    )

    def spoil(stored):
        stored["model.layers.0.self_attn.k_proj.weight"][7::8] = 0
        stored["model.layers.0.self_attn.k_proj.bias"][7::8] = 170
        stored["model.layers.0.self_attn.q_proj.bias"][7::8] = 45
        stored["model.layers.2.self_attn.q_proj.weight"] *= 300

    tiny.edit_tensors(source, spoil)
    found = qkconvert.inspect(source, tokens=512)
    assert [layer.finding for layer in found.layers] == ["offset", "fine", "spread"]
    assert found.verdict.startswith("Exploded: layer 2.")


def test_a_converted_model_stays_under_its_recorded_ceiling(converted_of, cli):
    code, stdout, _ = cli("inspect", converted_of(style="per-head"), "--json", "--tokens", 512)
    recorded = json.loads((converted_of(style="per-head") / "qkconvert.json").read_text())["layers"]
    assert code == 0
    for layer, record in zip(json.loads(stdout)["layers"], recorded, strict=True):
        assert max(layer["peak_logit"]) < layer["ceiling"] == record["ceiling"]


def test_the_page_is_self_contained_and_replaces_only_its_own_kind(source, tmp_path, refused):
    source, page = source.rename(tmp_path / "<script>"), tmp_path / "report.html"
    for _ in range(2):
        qkconvert.inspect(source, page, tokens=256)
    html = page.read_text()
    assert html.count("<rect") == 2 * 2 * 4  # two maps of layers by heads
    assert not any(mark in html for mark in ("<script", "src=", "href=", "http"))
    page.write_text("mine")
    assert "didn't write it" in refused("inspect", source, "--out", page)
    assert "inside the input" in refused("inspect", source, "--out", source / "config.json", "--overwrite")
