"""`patch` with an optimizer, and the moments against the converted model's true gradients."""

import copy

import accelerate
import optimizers
import pytest
import resuming
import tiny
import torch
from optimizers import Muon
from torch.optim import AdamW

import qkconvert
from qkconvert.live import swapping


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
        assert 0.3 < size_ratio(carried[name], true[name]) < 3, name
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
            assert 0.3 < size_ratio(carried[name], true[name]) < 3, name


def test_a_ballast_row_takes_no_longer_steps_than_the_others():
    """The count is high, so Adam corrects nothing: from a second moment of zero, a step is three times too long."""
    model = tiny.model()
    optimizer = AdamW(model.parameters(), lr=0, betas=(0.9, 0.9), weight_decay=0)
    for ids in tiny.IDS.view(-1, 1, 8):
        resuming.step(model, optimizer, ids)
    patch(model, optimizer)
    optimizer.param_groups[0] |= {"lr": 1e-5, "betas": (0.0, 0.9)}
    before = copy.deepcopy(model.state_dict())
    resuming.step(model, optimizer, ids)
    for layer, ballast in enumerate(model.config.qk_norm_ballast):
        for side in "qk":
            name, [channel] = f"model.layers.{layer}.self_attn.{side}_proj.weight", ballast[f"{side}_channels"]
            steps_HdD = (model.state_dict()[name] - before[name]).unflatten(0, (-1, 16)) / 1e-5
            assert 0 < steps_HdD[:, channel].square().mean().sqrt() < 1.2, name


def train(model, all_optimizers, steps):
    """On real text. Returns the mean squared gradient of each gain."""
    squares = {name: 0 for name, _ in model.named_parameters() if "_norm." in name}
    for step in steps:
        ids = optimizers.ROWS[torch.randint(len(optimizers.ROWS), [4], generator=torch.Generator().manual_seed(step))]
        model(ids, labels=ids, use_cache=False).loss.backward()
        for name in squares:
            squares[name] += model.get_parameter(name).grad.square().mean() / len(steps)
        for optimizer in all_optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return squares


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("with_muon", [False, True])
def test_the_gains_second_moment_is_what_is_then_measured(with_muon, seed, tmp_path):
    """All moments come from weights that have stopped moving, as the gradients of so short a run drift widely."""
    model = optimizers.model(seed=seed)
    adam = AdamW(optimizers.not_matrices(model) if with_muon else model.parameters(), 3e-3, betas=(0.9, 0.95))
    both = [Muon(optimizers.matrices(model), lr=3e-3), adam] if with_muon else [adam]
    train(model, both, range(60))
    for optimizer in both:
        optimizer.param_groups[0]["lr"] = 0
        optimizer.state.clear()
    train(model, both, range(60, 100))
    (tmp_path / "text.txt").write_text(optimizers.TEXT, encoding="utf-8")
    patch(model, both, data=tmp_path / "text.txt", seq_len=32)
    carried = resuming.moments(model, adam)
    ratios = [carried[name]["exp_avg_sq"].mean() / true for name, true in train(model, both, range(100, 115)).items()]
    assert len(ratios) == 4
    assert all(1 / 3 < ratio < 3 for ratio in ratios), ratios


@pytest.mark.parametrize("has_stepped", [True, False])
def test_the_gains_join_adam_and_not_muon(has_stepped):
    def script(model):
        return [Muon(optimizers.matrices(model)), AdamW(optimizers.not_matrices(model))]

    model = tiny.model()
    both = script(model)
    if has_stepped:
        train(model, both, [0])
    before = optimizers.states(model, *both)
    patch(model, both)
    optimizers.assert_untouched_kept(before, optimizers.states(model, *both))
    for patched, rebuilt in zip(both, script(model), strict=True):
        assert list(map(id, patched.param_groups[0]["params"])) == list(map(id, rebuilt.param_groups[0]["params"]))
    gain = model.model.layers[0].self_attn.q_norm.weight
    old = gain.clone()
    train(model, both, [1])
    assert not torch.equal(gain, old)


