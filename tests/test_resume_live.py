"""`patch` with an optimizer, and the moments against the converted model's true gradients."""

import copy

import accelerate
import pytest
import resuming
import tiny
import torch
from torch.optim import AdamW

import qkconvert
from qkconvert.verbs import live


def patch(model, optimizer, **options):
    return qkconvert.patch(model, tiny.tokenizer(), optimizer=optimizer, **{"tokens": tiny.TOKENS} | options)


def measuring(model):
    """Without moving the model, its moments become the mean gradient and the mean square of a few batches."""
    optimizer = AdamW(model.parameters(), lr=0, betas=(0.999, 0.999))
    for ids in tiny.IDS.view(-1, 1, 24):
        resuming.step(model, optimizer, ids)
    return optimizer


def carried_and_true(model, **options):
    optimizer = measuring(model)
    patch(model, optimizer, **options)
    return resuming.moments(model, optimizer), resuming.moments(model, measuring(model))


def size_ratio(carried, true):
    return (carried["exp_avg_sq"].sum() / true["exp_avg_sq"].sum()).sqrt()


@torch.no_grad()
def without_norms(model):
    """The source again but for one channel, with q and k in their new form."""
    for layer, ballast in zip(model.model.layers, model.config.qk_norm_ballast, strict=True):
        attention = layer.self_attn
        attention.q_norm = attention.k_norm = torch.nn.Identity()
        for parameter in [*attention.q_proj.parameters(), *attention.k_proj.parameters()]:
            parameter.unflatten(0, (-1, attention.head_dim))[:, ballast["q_channels"]] = 0
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "mixtral", "granite", "phi3", "qwen2_moe"])
def test_moments_are_those_of_the_converted_model(family):
    model = tiny.model(family, tie_word_embeddings=False)
    carried, true = carried_and_true(model)
    assert carried.keys() == true.keys()
    for name in true:
        assert 0.3 < size_ratio(carried[name], true[name]) < (50 if "_norm." in name else 4), name
    for name, state in resuming.moments(model, measuring(without_norms(model))).items():
        has_direction = carried[name]["exp_avg"] != 0
        mine, theirs = carried[name]["exp_avg"][has_direction], state["exp_avg"][has_direction]
        assert (mine - theirs).norm() < 0.25 * theirs.norm(), name


def test_moments_follow_cooled_heads():
    model = tiny.model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 100
    carried, true = carried_and_true(model, max_logit=30, max_kl=100)
    for name in true:
        if "q_" in name or "k_" in name:
            assert 0.3 < size_ratio(carried[name], true[name]) < 50, name


@pytest.mark.parametrize(("family", "style"), [*(("llama", style) for style in tiny.STYLES), ("qwen2", "qwen3")])
def test_the_loop_goes_on_and_a_restart_loads_its_state(family, style, tmp_path):
    model = tiny.model(family)
    optimizer = AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    resuming.step(model, optimizer)
    scheduler.step()
    before = resuming.moments(model, optimizer)
    patch(model, optimizer, style=style, max_kl=100)
    resuming.assert_carried(before, resuming.moments(model, optimizer))
    old = copy.deepcopy(model.state_dict())
    resuming.step(model, optimizer)
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [2.5e-4]
    for name, new in model.state_dict().items():
        assert torch.equal(new, old[name]) == name.endswith("o_proj.bias"), name
    assert {state["step"].item() for state in optimizer.state.values()} == {2}

    model.save_pretrained(tmp_path)
    restarted = tiny.load(tmp_path)
    again = AdamW(restarted.parameters())
    again.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(resuming.moments(restarted, again), resuming.moments(model, optimizer))


@pytest.mark.parametrize("wrapped", [False, True])
def test_only_the_gains_are_spared_decay(wrapped):
    model, head = tiny.model(), torch.nn.Parameter(torch.ones(3))
    optimizer = AdamW([*model.parameters(), head], lr=0.1, weight_decay=1)
    optimizer = accelerate.Accelerator(cpu=True).prepare(optimizer) if wrapped else optimizer
    patch(model, optimizer, init="rms", max_kl=100)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, [*model.parameters(), head]))
    old = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, new in model.state_dict().items():
        torch.testing.assert_close(new, old[name] * (1 if "_norm." in name else 0.9))


def test_groups_of_the_scripts_own_keep_their_order():
    model = tiny.model()
    model.model.embed_tokens.requires_grad_(False), model.model.norm.requires_grad_(False)
    layers = [list(layer.parameters()) for layer in model.model.layers]
    optimizer = AdamW([{"params": layers[1] + layers[0]}, {"params": [model.lm_head.weight], "weight_decay": 0}])
    patch(model, optimizer, init="rms", max_kl=100)
    expected = [*model.model.layers[1].parameters(), *model.model.layers[0].parameters(), model.lm_head.weight]
    assert [id(p) for group in optimizer.param_groups for p in group["params"]] == list(map(id, expected))


def test_a_model_that_is_cooled_again_keeps_its_state(converted_of):
    model = tiny.load(converted_of())
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight *= 30
    optimizer = measuring(model)
    before = resuming.moments(model, optimizer)
    patch(model, optimizer, max_logit=30, max_kl=100)
    for name, state in resuming.moments(model, optimizer).items():
        assert torch.equal(state["exp_avg_sq"], before[name]["exp_avg_sq"]) == ("q_norm" not in name), name


def test_fresh_norms_start_q_and_k_over():
    model = tiny.model()
    optimizer = measuring(model)
    patch(model, optimizer, init="ones", max_kl=100)
    for name, state in resuming.moments(model, optimizer).items():
        assert [bool(value.any()) for value in state.values()] == [".q_" not in name and ".k_" not in name] * 3, name


def test_a_failure_leaves_the_optimizer_as_it_was(monkeypatch):
    model = tiny.model()
    optimizer = measuring(model)
    before = copy.deepcopy(optimizer.state_dict())
    monkeypatch.setattr(live, "_prove_norms_run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        patch(model, optimizer)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: AdamW(model.model.layers.parameters()), "embed_tokens.weight is trainable, but in no optimizer"),
        (lambda model: [AdamW(model.parameters()), AdamW([model.lm_head.weight])], "in more than one"),
        (lambda model: AdamW(tiny.model().parameters()), "none of this model's parameters"),
        (lambda model: "adamw", "not str"),
    ],
)
def test_other_optimizers_are_refused(make, cause):
    model = tiny.model()
    with pytest.raises(qkconvert.InputError, match=cause):
        patch(model, make(model))
    assert model.config.model_type == "llama"
