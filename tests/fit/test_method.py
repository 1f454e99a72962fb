"""Each step of the method, seen in what the whole fit returns. Every test here fails if its step is deleted."""

import pytest
import tiny
import torch
from transformers.models.llama.modeling_llama import rotate_half

from qkconvert.data.windows import Window
from qkconvert.engine import fitting
from qkconvert.engine.fitting import token_weights
from qkconvert.fit import layer
from qkconvert.fit.channel import ANGLES
from qkconvert.fit.context import Context
from qkconvert.fit.cooling import cooling_factors, estimate_ceilings
from qkconvert.fit.heads import Heads, project
from qkconvert.fit.offsets import remove_key_offsets

T, D, H, K, DIM, P = 64, 24, 4, 2, 16, 8
ANGLE = torch.arange(T)[:, None] * 0.2 ** torch.arange(P)
VISIBLE = torch.ones(T, T, dtype=torch.bool).tril()


class Case:
    """A layer's weights and inputs. Input 0 is steady, and only a window's first token uses input 1."""

    def __init__(self, has_bias=False):
        torch.manual_seed(0)
        self.q, self.k, self.has_bias = torch.randn(H, DIM, D) / 4, torch.randn(K, DIM, D) / 4, has_bias
        self.q[..., :2] = self.k[..., :2] = 0
        self.x, self.weights = torch.randn(30, T, D), torch.ones(30, T)
        self.x[..., 0], self.x[..., 1], self.x[..., -1] = 3, 0, 1
        v, o = torch.randn(K, DIM, D), torch.randn(H, DIM, D)
        self.context = Context(v, o, ANGLE.cos(), ANGLE.sin(), VISIBLE, 0.25, longest_distance=T)

    def heads(self):
        return Heads(self.q.clone(), self.k.clone(), self.has_bias)

    def fit(self, heads=None, style="qwen3"):
        batches = list(zip(self.x.chunk(3), self.weights.chunk(3), strict=True))
        settings = {"style": style, "headroom": 2, "eps": 0}
        self.fitted = layer.fit_ballast(heads or self.heads(), self.context, batches.copy, list(self.x[:8]), **settings)
        return self

    def weight(self, side):
        parts = [self.fitted.tensors.get(f"{side}_proj.{part}") for part in ("weight", "bias")]
        return (torch.column_stack(parts) if self.has_bias else parts[0]).view(-1, DIM, D)

    def gain(self, side):
        return self.fitted.tensors[f"{side}_norm.weight"]

    def kept(self, side):
        """The vectors without their ballast, and with no norm."""
        return project(self.x[0], self.weight(side)) * (self.gain(side) > 1e-3)

    def normed(self, side):
        z = project(self.x[0], self.weight(side))
        return z / z.square().mean(-1, keepdim=True).sqrt() * self.gain(side)

    def source_logits(self):
        return logits(project(self.x[0], self.q), project(self.x[0], self.k))

    def ceiling(self):
        return (self.gain("q").max() * self.gain("k").max()).item() * DIM * 0.25

    def leave_free(self, pair, angles):
        """Each key head and its queries use only one direction of this pair."""
        for w in (self.q.unflatten(0, (K, -1)), self.k[:, None]):
            w[:, :, pair + P] = w[:, :, pair] * angles.sin()[:, None, None]
            w[:, :, pair] *= angles.cos()[:, None, None]
        return self


