"""Compare two models' next-token distributions without ever holding logits for the whole vocabulary."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError
from ..text.windows import Window
from .decoder import Decoder

_TOKENS_PER_PASS = 4096


@dataclass(frozen=True)
class Scores:
    """One window, token by token. The losses, being of the next token, are one shorter."""

    window: Window
    kl: Tensor
    same_top: Tensor
    source_loss: Tensor
    other_loss: Tensor


class _RunningSoftmax:
    """One model's log-sum-exp, top token and logit of the true token, over the vocabulary seen so far."""

    def __init__(self, hidden: Tensor, targets: Tensor, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype  # that the logits are rounded to
        self.hidden, self.targets = hidden, targets.to(hidden.device)
        self.log_sum, self.top_logit = torch.full((2, len(hidden)), -torch.inf, device=hidden.device)
        self.target_logit, self.top = torch.zeros_like(self.log_sum), torch.zeros_like(self.targets)
        self.seen = 0

    def add(self, head_rows: Tensor) -> Tensor:
        logits = (self.hidden @ head_rows.T).to(self.dtype).float()
        self.log_sum = self.log_sum.logaddexp(logits.logsumexp(-1))
        best, index = logits.max(-1)
        self.top = torch.where(best > self.top_logit, index + self.seen, self.top)
        self.top_logit = self.top_logit.maximum(best)
        column = self.targets - self.seen
        inside = column.clamp(0, len(head_rows) - 1)
        self.target_logit += logits.gather(1, inside[:, None])[:, 0] * (column == inside)
        self.seen += len(head_rows)
        return logits


def score(
    windows: Sequence[Window],
    source: tuple[Decoder, Iterable[Tensor]],
    other: tuple[Decoder, Iterable[Tensor]],
    other_dtype: torch.dtype = torch.float32,
) -> Iterator[Scores]:
    """Each side is a model and its final hidden states for these windows."""
    states = zip(source[1], other[1], strict=False)
    for group in _groups(windows):
        source_hidden, other_hidden = map(torch.cat, zip(*(next(states) for _ in group), strict=True))
        targets = torch.cat([window.ids.roll(-1) for window in group])
        a, b = _RunningSoftmax(source_hidden, targets), _RunningSoftmax(other_hidden, targets, other_dtype)
        gap = torch.zeros_like(a.log_sum)  # the mean of (source's logit - other's logit) under the source
        for source_rows, other_rows in zip(source[0].head_blocks(), other[0].head_blocks(), strict=True):
            earlier, logits = a.log_sum, a.add(source_rows)
            difference = b.add(other_rows).neg_().add_(logits)
            gap = gap * (earlier - a.log_sum).exp() + difference.mul_(logits.sub_(a.log_sum[:, None]).exp_()).sum(-1)
        kl = (gap + (b.log_sum - a.log_sum)).clamp_min(0)
        if not kl.isfinite().all():
            raise InputError("The model's final norm or head holds NaN or infinity.", "Use an earlier checkpoint.")
        columns = kl, a.top == b.top, a.log_sum - a.target_logit, b.log_sum - b.target_logit
        parts = (column.cpu().split([len(window.ids) for window in group]) for column in columns)
        for window, window_kl, same, source_loss, other_loss in zip(group, *parts, strict=True):
            yield Scores(window, window_kl, same, source_loss[:-1], other_loss[:-1])


def _groups(windows: Sequence[Window]) -> Iterator[list[Window]]:
    group: list[Window] = []
    for window in windows:
        if group and sum(len(member.ids) for member in group) + len(window.ids) > _TOKENS_PER_PASS:
            yield group
            group = []
        group.append(window)
    yield group
