"""The fit of one layer, from start to end. docs/method.md explains it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .ballast import Inputs, Side, fit_rows
from .channel_selector import ChannelSelector
from .choices import Choices, Freed, Template
from .context import Context
from .heads import Heads
from .maps import RowMap
from .offsets import remove_key_offsets
from .styles import STYLES, Channels

_PROJECTIONS = ("q_proj", "k_proj")
HEADROOM_SHARES = (0.6, 0.75, 1)  # headroom raises the ceiling, so a layer takes less where that costs nothing
_KEY_TILT = 0.15  # a key's length says more than a query's, so keys get more of the headroom
SINK_SHARE = 0.25  # the first token's key is short, and most attention rests on it


@dataclass(frozen=True)
class Fitted:
    tensors: dict[str, Tensor]  # q_proj, k_proj and their norms, by name within the attention module
    maps: dict[str, RowMap]  # of q_proj and k_proj
    channels: Channels = ([], [])
    choices: Choices | None = None

    def reordered(self, order_d: Tensor) -> "Fitted":
        """With channel i of every head taken from channel order_d[i]."""
        size, place = len(order_d), order_d.argsort().tolist()
        return Fitted(
            {name: t.unflatten(0, (-1, size))[:, order_d].flatten(0, 1) for name, t in self.tensors.items()},
            {n: RowMap(m.matrix_Hdd[:, order_d][:, :, order_d], m.fresh_Hd[:, order_d]) for n, m in self.maps.items()},
            ([place[c] for c in self.channels[0]], [place[c] for c in self.channels[1]]),
            self.choices,
        )


def fit_ballast(
    heads: Heads,
    context: Context,
    inputs: Inputs,
    sample: list[Tensor],
    *,
    style: str,
    headroom: float,
    eps: float,
    like: Template | None = None,
) -> Fitted:
    """`sample` is a few short windows, which are enough for all but the regression."""
    norm, sample_TD = STYLES[style], torch.cat(sample)
    distance_terms = remove_key_offsets(heads, context, sample, like.choices.distance_terms if like else None)
    selector = ChannelSelector(heads, context, sample)
    for term in distance_terms:
        selector.reserve(term.key_head, term.pair)
    if like:
        selector.prefer(like.choices.ballast)
    channels = norm.select_channels(heads, selector)
    for term in distance_terms:  # only now, since a short window would take them for constants and fold into them
        term.write(heads)

    heads.balance(sample_TD)
    headrooms = [max(1, share * headroom) for share in HEADROOM_SHARES]
    q_headrooms = [h ** (1 - _KEY_TILT) for h in headrooms]
    k_headrooms = [h ** (1 + _KEY_TILT) for h in headrooms]
    if like:
        heads.balance_like(like.heads, sample_TD)
        q_headrooms, k_headrooms = ([h] for h in like.choices.headrooms)

    # The first query sees one key, so its length is of no account, and fitting it would take huge weights.
    q = Side(norm.vectors(heads.q_HdD), q_headrooms, first_token_share=0)
    k = Side(norm.vectors(heads.k_KdD), k_headrooms, first_token_share=SINK_SHARE)
    q_fit, k_fit = fit_rows((q, k), inputs, norm.shares_gain, heads.has_bias, eps)
    for side, side_channels, fit in zip((q, k), channels, (q_fit, k_fit), strict=True):
        side.w_VdD[list(range(len(side_channels))), side_channels] = fit.rows_VD

    fitted = _fitted(heads, norm.store(heads, (q_fit.gain_V, k_fit.gain_V), channels), channels)
    rebuilt = [Freed(term.key_head, term.pair) for term in distance_terms]
    return replace(fitted, choices=Choices(selector.freed, rebuilt, (q_fit.headroom, k_fit.headroom)))


def fit_gains_only(heads: Heads, inputs: Inputs, *, style: str, measured: bool) -> Fitted:
    """The usual ways, for comparison: gains of one, or of the measured RMS."""
    norm, rms = STYLES[style], []
    for w_HdD in (heads.q_HdD, heads.k_KdD):
        side = Side(norm.vectors(w_HdD), headrooms=(), first_token_share=0)
        if measured:
            for batch in inputs():
                side.measure(*batch)
            rms.append((side.mean_square(norm.shares_gain) / side.w_VdD.shape[1]).sqrt())
        else:
            rms.append(w_HdD.new_ones(len(side.w_VdD)))
    return _fitted(heads, norm.store(heads, (rms[0], rms[1]), ([], [])), ([], []))


def _fitted(heads: Heads, gains: dict[str, Tensor], channels: Channels) -> Fitted:
    tensors = dict(gains)
    for name, w_HdD in zip(_PROJECTIONS, (heads.q_HdD, heads.k_KdD), strict=True):
        weight = w_HdD.flatten(0, 1)
        if heads.has_bias:
            weight, tensors[f"{name}.bias"] = weight[:, :-1], weight[:, -1]
        tensors[f"{name}.weight"] = weight
    return Fitted(tensors, dict(zip(_PROJECTIONS, heads.maps, strict=True)), channels)