@pytest.mark.parametrize(
    ("module", "kind", "count"),
    [
        ("schedulefree", "AdamWScheduleFree", "k"),
        ("optimi", "StableAdamW", "step"),
        ("bitsandbytes.optim", "AdamW8bit", None),
        ("torchao.optim", "AdamW8bit", None),
        ("torch.optim", "Adafactor", None),
    ],
)
@torch.compiler.set_stance("force_eager")
def test_other_optimizers_go_on_and_keep_count(module, kind, count):
    """They decay the norms here, so the gains get a group of their own during each step."""
    model = optimizers.model()
    on_cpu = {"triton": False} if module == "optimi" else {}  # or it uses any Triton that is installed
    optimizer = getattr(pytest.importorskip(module), kind)(model.parameters(), lr=1e-3, weight_decay=0.1, **on_cpu)
    getattr(optimizer, "train", lambda: None)()
    train(model, [optimizer], range(2))
    before = optimizers.states(model, optimizer)
    kinds = {p: list(map(type, state.values())) for p, state in optimizer.state.items()}
    patch(model, optimizer)
    optimizers.assert_untouched_kept(before, optimizers.states(model, optimizer))
    assert all(set(map(type, optimizer.state[p].values())) == set(types) for p, types in kinds.items())
    patched = copy.deepcopy(model.state_dict())
    train(model, [optimizer], range(2, 4))
    [group] = optimizer.param_groups
    assert count is None or group[count] == 4
    for name, weight in model.named_parameters():
        if "self_attn" in name and weight.requires_grad:
            assert 0 < (weight - patched[name]).abs().max() < 0.03, name


def test_gains_stay_frozen_with_the_other_norms():
    model = optimizers.SCRIPTS["only projections"].freeze(tiny.model())
    optimizer = AdamW(optimizers.usual(model))
    resuming.step(model, optimizer)
    patch(model, optimizer)
    assert all(p.requires_grad == ("_proj" in n) for n, p in model.named_parameters() if "o_proj.bias" not in n)
    restarted = optimizers.SCRIPTS["only projections"].freeze(model)
    AdamW(optimizers.usual(restarted)).load_state_dict(optimizer.state_dict())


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
    model.model.embed_tokens.requires_grad_(False)
    model.model.norm.requires_grad_(False)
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
    monkeypatch.setattr(swapping, "_prove_norms_run", lambda *_: 1 / 0)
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
def test_an_optimizer_that_does_not_fit_the_model_is_refused(make, cause):
    model = tiny.model()
    with pytest.raises(qkconvert.InputError, match=cause):
        patch(model, make(model))
    assert model.config.model_type == "llama"


def test_an_optimizer_that_decays_everything_outlasts_a_second_rescue():
    model = tiny.model()
    optimizer = AdamW(model.parameters(), lr=1e-4, weight_decay=0.1)
    for cap in (30, 10):
        resuming.step(model, optimizer)
        qkconvert.patch(model, tiny.tokenizer(), optimizer=optimizer, tokens=256, max_logit=cap, max_kl="none")
    resuming.step(model, optimizer)
    assert len(optimizer.param_groups) == 1
    assert optimizer.state[model.model.layers[0].self_attn.q_norm.weight]["step"] == 3


class OnAGpu(torch.Tensor):
    """As CUDA's tensors do, it refuses to be joined with the host's."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        if function in (torch.cat, torch.stack) and {type(tensor) for tensor in args[0]} != {cls}:
            raise RuntimeError("Expected all tensors to be on the same device")
        return super().__torch_function__(function, types, args, kwargs)


def test_the_moments_of_a_weight_and_of_its_bias_may_lie_on_different_devices():
    """A paged optimizer keeps its large states on the host, and its small ones on the GPU."""
    model = tiny.model("qwen2")
    optimizer = AdamW(model.parameters(), lr=1e-4)
    resuming.step(model, optimizer)
    for state in optimizer.state.values():
        state |= {key: value.as_subclass(OnAGpu) for key, value in state.items() if value.ndim == 1}
    qkconvert.patch(model, tiny.tokenizer(), optimizer=optimizer, tokens=256, max_kl="none")
    assert optimizer.state[model.model.layers[0].self_attn.q_norm.weight]["exp_avg_sq"].min() > 0
