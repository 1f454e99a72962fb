"""`--bias` gives a model without attention biases the fit of one that has them."""

import peft
import pytest
import resuming
import tiny
import torch
from torch.optim import AdamW

import qkconvert


@pytest.mark.parametrize("style", ["qwen3", "per-head"])
def test_it_equals_converting_a_source_whose_biases_are_zero(source_of, converted_of, tmp_path, out, style):
    twin = tiny.load(source_of())
    twin.config.attention_bias = True
    for module in twin.model.layers.modules():
        if isinstance(module, torch.nn.Linear) and module.out_features != 48 and module.in_features != 48:
            module.bias = torch.nn.Parameter(torch.zeros(module.out_features))
    twin.save_pretrained(tmp_path / "twin")
    tiny.tokenizer().save_pretrained(tmp_path / "twin")
    tiny.convert(tmp_path / "twin", out, style=style)

    expected = {name: tensor for name, tensor in tiny.tensors(out).items() if not name.endswith("o_proj.bias")}
    torch.testing.assert_close(tiny.tensors(converted_of(style=style, bias=True)), expected, rtol=1e-3, atol=1e-4)


def test_it_helps_a_model_with_no_steady_hidden_unit(source, tmp_path):
    tiny.edit_tensors(source, lambda stored: [t[:, 0].zero_() for name, t in stored.items() if "embed" in name])
    tiny.edit_tensors(source, lambda stored: [t.fill_(1) for name, t in stored.items() if "norm" in name])
    kl = {}
    for bias in (False, True):
        tiny.convert(source, tmp_path / str(bias), bias=bias)
        kl[bias] = tiny.kl(tiny.load(source), tiny.load(tmp_path / str(bias)))
    assert kl[True] < kl[False] / 2


@pytest.mark.parametrize("family", ["llama", "mixtral", "granite", "phi3", "phi4-mini", "llama-mlp-bias"])
def test_files_and_patch_agree_and_verify_passes(source_of, converted_of, family):
    folder, patched = converted_of(family, bias=True), tiny.load(source_of(family))
    qkconvert.patch(patched, tiny.tokenizer(), tokens=tiny.TOKENS, bias=True)
    loaded = tiny.load(folder)
    assert loaded.model.layers[0].self_attn.k_proj.bias.any()
    assert tiny.kl(loaded, patched) < 1e-6
    assert tiny.kl(tiny.load(source_of(family)), loaded) < 0.05
    assert qkconvert.verify(source_of(family), folder, tokens=256).passed


def test_a_source_that_has_biases_is_converted_as_ever(converted_of):
    torch.testing.assert_close(*(tiny.tensors(converted_of("qwen2", bias=bias)) for bias in (True, False)))


def test_verify_names_a_value_bias_that_has_moved(source, out):
    tiny.convert(source, out, bias=True)
    name = "model.layers.1.self_attn.v_proj.bias"
    tiny.edit_tensors(out, lambda stored: stored[name].add_(1e-3))
    assert name in " ".join(qkconvert.verify(source, out, tokens=256).failures())


def test_the_plan_says_what_it_costs(source, out):
    assert tiny.convert(source, out, bias=True, dry_run=True).runtime_problems["mlx-lm"]


def test_it_heals(source_of, converted_of, out):
    report = qkconvert.heal(converted_of(bias=True), out, recipe="cpu-quick", tokens=8192)
    assert report.fidelity.kl < report.healing[0].kl_before
    assert qkconvert.verify(source_of(), out, tokens=256).passed
    assert changed_biases(converted_of(bias=True), out) == {"q_proj", "k_proj"}
    adapted = peft.PeftModel.from_pretrained(tiny.load(converted_of(bias=True)), out / "adapter")
    torch.testing.assert_close(tiny.logits(adapted), tiny.logits(tiny.load(out)), atol=1e-3, rtol=0)


def test_a_recipe_can_leave_the_biases_unhealed(converted_of, tmp_path, out):
    (tmp_path / "recipe.yaml").write_text("train_biases: false\ntokens: 2048")
    report = qkconvert.heal(converted_of("qwen2", init="rms"), out, recipe=tmp_path / "recipe.yaml")
    assert report.healing[0].kept_step
    assert not changed_biases(converted_of("qwen2", init="rms"), out)


def changed_biases(*folders):
    before, after = map(tiny.tensors, folders)
    return {name.split(".")[-2] for name in before if name.endswith(".bias") and not before[name].equal(after[name])}


def test_a_run_resumes(tmp_path):
    resuming.resume_and_compare(tiny.model(), tmp_path, convert=lambda *a, **o: tiny.convert(*a, bias=True, **o))


def test_a_live_optimizer_trains_the_new_biases():
    model = tiny.model()
    optimizer = AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    resuming.step(model, optimizer)
    qkconvert.patch(model, tiny.tokenizer(), tokens=tiny.TOKENS, bias=True, optimizer=optimizer)
    attention = model.model.layers[0].self_attn
    fitted = attention.k_proj.bias.detach().clone()
    resuming.step(model, optimizer)
    assert fitted.any()
    assert 0 < (attention.k_proj.bias - fitted).abs().max() < 2e-3
    assert not attention.o_proj.bias.any()


@pytest.mark.parametrize(
    ("family", "flags", "cause"), [("smollm3", (), "has no biases"), ("llama", ("--init", "rms"), "only the ballast")]
)
def test_it_is_refused_where_it_can_do_nothing(refused, source_of, out, family, flags, cause):
    assert cause in refused(source_of(family), "--out", out, "--bias", *flags)


def test_it_is_refused_for_a_model_that_has_its_norms(refused, converted_of, out):
    assert "Leave out --bias" in refused(converted_of(), "--out", out, "--bias", "--max-logit", 30)
