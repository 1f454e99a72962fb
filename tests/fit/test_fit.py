"""The steps of the fit, against their definitions."""

import pytest
import torch
from transformers.models.llama.modeling_llama import rotate_half

from qkconvert.fit import ballast
from qkconvert.fit.channel import ANGLES, measure_costs
from qkconvert.fit.context import Context
from qkconvert.fit.heads import Heads, project

T, D, H, K, DIM = 24, 10, 4, 2, 8
ANGLE = torch.arange(T)[:, None] * 0.5 ** torch.arange(DIM // 2)
VISIBLE = torch.ones(T, T, dtype=torch.bool).tril()


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return Heads(torch.randn(H, DIM, D) / 3, torch.randn(K, DIM, D) / 3, has_bias=False), torch.randn(T, D)


def one_window(x):
    return lambda: [(x[None], torch.ones(1, len(x)))]


def logits(heads, x):
    q, k = (project(x, w).transpose(0, 1) for w in (heads.q_HdD, heads.k_KdD.repeat_interleave(H // K, 0)))
    q, k = (z * ANGLE.cos().repeat(1, 2) + rotate_half(z) * ANGLE.sin().repeat(1, 2) for z in (q, k))
    return q @ k.mT


def test_turning_and_balancing_leave_the_logits_alone(layer):
    heads, x = layer
    before, weights = logits(heads, x), heads.q_HdD.clone()
    heads.rotate_pair(1, 2, torch.tensor(0.7))
    heads.balance(x)
    assert not torch.allclose(weights, heads.q_HdD, atol=0.01)
    torch.testing.assert_close(logits(heads, x), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("pair", "angle"), [(0, 0), (1, 5), (3, 27)])
def test_the_cost_of_a_direction_is_the_variance_of_the_change_in_logits(layer, pair, angle):
    heads, x = layer
    v, o = torch.randn(K, DIM, D), torch.randn(H, DIM, D)
    context = Context(v, o, ANGLE.cos(), ANGLE.sin(), VISIBLE, 0.3, T)
    costs = measure_costs(context, [context.attention_sample(heads, x)])
    before = logits(heads, x)
    heads.rotate_pair(0, pair, ANGLES[angle])
    heads.q_HdD[: H // K, pair] = heads.k_KdD[0, pair] = 0

    p, change = (0.3 * before).masked_fill(~VISIBLE, -torch.inf).softmax(-1), logits(heads, x) - before
    variance = ((p * change**2).sum(-1) - (p * change).sum(-1) ** 2).sum(-1)
    written = project(x, v.repeat_interleave(H // K, 0)).transpose(0, 1) @ o
    stakes = (p * torch.cdist(p @ written, written) ** 2).sum((1, 2))
    assert costs.direction_KPA[0, pair, angle].item() == pytest.approx((variance * stakes).sum().item(), rel=1e-3)


def test_the_ballast_rows_solve_the_weighted_regression(layer, monkeypatch):
    heads, x = layer
    monkeypatch.setattr(ballast, "_GRAM_BLOCK", 4)
    monkeypatch.setattr(ballast, "_RIDGES", [0])
    sides = ballast.Side(heads.q_HdD, [2], 0), ballast.Side(heads.k_KdD, [2], 0.25)
    weights = torch.rand(T, 1) + 0.5
    inputs = [(x.view(2, -1, D), weights.view(2, -1))]
    _, keys = ballast.fit_rows(sides, lambda: inputs, shared=True, has_bias=False, eps=0)

    squares = project(x, heads.k_KdD).square().sum(-1)
    target = (2 * squares.mean(0).max() - squares).clamp_min(0).sqrt()
    weights[:: T // 2] = T / 2 / 4
    expected = torch.linalg.lstsq(x * weights.sqrt(), target * weights.sqrt()).solution
    torch.testing.assert_close(keys.rows_VD.T, expected, atol=1e-3, rtol=0)


def test_the_first_query_does_not_lengthen_the_ballast_rows(layer):
    heads, x = layer
    x[:, 0], x[0] = 0, torch.eye(D)[0] / 2  # a sink: short, and in a direction that no other token uses
    sides = ballast.Side(heads.q_HdD, [2], 0), ballast.Side(heads.k_KdD, [2], 0.25)
    queries, keys = ballast.fit_rows(sides, one_window(x), shared=True, has_bias=False, eps=0)
    assert not queries.rows_VD[:, 0].any()
    assert (keys.rows_VD[:, 0] > 1).all()


@pytest.mark.parametrize(("steady_input", "expected"), [(True, 4), (False, 1.5)])
def test_headroom_is_spent_only_where_it_evens_out_the_lengths(layer, steady_input, expected):
    heads, x = layer[0], torch.randn(2000, D)
    x[:, 0] = 3 if steady_input else torch.rand(len(x)) * 6  # ballast made from a wavering input adds its own error
    x[:, 1:] /= 1 if steady_input else x[:, 1:].norm(dim=1, keepdim=True)
    heads.q_HdD[..., 0] = 0

    def gain(headrooms):
        sides = ballast.Side(heads.q_HdD, headrooms, 0), ballast.Side(heads.k_KdD, headrooms, 0)
        return ballast.fit_rows(sides, one_window(x), shared=True, has_bias=False, eps=0)[0].gain_V

    torch.testing.assert_close(gain([1.5, 4]), gain([expected]), atol=0, rtol=0.01)
