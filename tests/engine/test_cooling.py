"""--max-logit: only the heads whose logits have exploded are cooled, and everything later measures against that."""

import functools
import json
import shutil

import pytest
import resuming
import tiny
import torch

import qkconvert
from qkconvert.engine.cap_sweep import lowest_free_cap
from qkconvert.results.inspection import CapCost

CAP, HOT = 30, {"q": [1], "k": [2, 3]}


def heat(folder, side, times=300):
    """Layer 1's second query head, or its second key head, which the last two query heads share."""
    tiny.edit_tensors(folder, lambda stored: stored[f"model.layers.1.self_attn.{side}_proj.weight"][16:32].mul_(times))
    return folder


@pytest.fixture(scope="module")
def diverged_of(source_of, tmp_path_factory):
    return functools.cache(
        lambda side="q": heat(shutil.copytree(source_of(), tmp_path_factory.mktemp("diverged") / "model"), side)
    )


@pytest.fixture(scope="module")
def rescued(diverged_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("rescued") / "out"
    return out, tiny.convert(diverged_of(), out, max_logit=CAP)


@torch.no_grad()
def cooled_by_hand(folder, cooling):
    model = tiny.load(folder)
    for index, layer in cooling.layers.items():
        for head, factor in layer.heads.items():
            model.model.layers[index].self_attn.q_proj.weight[16 * head : 16 * (head + 1)] *= factor
    return model


@torch.no_grad()
def ceilings(model):
    """Of the stock norm, by the formula."""
    gains = [(x.self_attn.q_norm.weight, x.self_attn.k_norm.weight) for x in model.model.layers]
    return [(q.abs().view(2, -1).amax(0) * k.abs().view(2, -1).amax(0)).max().item() * 16**0.5 for q, k in gains]


def on_text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny.TEXTS[0])
    return {"data": tmp_path / "text.txt", "tokens": 96}


@pytest.mark.parametrize("side", HOT)
@pytest.mark.parametrize("style", tiny.STYLES)
def test_only_the_hot_heads_are_cooled_and_no_ceiling_passes_the_cap(diverged_of, out, style, side):
    cap = CAP * (3 if style == "full-width" else 1)
    report = tiny.convert(diverged_of(side), out, style=style, max_logit=cap)
    assert {index: list(layer.heads) for index, layer in report.cooling.layers.items()} == {1: HOT[side]}
    assert 0.6 * cap < max(layer.ceiling for layer in qkconvert.inspect(out, tokens=64).layers) <= cap
    assert report.cooling.peak_before > 10 * cap


@pytest.mark.parametrize("family", ["qwen2_moe", "phi4-mini", "granite"])
def test_a_cap_holds_in_other_classes(source_of, out, family):
    report = tiny.convert(source_of(family), out, max_logit=2)
    assert report.cooling.layers
    assert max(max(layer.peak_logit) for layer in qkconvert.inspect(out, tokens=256).layers) < report.ceiling <= 2
    assert report.passed


@pytest.mark.parametrize("style", tiny.STYLES)
def test_by_default_only_the_exploded_heads_of_a_plain_model_are_cooled(diverged_of, out, style):
    report = tiny.convert(diverged_of("k"), out, style=style)
    assert {index: list(layer.heads) for index, layer in report.cooling.layers.items()} == {1: HOT["k"]}
    found = qkconvert.inspect(out, tokens=256).layers
    assert max(max(layer.peak_logit) for layer in found) < 250 < report.cooling.peak_before / 2
    assert max(layer.ceiling for layer in found) <= report.cooling.max_logit
    assert style == "full-width" or report.cooling.max_logit == 200


def test_by_default_an_exploded_training_checkpoint_is_cooled_as_auto_does(diverged_of, tmp_path):
    checkpoint = shutil.copytree(diverged_of(), tmp_path / "checkpoint")
    model = tiny.load(checkpoint)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    resuming.step(model, optimizer)
    torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
    caps = {tiny.convert(checkpoint, tmp_path / str(cap), max_logit=cap).cooling.max_logit for cap in (None, "auto")}
    assert len(caps) == 1 and caps != {200}
    torch.testing.assert_close(tiny.tensors(tmp_path / "None"), tiny.tensors(tmp_path / "auto"), rtol=0, atol=0)