def logits(q, k):
    q, k = (z.transpose(0, 1) for z in (q, k.repeat_interleave(H // K, 1)))
    q, k = (z * ANGLE.cos().repeat(1, 2) + rotate_half(z) * ANGLE.sin().repeat(1, 2) for z in (q, k))
    return (q @ k.mT * 0.25).tril()


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_a_direction_that_no_head_uses_is_found_and_turned_into_the_channel():
    case = Case().leave_free(5, ANGLES[[7, 23]]).fit()
    assert case.fitted.channels == ([5] * H, [5] * K)
    assert error(logits(case.kept("q"), case.kept("k")), case.source_logits()) < 1e-5


def test_what_the_channel_said_is_folded_into_the_others():
    case = Case()
    for w in (case.q, case.k):  # RoPE hardly turns the last two pairs, and one is a small copy of the other
        w[:, P - 1 :: P] = 0.3 * w[:, P - 2 :: P]
    case.fit()
    assert case.fitted.channels[1] == [P - 1] * K
    without = [project(case.x[0], w).index_fill(-1, torch.tensor(P - 1), 0) for w in (case.q, case.k)]
    left, lost = (error(logits(*z), case.source_logits()) for z in ((case.kept("q"), case.kept("k")), without))
    assert left < 0.2 * lost


def test_a_mark_within_a_window_keeps_its_short_key():
    case, ids = Case(), torch.zeros(T, dtype=torch.long)
    case.x[0, 40] *= 0.05
    case.x[0, 40, 1], ids[40] = 8, 7
    case.weights[0] = token_weights(Window(ids, "packed"), special_ids=torch.tensor([7]))
    assert (case.fit().normed("k")[40].norm() / case.kept("k")[40].norm()).item() == pytest.approx(1, abs=0.3)


def test_with_its_ballast_and_gains_the_norm_changes_little():
    case = Case().leave_free(5, ANGLES[[7, 23]]).fit()
    assert error(logits(case.normed("q"), case.normed("k")), case.source_logits()) < 0.18
    for side in "qk":
        assert (case.normed(side).norm() / case.kept(side).norm()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("channels", [slice(None), slice(3, None, P)], ids=["a head", "a pair"])
def test_how_the_source_shares_a_logit_between_q_and_k_does_not_matter(channels):
    lopsided = Case().leave_free(5, ANGLES[[7, 23]])
    lopsided.k[0, channels] *= 10
    lopsided.q[: H // K, channels] /= 10
    assert lopsided.fit().ceiling() == pytest.approx(Case().leave_free(5, ANGLES[[7, 23]]).fit().ceiling(), rel=0.02)


def test_a_key_ends_as_long_as_its_longest_query():
    case = Case()
    case.q[1] *= 3
    case.fit().x[0] = case.x[1]
    q, k = (case.kept(side).square().sum(-1).mean(0) for side in "qk")
    assert q.view(K, -1).amax(1).tolist() == pytest.approx(k.tolist(), rel=0.15)


def with_a_sink(case):
    case.x[:, 0] *= 0.05
    case.x[:, 0, 1] = 0.3
    return case


def test_the_first_tokens_short_key_stays_short():
    case = with_a_sink(Case()).fit()
    assert (case.normed("k")[0].norm() / case.kept("k")[0].norm()).item() == pytest.approx(1, abs=0.1)


def test_the_first_query_costs_no_large_weights():
    case = with_a_sink(Case()).fit()
    assert not case.weight("q")[..., 1].any()


def test_keys_get_more_of_the_headroom(monkeypatch):
    monkeypatch.setattr(layer, "HEADROOM_SHARES", [1])
    case = Case().fit()
    assert (case.gain("k").max() / case.gain("q").max()).item() == pytest.approx(2**0.15, rel=0.03)


def test_headroom_that_does_not_help_is_not_taken(monkeypatch):
    case = Case()
    case.x[..., 0] = torch.rand(30, T) * 6  # ballast made from a wavering input adds its own error
    case.x[..., -1] = 0
    case.x[..., 2:] /= case.x[..., 2:].norm(dim=-1, keepdim=True)
    case.q, case.k = (torch.eye(DIM, D).roll(2, 1).repeat(heads, 1, 1) for heads in (H, K))
    sparing = case.fit().ceiling()
    monkeypatch.setattr(layer, "HEADROOM_SHARES", [1])
    assert sparing < 0.8 * case.fit().ceiling()


def test_rows_are_not_lengthened_for_a_tiny_gain():
    case = Case()
    squares = project(case.x, case.k).square().sum((-1, -2))
    case.x[..., 1] = 0.02 * (squares.mean() - squares) / squares.std()  # it tells a little, but only to a huge weight
    assert case.fit().weight("k")[..., 1].abs().max() < 1


def test_rows_are_lengthened_where_it_pays():
    case = Case()
    case.x[..., 0], case.x[..., -1] = 0.15, torch.randn(30, T)
    assert error(case.fit().normed("q"), case.kept("q")) < 0.14


def test_a_bias_is_free_to_carry_the_ballast():
    case = Case(has_bias=True)
    case.x[..., :-1], case.x[..., 0] = case.x[..., :-1] * 100, 0
    assert error(case.fit().normed("q"), case.kept("q")) < 0.14


def with_an_offset(case):
    case.k[:, P - 1] *= 0.02
    case.k[:, P - 1, -1] = 170
    return case


def test_an_offset_in_the_keys_does_not_raise_the_ceiling():
    case = with_an_offset(Case(has_bias=True)).fit()
    assert case.ceiling() < 1.1 * Case(has_bias=True).fit().ceiling()


def test_an_offset_that_is_not_in_the_bias_stays():
    case = Case(has_bias=True)
    case.k[:, P - 1] *= 0.02
    case.k[:, P - 1, 0] = 2
    heads = case.heads()
    assert not remove_key_offsets(heads, case.context, [case.x[0]])
    assert torch.equal(heads.k_KdD, case.k)


def test_the_estimate_foretells_the_ceiling_and_ignores_an_offset(monkeypatch):
    monkeypatch.setattr(layer, "HEADROOM_SHARES", [1])
    case = with_an_offset(Case(has_bias=True))
    case.q[2] *= 50
    estimated_ceilings = estimate_ceilings(case.heads(), case.context, list(case.x), headroom=2)
    assert (cooling_factors(estimated_ceilings, 30) < 1).tolist() == [False, False, True, False]
    heads = case.heads()
    heads.cool(cooling_factors(estimated_ceilings, 30))
    assert case.fit(heads).ceiling() == pytest.approx(30, rel=0.15)


@pytest.mark.parametrize("style", ["qwen3", "per-head", "cosine", "full-width"])
def test_the_row_maps_say_what_was_done(style):
    case = Case()
    heads = case.heads()
    heads.cool(torch.tensor([1, 0.1, 1, 1]))
    case.fit(heads, style)
    for side, old in (("q", case.q), ("k", case.k)):
        row_map = case.fitted.maps[f"{side}_proj"]
        is_same = torch.isclose(row_map.matrix_Hdd @ old, case.weight(side), atol=1e-5).all(-1)
        assert torch.equal(is_same, ~row_map.fresh_Hd)


@pytest.mark.parametrize("family", ["llama", "phi4-mini", "smollm3"])
def test_the_fit_is_handed_the_attention_that_transformers_computes(source_of, out, monkeypatch, family):
    """A RoPE that turned backwards would still give a passable fit."""
    seen, fit = [], fitting.fit_ballast

    def spy(heads, context, inputs, sample, **settings):
        seen.append((sample[0], context.attention_sample(heads, sample[0])))
        return fit(heads, context, inputs, sample, **settings)

    monkeypatch.setattr(fitting, "fit_ballast", spy)
    tiny.convert(source_of(family), out, seq_len=48, tokens=256, bias=False)
    model = tiny.load(source_of(family), attn_implementation="eager").model
    for (x, found), block in zip(seen, model.layers, strict=True):
        rope = model.rotary_emb(x, torch.arange(len(x))[None])
        mask = torch.full((len(x), len(x)), -torch.inf).triu(1)
        expected = block.self_attn(x[None], rope, mask[None, None])[1][0, :, found.asked_Q]
        torch.testing.assert_close(found.p_KGQT.flatten(0, 1), expected, atol=1e-4, rtol=0)
