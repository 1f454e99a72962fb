"""Hand one of transformers' layers to the fit, which knows only tensors."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from ..checkpoint.translation import Added, transform_of
from ..data.selection import WINDOW
from ..data.windows import Window
from ..errors import InputError
from ..fit.choices import Template
from ..fit.context import Context
from ..fit.cooling import estimate_ceilings
from ..fit.heads import Heads
from ..fit.layer import Fitted, fit_ballast, fit_gains_only
from ..lazy import Tensors
from ..options import FitOptions
from .activations import Activations
from .model import Layer
from .template import OtherConversion

_SAMPLE_WINDOWS = 8
_SPECIAL_WEIGHT, _AFTER_SPECIAL_WEIGHT, _MOST_SPECIAL_SHARE = 40, 4, 0.5
_IMAGE_WEIGHT = 3  # an image has few tokens for the work that it takes, and they are unlike text


def token_weights(window: Window, special_ids: Tensor) -> Tensor:
    """EOS, BOS and chat markers are few, but they are attention sinks too, and a text opens after them."""
    is_special = torch.isin(window.ids, special_ids)
    is_special[: max(1, window.text_start)] = False  # an image's tokens are special too
    room = min(1.0, _MOST_SPECIAL_SHARE * len(is_special) / (_SPECIAL_WEIGHT * max(1, int(is_special.sum()))))
    is_after = nn.functional.pad(is_special, (2, 0)).unfold(0, 2, 1)[:-1].any(1)
    weights = 1 + room * torch.where(is_special, _SPECIAL_WEIGHT - 1, is_after * (_AFTER_SPECIAL_WEIGHT - 1))
    weights[: window.text_start] *= _IMAGE_WEIGHT
    return weights


class LayerFit:
    """`text` is the activations that have reached `layer`. Only `fit` needs the `weights` of its tokens."""

    def __init__(
        self,
        layer: Layer,
        translated: Tensors,
        text: Activations,
        options: FitOptions,
        weights: Sequence[Tensor] = (),
        like: OtherConversion | None = None,
    ) -> None:
        self._weights, self._like = weights, like
        self.layer, self._translated, self._text, self._options = layer, translated, text, options
        self._architecture = layer.model.architecture
        self._path = self._architecture.attention_path(layer.index)
        self._has_bias = f"{self._path}q_proj.bias" in translated
        count = len(text.windows)
        self._chosen = sorted({i * count // _SAMPLE_WINDOWS for i in range(_SAMPLE_WINDOWS)})
        self._call = text.call(max(self._chosen, key=lambda i: min(len(text.windows[i].ids), WINDOW)), layer)

    def estimated_ceilings(self) -> Tensor:
        headroom = self._options.headroom if self._options.init == "ballast" else 1
        return estimate_ceilings(self.heads(), self._context, self.sample, headroom)

    def fit(self, cooling_H: Tensor | None = None) -> Fitted:
        heads, options = self.heads(), self._options
        if cooling_H is not None:
            heads.cool(cooling_H)
        if options.init == "ballast":
            fitted = fit_ballast(
                heads,
                self._context,
                self.inputs,
                self.sample,
                style=options.style,
                headroom=options.headroom,
                eps=self._architecture.text.rms_norm_eps,
                like=self._template(self._like) if self._like else None,
            )
        else:
            fitted = fit_gains_only(heads, self.inputs, style=options.style, measured=options.init == "rms")
        return fitted if self.order is None else fitted.reordered(self.order.argsort())

    def heads(self) -> Heads:
        """A copy to work on."""
        q, k = self.by_head("q_proj"), self.by_head("k_proj")
        order = slice(None) if self.order is None else self.order
        heads = Heads(q[:, order], k[:, order], self._has_bias)
        if norms := self._architecture.norms_of(self.layer.attention):
            heads.absorb_norms(torch.cat(self.sample), (norms[0].weight[order], norms[1].weight[order]))
        return heads

    @cached_property
    def sample(self) -> list[Tensor]:
        """A few short windows of the attention's input."""
        sample = [self._prepared(self._text.read(window)[:WINDOW]) for window in self._chosen]
        if not torch.stack([x_TD.sum() for x_TD in sample]).isfinite().all():
            cause = f"The input of layer {self.layer.index} holds NaN or infinity, from its norm or the embedding."
            raise InputError(cause, "Use a checkpoint that runs with finite values.")
        return sample

    def _template(self, other: OtherConversion) -> Template:
        tensors, dim = other.checkpoint.tensors, self._architecture.head_dim
        sides = []
        for projection, heads in zip(("q_proj", "k_proj"), self._architecture.head_counts, strict=True):
            parts = [f"{self._path}{projection}.{part}" for part in ("weight", "bias")]
            rows = torch.column_stack([tensors[name].load() for name in parts if name in tensors])
            w_HdD = rows.to(self.layer.model.device).float().unflatten(0, (heads, -1))[:, :dim]  # without any gates
            sides.append(w_HdD if self.order is None else w_HdD[:, self.order])
        template = Template(other.choices(self.layer.index), Heads(sides[0], sides[1], self._has_bias))
        for key_head, pair, _ in template.choices.ballast:
            template.heads.empty(key_head, [pair])
        return template

    def inputs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in self._text.batches:
            yield self._prepared(self._text.read_batch(batch)), torch.stack([self._weights[i] for i in batch])

    def _prepared(self, hidden_TD: Tensor) -> Tensor:
        x_TD = self.layer.module.input_layernorm(hidden_TD)
        return nn.functional.pad(x_TD, (0, 1), value=1) if self._has_bias else x_TD

    def _plain(self, part: str) -> Tensor:
        """One of the attention's tensors, unfused and with any multiplier folded in, but not rounded."""
        how = transform_of(self._translated, self._path + part)
        name = how.source.removeprefix(self._architecture.layer_path(self.layer.index))
        return how.cut_and_scaled(self.layer.module.get_parameter(name))

    def by_head(self, projection: str) -> Tensor:
        """[heads, head size, inputs], with any bias as the last column."""
        weight = self._plain(f"{projection}.weight")
        if isinstance(self._translated.get(f"{self._path}{projection}.bias"), Added):
            weight = nn.functional.pad(weight, (0, 1))
        elif self._has_bias:
            weight = torch.cat([weight, self._plain(f"{projection}.bias")[:, None]], 1)
        return weight.unflatten(0, (-1, self._architecture.head_dim))

    @cached_property
    def _context(self) -> Context:
        dim, span = self._architecture.head_dim, slice(0, max(map(len, self.sample)))
        cos, sin = (part[0, span, : self._rotary_dim // 2] for part in self.layer.rotation(self._call))
        still = (0, (dim - self._rotary_dim) // 2)
        return Context(
            v_KdD=self.by_head("v_proj"),
            o_HdD=self.layer.attention.o_proj.weight.T.unflatten(0, (-1, dim)),
            cos_TP=nn.functional.pad(cos, still, value=1),
            sin_TP=nn.functional.pad(sin, still),
            visible_TT=self._call.kwargs["attention_mask"].visible(span, span),
            scaling=self.layer.attention.scaling,
            longest_distance=self._architecture.longest_distance,
        )

    @property
    def _rotary_dim(self) -> int:
        """How many of a head's channels RoPE turns."""
        has_rope = self._architecture.family.has_rope(self._architecture.text, self.layer.index)
        return self.layer.rotation(self._call)[0].shape[-1] if has_rope else 0

    @cached_property
    def order(self) -> Tensor | None:
        """The fit pairs channel p with p + d/2. Where RoPE turns only some, the others are paired up behind those."""
        channels = torch.arange(self._architecture.head_dim, device=self.layer.model.device)
        if self._rotary_dim in (0, len(channels)):
            return None
        return torch.cat(
            [channels[: self._rotary_dim].view(2, -1), channels[self._rotary_dim :].view(2, -1)], 1
        ).flatten()