def test_none_keeps_exploded_logits_and_a_healthy_model_needs_no_flag(diverged_of, converted_of, out, cli):
    cli(diverged_of(), "--out", out, "--tokens", 512, "--max-logit", "none")
    assert max(ceilings(tiny.load(out))) > 500
    torch.testing.assert_close(*(tiny.tensors(converted_of(max_logit=cap)) for cap in (None, "none")), rtol=0, atol=0)
    assert not hasattr(tiny.load(converted_of()).config, "qk_norm_cooling")


def test_inspect_recommends_the_cap_of_auto_but_only_for_a_model_in_trouble(diverged_of, source_of, out, cli):
    chosen = tiny.convert(diverged_of(), out, max_logit="auto").cooling.max_logit
    assert f"--max-logit {chosen:g}" in next(x for x in cli("inspect", diverged_of())[1].splitlines() if "recomm" in x)
    assert "recommended" not in cli("inspect", source_of())[1]


@pytest.mark.parametrize(
    ("losses", "built_in", "expected"),
    [
        ((3.0, 3.0, 3.005, 3.009, 3.02), None, 50),  # the lowest within 0.01 of the best
        ((3.5, 3.2, 3.0, 3.005, 3.1), None, 50),  # the best may be a cap
        ((3.0, 3.2, 3.1, 3.3, 3.4), None, 100),  # none is free
        ((3.0, 3.0, 3.0, 3.0, 3.0), (4.0, 4.0, 4.01, 4.2, 5.0), 100),  # narrow data doesn't feel the damage
    ],
)
def test_which_cap_auto_takes(losses, built_in, expected):
    rows = zip((None, 200, 100, 50, 20), losses, built_in or [None] * 5, strict=True)
    assert lowest_free_cap([CapCost(cap=c, heads=0, loss=a, built_in_loss=b) for c, a, b in rows]) == expected


def test_a_broken_head_is_named_under_auto(source, out, refused):
    tiny.edit_tensors(source, lambda stored: stored["lm_head.weight"][3].fill_(torch.nan))
    assert "head holds NaN" in refused(source, "--out", out, "--tokens", 256, "--max-logit", "auto")


def test_a_cap_that_does_not_bind_changes_nothing(source_of, converted_of, out):
    highest = max(ceilings(tiny.load(converted_of())))
    assert tiny.convert(source_of(), out, max_logit=1.001 * highest).cooling.layers == {}
    assert (out / "model.safetensors").read_bytes() == (converted_of() / "model.safetensors").read_bytes()


def test_the_two_changes_are_reported_apart(diverged_of, rescued, tmp_path):
    (out, report), ids = rescued, tiny.IDS[:1]
    diverged, cooled, converted = (
        tiny.load(diverged_of()),
        cooled_by_hand(diverged_of(), report.cooling),
        tiny.load(out),
    )
    result = qkconvert.verify(diverged_of(), out, **on_text(tmp_path))
    assert max(ceilings(converted)) <= CAP
    assert result.passed
    assert result.kl == pytest.approx(tiny.kl(cooled, converted, ids), rel=1e-2)
    assert result.cooling.change == pytest.approx(tiny.kl(diverged, cooled, ids), rel=1e-2)
    losses = [model(ids, labels=ids).loss.item() for model in (diverged, cooled)]
    assert [result.cooling.loss_before, result.cooling.loss_after] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("attention_share", [0, 1])
def test_healing_does_not_bring_exploded_logits_back(diverged_of, tmp_path, out, attention_share):
    cooling = tiny.convert(diverged_of(), tmp_path / "rms", init="rms", max_logit=4).cooling
    recipe = f"tokens: 2048\nseq_len: 64\nrank: 4\nattention_share: {attention_share}\ngenerated_share: 0"
    (tmp_path / "recipe.yaml").write_text(recipe)
    report = qkconvert.heal(tmp_path / "rms", out, recipe=tmp_path / "recipe.yaml")
    cooled = cooled_by_hand(diverged_of(), cooling)
    assert report.kl == pytest.approx(min(report.healing[0].kl_by_step.values()), rel=0.05)
    assert tiny.kl(cooled, tiny.load(out)) < tiny.kl(cooled, tiny.load(tmp_path / "rms"))
    assert max(ceilings(tiny.load(out))) <= 4


