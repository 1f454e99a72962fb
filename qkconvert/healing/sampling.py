"""Text that the model writes itself, which reaches what it knows without any download."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..compat import next_states
from ..text.windows import Window
from .student import Head

_PROMPT_TOKENS = 16
_PASSAGE_TOKENS = 128  # many short passages in a batch are far quicker to write than a few long ones
_PASSAGES_PER_BATCH = 64


def windows_per_batch(length: int) -> int:
    return max(1, _PASSAGES_PER_BATCH * _PASSAGE_TOKENS // length)


@torch.no_grad()
def rewrite(decoder: nn.Module, head: Head, windows: Sequence[Window], start: list[int], seed: int) -> Tensor:
    """Cut the windows into passages, keep the opening of each, and sample the rest: [windows, tokens].

    The number of forward passes depends only on the length, as FSDP needs, and no generation config applies.
    """
    body = torch.stack([window.ids[len(start) :] for window in windows])
    passages = -(-body.shape[1] // _PASSAGE_TOKENS)
    length = -(-body.shape[1] // passages)
    half = length // 2
    openings = body.unfold(1, min(_PROMPT_TOKENS, half), half)[:, ::2]  # of every second half of a passage
    prompts = openings[:, :passages].flatten(0, 1)
    opening = torch.tensor(start, dtype=torch.long)
    generator = torch.Generator().manual_seed(seed)
    pieces = [prompts]
    latest, cache = torch.cat([opening.expand(len(prompts), -1), prompts], 1), None
    for _ in range(length - prompts.shape[1]):
        hidden, cache = next_states(decoder, latest.to(head.weight.device), cache)
        log_probs = head.log_probs(hidden[:, -1])
        log_probs[:, start] = -torch.inf
        cumulative = log_probs.softmax(-1).cumsum(-1)
        draws = torch.rand(len(prompts), 1, generator=generator).to(cumulative.device) * cumulative[:, -1:]
        latest = torch.searchsorted(cumulative, draws).cpu()
        pieces.append(latest)
    written = torch.cat(pieces, 1).view(len(windows), -1)[:, : body.shape[1]]
    return torch.cat([opening.expand(len(windows), -1), written], 1)
