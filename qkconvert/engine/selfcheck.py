"""Held-out text through a source and its converted model, side by side."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.windows import Window
from ..families.architecture import Architecture
from ..families.names import is_key_projection, is_qk_projection
from ..results.base import Result
from ..results.record import Ballast, Cooling, Fidelity, LayerCooling, LayerReport, LongRange
from .activations import Activations
from .ceiling import logit_ceiling
from .model import Layer, Model
from .readout import Scores, by_text, error_by_text, mean, score
from .walk import Walk

_SCALED_TOKENS, _SCALE = 64, 8
_RUN_STARTS = (0, 1, 4, 6)  # a Golomb ruler: no two pairs of runs are the same distance apart
_SETTLING_SHARE = 1 / 48  # of the text: this many tokens after a gap lack the neighbours that any real one has


class LayerCheck(Result):
    report: LayerReport
    cooling: LayerCooling
    peak_before: float


class Findings(NamedTuple):
    fidelity: Fidelity
    cooling: Cooling | None
    scores: list[Scores]  # of the plain text


class SelfCheck:
    """Call `step` on each layer of the walk, then the rest. The reference is the source, with any cooling applied."""

    def __init__(
        self, walk: Walk, windows: Sequence[Window], long_text: Window, converted: Model, may_cool: bool
    ) -> None:
        windows = [*windows, spread_window(long_text, walk.model.architecture)]
        self.reference = walk.add_activations("reference", windows)
        self.converted = walk.add_activations("converted", windows, converted)
        self._uncooled = walk.add_activations("uncooled", windows) if may_cool else None
        # The proof that the norms run: with them, larger q and k weights change nothing.
        short = [Window(windows[0].ids[:_SCALED_TOKENS], "scaled")]
        self._unscaled = walk.add_activations("unscaled", short, converted)
        self._scaled = walk.add_activations("scaled", short, converted)

    def step(self, source: Layer, converted: Layer, cooling: LayerCooling, ballast: Ballast) -> LayerCheck:
        uncooled = self._uncooled
        is_still_reference = uncooled is not None and not cooling and uncooled.equals(self.reference)
        peak = peak_before = advance_to_peak(self.reference, source.cooled(cooling))
        if uncooled and is_still_reference:
            uncooled.copy(self.reference.store, uncooled.store)
        elif uncooled:
            peak_before = advance_to_peak(uncooled, source)

        self.converted.advance(converted)
        self._unscaled.advance(converted)
        self._scaled.advance(_with_larger_q_and_k(converted))
        report = LayerReport(ballast=ballast, ceiling=self.ceiling(converted), source_peak=peak)
        return LayerCheck(report=report, cooling=cooling, peak_before=peak_before)

    def ceiling(self, converted: Layer) -> float:
        return logit_ceiling(converted, self.converted.call(0, converted))

    def drift(self) -> float:
        """The squared distance between the two models' hidden states, over the reference's squared length."""
        pairs = zip(self.reference.states(), self.converted.states(), strict=True)
        return mean([(other - own).square().sum(-1).cpu() / own.square().sum(-1).cpu() for own, other in pairs])

    @torch.no_grad()
    def finish(self, max_logit: float | None, layers: Sequence[LayerCheck]) -> Findings:
        scores = score(self.reference, self.converted)
        cooled = {index: layer.cooling for index, layer in enumerate(layers) if layer.cooling}
        cooling_scores = score(self._uncooled, self.reference) if self._uncooled and cooled else None
        own_checks = {
            "scale_kl": mean([s.error for s in score(self._unscaled, self._scaled)]),
            "long_range": long_range_of(scores[-1]),
        }
        readout = self.reference.model.architecture.task.readout
        fidelity = fidelity_of(scores, cooling_scores or scores, readout).model_copy(update=own_checks)
        text = [s for s in scores if s.is_plain_text]
        if max_logit is None:
            return Findings(fidelity, None, text)

        peak_before = max(layer.peak_before for layer in layers)
        costs = [
            Cooling(max_logit=max_logit, layers=cooled, peak_before=peak_before, **_cost(group, bool(cooled)))
            for group in by_text(cooling_scores or scores).values()
        ]
        return Findings(fidelity, max(costs, key=lambda cooling: cooling.cost), text)


def fidelity_of(scores: list[Scores], from_uncooled: list[Scores], readout: str) -> Fidelity:
    """A narrow text can flatter a fit, so each is judged apart and the worst one speaks."""
    errors, texts = error_by_text(scores), by_text(scores)
    worst = max(errors, key=errors.__getitem__)
    fidelity = Fidelity(tokens=sum(len(s.error) for s in texts[worst]), by_text=errors)
    if readout == "scores":
        return fidelity.model_copy(update={"score_shift": errors[worst]})
    if readout == "states":
        return fidelity.model_copy(update={"cosine": 1 - errors[worst]})

    own_text = "data" if "data" in texts else "built-in"
    figures = {
        "kl": errors[worst],
        "top1": mean([s.same_top for s in texts[worst]]),
        "ppl_ratio": _ratio([s.other_loss - s.source_loss for s in texts[worst]]),
        "recall_ppl_ratio": _recall_ratio(scores),
        "loss_before": mean([s.source_loss for s in by_text(from_uncooled)[own_text]]),
        "loss_after": mean([s.other_loss for s in texts[own_text]]),
    }
    return fidelity.model_copy(update=figures)


def advance_to_peak(activations: Activations, layer: Layer) -> float:
    peaks: list[Tensor] = []
    activations.advance(layer, lambda inputs: peaks.append(inputs.peak()))
    return torch.stack(peaks).max().item()


def _with_larger_q_and_k(layer: Layer) -> Layer:
    state = layer.module.state_dict()
    query_heads, key_heads = layer.model.architecture.head_counts
    for name in filter(is_qk_projection, list(state)):
        state[name] = state[name].clone()
        by_head = state[name].unflatten(0, (key_heads if is_key_projection(name) else query_heads, -1))
        by_head[:, : layer.attention.head_dim] *= _SCALE  # any further rows of a head are an output gate's
    return layer.model.layer(layer.index, state)


def _cost(scores: list[Scores], is_cooled: bool) -> dict[str, Any]:
    """`scores` compare the source with itself cooled or, if nothing was cooled, with any other model."""
    has_loss = bool(len(scores[0].source_loss))
    before = mean([s.source_loss for s in scores]) if has_loss else None
    if not is_cooled:
        return {"loss_before": before, "loss_after": before, "change": 0.0}
    after = mean([s.other_loss for s in scores]) if has_loss else None
    return {"loss_before": before, "loss_after": after, "change": mean([s.error for s in scores])}


def _recall_ratio(scores: list[Scores]) -> float | None:
    gaps = []
    for probe in scores:
        if probe.window.answers:
            predicting = [position - 1 for position in probe.window.answers]
            gaps.append((probe.other_loss - probe.source_loss)[predicting])
    return _ratio(gaps) if gaps else None


def _ratio(loss_gaps: list[Tensor]) -> float:
    return math.exp(min(mean(loss_gaps), 700))  # JSON has no infinity


def spread_window(text: Window, architecture: Architecture) -> Window:
    ids = text.ids[: architecture.text.max_position_embeddings]
    spare = max(0, architecture.longest_distance - len(ids))
    starts = [_RUN_STARTS[index * len(_RUN_STARTS) // len(ids)] for index in range(len(ids))]
    positions = tuple(index + spare * start // max(1, starts[-1]) for index, start in enumerate(starts))
    return Window(ids, text.kind, positions=positions)


def long_range_of(spread: Scores) -> LongRange:
    """The error over the second half."""
    positions = torch.tensor(spread.window.positions)
    settling, half = int(_SETTLING_SHARE * len(positions)), len(positions) // 2
    is_settled = positions[half:] - positions[half - settling : len(positions) - settling] == settling
    return LongRange(context=spread.window.positions[-1] + 1, error=mean([spread.error[half:][is_settled]]))