def test_a_constant_offset_is_no_explosion(tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e8})

    def offset(stored):
        stored["model.layers.0.self_attn.k_proj.weight"][7::8] *= 0.02
        stored["model.layers.0.self_attn.k_proj.bias"][7::8] = 170
        stored["model.layers.0.self_attn.q_proj.bias"][7::8] = 45

    tiny.edit_tensors(source, offset)
    cooling = tiny.convert(source, out, max_logit=100).cooling
    assert (cooling.layers, cooling.peak_before > 1000) == ({}, True)


@pytest.mark.parametrize("style", tiny.STYLES)
def test_a_model_whose_gains_have_grown_is_cooled_again(converted_of, tmp_path, out, style):
    grown = shutil.copytree(converted_of(style=style), tmp_path / "grown")
    name = "model.layers.1.self_attn.q_norm." + ("temperature" if style == "cosine" else "weight")
    tiny.edit_tensors(grown, lambda stored: stored[name].view(-1)[3].mul_(500))
    cap = 1.01 * json.loads((grown / "qkconvert.json").read_text())["layers"][0]["ceiling"] * 3
    report = tiny.convert(grown, out, max_logit=cap)
    assert (list(report.cooling.layers), type(tiny.load(out))) == ([1], type(tiny.load(grown)))
    assert max(layer.ceiling for layer in qkconvert.inspect(out, tokens=64).layers) <= cap
    assert report.kl < 1e-6
    assert qkconvert.verify(grown, out, tokens=64).passed


def test_cooling_a_faithful_conversion_spares_its_calm_heads(diverged_of, rescued, tmp_path, out):
    tiny.convert(diverged_of(), tmp_path / "faithful", max_logit="none")
    report = tiny.convert(tmp_path / "faithful", out, max_logit=CAP)
    assert {index: list(layer.heads) for index, layer in report.cooling.layers.items()} == {1: HOT["q"]}
    assert max(ceilings(tiny.load(out))) <= CAP
    diverged = tiny.load(diverged_of())
    assert tiny.kl(diverged, tiny.load(out)) < 1.5 * tiny.kl(diverged, tiny.load(rescued[0]))
    assert all(ballast["q_channels"] for ballast in tiny.load(out).config.qk_norm_ballast)


def test_patch_cools_too_and_its_config_keeps_the_record(diverged_of, rescued, out):
    model = tiny.load(diverged_of())
    qkconvert.patch(model, tiny.tokenizer(), max_logit=CAP, tokens=tiny.TOKENS)
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(rescued[0])))
    for saved in (model, tiny.tokenizer()):
        saved.save_pretrained(out)
    assert qkconvert.verify(diverged_of(), out, tokens=64).cooling.layers == rescued[1].cooling.layers


def test_a_checkpoint_without_a_config_or_a_tokenizer_borrows_them(source, source_of, out, refused, cli):
    for file in source.glob("*.json"):
        file.unlink()
    assert "--config" in refused(source, "--out", out)
    assert "--tokenizer" in refused(source, "--out", out, "--config", source_of())
    fallbacks = ("--config", source_of() / "config.json", "--tokenizer", source_of())
    assert cli(source, "--out", out, "--tokens", 256, *fallbacks)[0] == 0
    assert (out / "tokenizer.json").read_bytes() == (source_of() / "tokenizer.json").read_bytes()
    assert qkconvert.verify(source, out, tokens=64).passed


def test_inspect_follows_a_run_in_the_order_of_its_steps(source_of, tmp_path):
    run = [heat(shutil.copytree(source_of(), tmp_path / f"checkpoint-{n}"), "q", n) for n in (1000, 200, 50)]
    found = qkconvert.inspect(run, tmp_path / "run.html", tokens=64)
    peaks = [moment.peak_logit[1][1] for moment in found.history]
    assert [moment.step for moment in found.history] == [50, 200, 1000]
    assert peaks == pytest.approx([peaks[0], 4 * peaks[0], 20 * peaks[0]], rel=1e-3)
    assert (tmp_path / "run.html").read_text().count("at the end</title>") == 2 * 4
