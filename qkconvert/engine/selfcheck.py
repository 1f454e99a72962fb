"""Held-out text through a source and its converted model, side by side."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..results.record import Ballast, Fidelity, LayerReport
from ..text.windows import Window
from .attention import logit_ceiling, peak_logit
from .decoder import Decoder, Layer
from .head import Scores, score
from .states import Stream

_SCALED_TOKENS = 128
_SCALE = 8


class SelfCheck:
    """Call `start`, then `step` for each layer, then `finish`."""

    def __init__(self, folder: Path, windows: Sequence[Window], source: Decoder, converted: Decoder) -> None:
        self._decoders = source, converted
        self.source = Stream(folder, "source", windows, source)
        self.converted = Stream(folder, "converted", windows, converted)
        # The proof that the norms run: with them, larger q and k weights change nothing.
        self._scaled = Stream(folder, "scaled", [Window(windows[0].ids[:_SCALED_TOKENS], "scaled")], converted)
        self._streams = self.source, self.converted, self._scaled

    def start(self) -> None:
        for stream in self._streams:
            stream.start()

    def step(self, source: Layer, converted: Layer, ballast: Ballast) -> LayerReport:
        depth = source.index
        peak = max(peak_logit(source, hidden) for hidden in self.source.at(depth))
        self.source.advance(depth, source)
        self.converted.advance(depth, converted)
        state = converted.module.state_dict()
        state |= {name: _SCALE * tensor for name, tensor in state.items() if ".q_proj." in name or ".k_proj." in name}
        self._scaled.advance(depth, converted.decoder.layer(depth, state))
        return LayerReport(ballast=ballast, ceiling=logit_ceiling(converted), source_peak=peak)

    def forget(self, depth: int) -> None:
        for stream in self._streams:
            stream.forget(depth)

    def finish(self) -> tuple[Fidelity, list[Scores]]:
        source, converted = self._decoders
        scores = list(score(self.source.windows, (source, self.source.final()), (converted, self.converted.final())))
        unscaled = [next(self.converted.final())[:_SCALED_TOKENS]]
        (scaled,) = score(self._scaled.windows, (converted, unscaled), (converted, self._scaled.final()))
        text = [s for s in scores if not s.window.answers]
        answers = [
            (s.other_loss - s.source_loss)[[i - 1 for i in s.window.answers]] for s in scores if s.window.answers
        ]
        fidelity = Fidelity(
            tokens=sum(len(s.kl) for s in text),
            kl=mean([s.kl for s in text]),
            top1=mean([s.same_top for s in text]),
            ppl_ratio=_ratio(mean([s.other_loss - s.source_loss for s in text])),
            recall_ppl_ratio=_ratio(mean(answers)) if answers else None,
            scale_kl=mean([scaled.kl]),
        )
        return fidelity, text


def mean(parts: list[Tensor]) -> float:
    return torch.cat(parts).double().mean().item()


def _ratio(loss_gap: float) -> float:
    return math.exp(min(loss_gap, 700))  # JSON has no infinity
