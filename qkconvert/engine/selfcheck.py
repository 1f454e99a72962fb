"""Held-out text through a source and its converted model, side by side."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..results.base import Result
from ..results.record import Ballast, Cooling, Fidelity, LayerCooling, LayerReport
from ..text.windows import Window
from .activations import Activations
from .ceiling import logit_ceiling
from .model import Layer, Model
from .readout import Scores, mean, score
from .walk import Walk

_SCALED_TOKENS = 64
_SCALE = 8


class LayerCheck(Result):
    report: LayerReport
    cooling: LayerCooling
    peak_before: float


class SelfCheck:
    """Call `step` on each layer of the walk, then the rest. With `cools`, the reference is the cooled source."""

    def __init__(self, walk: Walk, windows: Sequence[Window], converted: Model, cools: bool) -> None:
        self.reference = walk.add_activations("reference", windows)
        self.converted = walk.add_activations("converted", windows, converted)
        self._uncooled = walk.add_activations("uncooled", windows) if cools else None
        # The proof that the norms run: with them, larger q and k weights change nothing.
        short = [Window(windows[0].ids[:_SCALED_TOKENS], "scaled")]
        self._unscaled, self._scaled = (walk.add_activations(name, short, converted) for name in ("unscaled", "scaled"))

    def step(self, source: Layer, converted: Layer, cooling: LayerCooling, ballast: Ballast) -> LayerCheck:
        peak = _advance_to_peak(self.reference, source.cooled(cooling))
        peak_before = _advance_to_peak(self._uncooled, source) if self._uncooled else peak
        self.converted.advance(converted)
        self._unscaled.advance(converted)
        self._scaled.advance(_with_larger_q_and_k(converted))
        report = LayerReport(ballast=ballast, ceiling=self.ceiling(converted), source_peak=peak)
        return LayerCheck(report=report, cooling=cooling, peak_before=peak_before)

    def ceiling(self, converted: Layer) -> float:
        return logit_ceiling(converted, self.converted.call(0, converted))

    @torch.no_grad()
    def fidelity(self) -> tuple[Fidelity, list[Scores]]:
        """A narrow text can flatter a fit, so each is judged apart and the worst one speaks."""
        scores = score(self.reference, self.converted)
        text = [s for s in scores if not s.window.answers]
        groups = {origin: [s for s in text if s.window.origin == origin] for origin in _origins(text)}
        by_text = {origin: mean([s.error for s in group]) for origin, group in groups.items()}
        worst, error = groups[max(by_text, key=by_text.__getitem__)], max(by_text.values())
        readout = self.reference.model.architecture.task.readout
        figures = {
            **dict.fromkeys(("kl", "top1", "ppl_ratio", "recall_ppl_ratio")),
            **(_token_figures(worst, scores) if readout == "tokens" else {}),
            **{"tokens": {"kl": error}, "scores": {"score_shift": error}, "states": {"cosine": 1 - error}}[readout],
            "tokens": sum(len(s.error) for s in worst),
            "scale_kl": mean([s.error for s in score(self._unscaled, self._scaled)]),
            "by_text": by_text,
        }
        return Fidelity.model_validate(figures), text

    @torch.no_grad()
    def cooling(self, max_logit: float | None, layers: Sequence[LayerCheck]) -> Cooling | None:
        if self._uncooled is None or max_logit is None:
            return None
        scores = [s for s in score(self._uncooled, self.reference) if not s.window.answers]
        has_loss = bool(len(scores[0].source_loss))
        return Cooling(
            max_logit=max_logit,
            layers={index: layer.cooling for index, layer in enumerate(layers) if layer.cooling},
            peak_before=max(layer.peak_before for layer in layers),
            loss_before=mean([s.source_loss for s in scores]) if has_loss else None,
            loss_after=mean([s.other_loss for s in scores]) if has_loss else None,
            change=mean([s.error for s in scores]),
        )


def _advance_to_peak(activations: Activations, layer: Layer) -> float:
    peaks: list[Tensor] = []
    activations.advance(layer, lambda inputs: peaks.append(inputs.peak()))
    return torch.stack(peaks).max().item()


def _with_larger_q_and_k(layer: Layer) -> Layer:
    state, heads = layer.module.state_dict(), layer.model.architecture.head_counts
    for name in [name for name in state if ".q_proj." in name or ".k_proj." in name]:
        state[name] = state[name].clone()
        by_head = state[name].unflatten(0, (heads[".k_proj." in name], -1))
        by_head[:, : layer.attention.head_dim] *= _SCALE  # any further rows of a head are an output gate's
    return layer.model.layer(layer.index, state)


def _origins(scores: list[Scores]) -> list[str]:
    return sorted({s.window.origin for s in scores})


def _token_figures(text: list[Scores], everything: list[Scores]) -> dict[str, float | None]:
    probes = [s for s in everything if s.window.answers]
    answers = [(s.other_loss - s.source_loss)[[i - 1 for i in s.window.answers]] for s in probes]
    return {
        "top1": mean([s.same_top for s in text]),
        "ppl_ratio": _ratio(mean([s.other_loss - s.source_loss for s in text])),
        "recall_ppl_ratio": _ratio(mean(answers)) if answers else None,
    }


def _ratio(loss_gap: float) -> float:
    return math.exp(min(loss_gap, 700))  # JSON has no infinity
