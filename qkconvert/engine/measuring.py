"""Each head's logits, entropy and lengths, as attention itself sees them."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..data.windows import Window
from ..results.inspection import LayerInspection
from .attention import AttentionInputs
from .ceiling import logit_ceiling
from .model import Layer, Model
from .readout import mean, window_losses
from .walk import Walk


def measure_layers(
    model: Model, windows: Sequence[Window], folder: Path, title: str
) -> tuple[list[LayerInspection], float | None]:
    """The layers, and the loss if the model predicts tokens."""
    walk = Walk(title, model, folder)
    activations = walk.add_activations("text", windows)

    def visit(layer: Layer) -> LayerInspection:
        tally = _Tally()
        activations.advance(layer, tally.add)
        has_norms = model.architecture.norms_of(layer.attention)
        return tally.result(logit_ceiling(layer, activations.call(0, layer)) if has_norms else None)

    layers = walk.run(visit)
    if model.architecture.task.readout != "tokens":
        return layers, None
    with torch.no_grad():
        losses = window_losses(activations)
    return layers, mean([loss[window.text_start :] for loss, window in zip(losses, windows, strict=True)])


class _Tally:
    def __init__(self) -> None:
        self._by_query: list[Tensor] = []  # [3, heads, queries]: the lowest logit, the highest, and the entropy
        self._lengths: list[Tensor] = []  # [2, tokens]: of q and of k

    def add(self, inputs: AttentionInputs) -> None:
        self._lengths.append(torch.stack([side.norm(dim=-1).mean(0) for side in (inputs.q_HTd, inputs.k_KTd)]))
        for logits, visible in inputs.logit_chunks():
            low = logits.masked_fill_(~visible, torch.inf).amin(-1)
            high = logits.masked_fill_(~visible, -torch.inf).amax(-1)
            self._by_query.append(torch.stack([low, high, torch.special.entr(logits.softmax(-1)).sum(-1)]))

    def result(self, ceiling: float | None) -> LayerInspection:
        low_HT, high_HT, entropy_HT = torch.cat(self._by_query, -1)
        q_first, k_first = torch.stack([lengths[:, 0] for lengths in self._lengths]).mean(0).tolist()
        q_rest, k_rest = torch.cat([lengths[:, 1:] for lengths in self._lengths], 1).mean(1).tolist()
        return LayerInspection(
            peak_logit=high_HT.maximum(-low_HT).amax(1).tolist(),
            centred_peak=((high_HT - low_HT).amax(1) / 2).tolist(),
            entropy=entropy_HT.mean(1).tolist(),
            q_length_first=q_first,
            q_length_rest=q_rest,
            k_length_first=k_first,
            k_length_rest=k_rest,
            ceiling=ceiling,
        )
