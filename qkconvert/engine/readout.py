"""Compare what two models return, without ever holding logits for the whole vocabulary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.windows import Window
from ..errors import NotFinite
from .activations import Activations

# A CPU is quickest on small blocks of logits. A GPU is sent the whole head in each pass, so it takes fewer.
_TOKENS_PER_PASS, _TOKENS_PER_GPU_PASS = 1024, 8192


@dataclass(frozen=True)
class Scores:
    """One window, token by token. All but the error are for models that predict tokens."""

    window: Window
    error: Tensor  # by the measure that suits the model
    same_top: Tensor
    source_loss: Tensor  # of the next token, so one shorter
    other_loss: Tensor

    @property
    def is_plain_text(self) -> bool:
        """Whether it is neither a recall probe nor the long-range window, which are reported by themselves."""
        return not (self.window.answers or self.window.positions)

    def of_text(self) -> "Scores":
        """Only what follows the images. No model is trained to predict anything from within one."""
        start = self.window.text_start
        parts = (part[start:] for part in (self.error, self.same_top, self.source_loss, self.other_loss))
        return Scores(Window(self.window.ids[start:], self.window.kind), *parts) if start else self


def score(source: Activations, other: Activations, other_dtype: torch.dtype = torch.float32) -> list[Scores]:
    """Both have passed the last layer. `other_dtype` is what the second's logits are rounded to."""
    readout = source.model.architecture.task.readout
    if readout == "tokens":
        scores = [s for group in _groups(source) for s in _score_tokens(source, other, group, other_dtype)]
    else:
        outputs = (
            [next(activations.model.unembed(hidden)).cpu() for hidden in activations.states()]
            for activations in (source, other)
        )
        errors = _score_shifts(source.windows, *outputs) if readout == "scores" else _cosine_gaps(*outputs)
        scores = [Scores(w, error, *[torch.empty(0)] * 3) for w, error in zip(source.windows, errors, strict=True)]
    _check_finite([s.error for s in scores])
    return [s.of_text() for s in scores]


def by_text(scores: Sequence[Scores]) -> dict[str, list[Scores]]:
    """The plain text's scores, by its origin: "built-in", "data" or "pictures"."""
    groups = defaultdict(list)
    for one in scores:
        if one.is_plain_text:
            groups[one.window.origin].append(one)
    return dict(sorted(groups.items()))


def error_by_text(scores: Sequence[Scores]) -> dict[str, float]:
    return {origin: mean([s.error for s in group]) for origin, group in by_text(scores).items()}


def window_losses(activations: Activations) -> list[Tensor]:
    losses = []
    for group in _groups(activations):
        softmax = _RunningSoftmax(activations, group)
        for logits in softmax.blocks:
            softmax.add(logits)
        losses += softmax.losses()
    _check_finite(losses)
    return losses


def _check_finite(parts: Sequence[Tensor]) -> None:
    if not all(part.isfinite().all() for part in parts):
        raise NotFinite("The model's final norm or head holds NaN or infinity.", "Use an earlier checkpoint.")


def mean(parts: Sequence[Tensor]) -> float:
    return torch.cat(list(parts)).double().mean().item()


def _score_shifts(windows: Sequence[Window], source: list[Tensor], other: list[Tensor]) -> list[Tensor]:
    """How far the scores of each prefix move, over their standard deviation in the source."""
    text = [scores for window, scores in zip(windows, source, strict=True) if not (window.answers or window.positions)]
    spread = torch.cat(text).var(0).mean().sqrt() + 1e-12
    return [(a - b).square().mean(-1).sqrt() / spread for a, b in zip(source, other, strict=True)]


def _cosine_gaps(source: list[Tensor], other: list[Tensor]) -> list[Tensor]:
    """For each prefix, pooled by its last token or by the mean, whichever comes out worse."""
    return [
        1 - torch.minimum(torch.cosine_similarity(a, b), torch.cosine_similarity(a.cumsum(0), b.cumsum(0))).clamp_max(1)
        for a, b in zip(source, other, strict=True)
    ]


class _RunningSoftmax:
    """One model's log-sum-exp, top token and logit of the true token, over the vocabulary seen so far."""

    def __init__(self, activations: Activations, group: range) -> None:
        hidden, windows = (
            torch.cat([activations.read(index) for index in group]),
            activations.windows[group.start : group.stop],
        )
        self.blocks, self.lengths = activations.model.unembed(hidden), [len(window.ids) for window in windows]
        self.targets = torch.cat([window.ids.roll(-1) for window in windows]).to(hidden.device)
        self.log_sum, self.top_logit = torch.full((2, len(hidden)), -torch.inf, device=hidden.device)
        self.target_logit, self.top = torch.zeros_like(self.log_sum), torch.zeros_like(self.targets)
        self.seen = 0

    def add(self, logits: Tensor) -> Tensor:
        self.log_sum = self.log_sum.logaddexp(logits.logsumexp(-1))
        best, index = logits.max(-1)
        self.top = torch.where(best > self.top_logit, index + self.seen, self.top)
        self.top_logit = self.top_logit.maximum(best)
        column = self.targets - self.seen
        inside = column.clamp(0, logits.shape[1] - 1)
        self.target_logit += logits.gather(1, inside[:, None])[:, 0] * (column == inside)
        self.seen += logits.shape[1]
        return logits

    def losses(self) -> list[Tensor]:
        return [part[:-1] for part in (self.log_sum - self.target_logit).cpu().split(self.lengths)]


def _score_tokens(source: Activations, other: Activations, group: range, other_dtype: torch.dtype) -> Iterator[Scores]:
    a, b = _RunningSoftmax(source, group), _RunningSoftmax(other, group)
    gap = torch.zeros_like(a.log_sum)  # the mean of (source's logit - other's logit) under the source
    for logits, other_logits in zip(a.blocks, b.blocks, strict=False):  # over the ids that both models have
        shared = min(logits.shape[1], other_logits.shape[1])
        logits, other_logits, earlier = logits[:, :shared], other_logits[:, :shared], a.log_sum
        difference = b.add(other_logits.to(other_dtype).float()).neg_().add_(a.add(logits))
        probabilities = logits.sub_(a.log_sum[:, None]).exp_()
        gap = gap * (earlier - a.log_sum).exp() + difference.mul_(probabilities).sum(-1)
    kl = (gap + (b.log_sum - a.log_sum)).clamp_min(0)
    kls, same = (column.cpu().split(a.lengths) for column in (kl, a.top == b.top))
    return map(Scores, source.windows[group.start : group.stop], kls, same, a.losses(), b.losses())


def _groups(activations: Activations) -> Iterator[range]:
    windows, most = (
        activations.windows,
        _TOKENS_PER_PASS if activations.model.device.type == "cpu" else _TOKENS_PER_GPU_PASS,
    )
    start = tokens = 0
    for index, window in enumerate(windows):
        if tokens and tokens + len(window.ids) > most:
            yield range(start, index)
            start, tokens = index, 0
        tokens += len(window.ids)
    yield range(start, len(windows))
