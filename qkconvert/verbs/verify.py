"""Judge a converted model against its source."""

import itertools
import os
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from ..checkpoint.folder import Checkpoint, open_checkpoint
from ..checkpoint.tokenizer import tokenizer_difference
from ..devices import choose_device
from ..engine.comparison import changed_settings, changed_tensors, compare
from ..engine.decoder import Decoder
from ..engine.head import Scores, score
from ..engine.selfcheck import mean
from ..engine.states import Stream
from ..files import scratch_folder
from ..options import DEFAULT_MAX_KL, TextOptions
from ..progress import progress
from ..results.verification import Verification, WorstToken
from ..text.selection import WINDOW, Selector
from ..text.windows import Window

_NOISE_WINDOWS = 2  # bf16 is slow on many CPUs
_WORST_TOKENS, _CONTEXT_TOKENS = 5, 12


def verify(
    source: str | os.PathLike[str],
    converted: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Verification:
    """Compare `converted` with `source`, a layer at a time. The arguments are the command's flags.

    `passed` is false if KL is above `max_kl`, or if the tokenizer, the config or a tensor changed that shouldn't have.
    """
    options = TextOptions.checked(data=data, tokens=tokens, seq_len=seq_len, max_kl=max_kl)
    device = choose_device(device)
    original = open_checkpoint(source, revision=revision, trust_remote_code=trust_remote_code)
    model = open_checkpoint(converted, converted=True, trust_remote_code=trust_remote_code)
    settings = changed_settings(original, model)
    windows = Selector(original.tokenizer, original.config, options).for_evaluation()
    for checkpoint in (original, model):
        checkpoint.fetch()

    with scratch_folder() as scratch:
        fidelity, layers, scores = compare(original, model, windows, scratch, device)
        noise = _bf16_noise(original, [s.window for s in scores[:_NOISE_WINDOWS]], scratch, device)
    return Verification(
        source=original.name,
        converted=model.name,
        fidelity=fidelity,
        layers=layers,
        max_kl=DEFAULT_MAX_KL if options.max_kl is None else options.max_kl,
        bf16_noise_kl=noise,
        kl_by_kind={
            k: mean([s.kl for s in scores if s.window.kind == k]) for k in sorted({s.window.kind for s in scores})
        },
        kl_by_position=_by_quarter(scores),
        worst_tokens=_worst_tokens(scores, original.tokenizer),
        tokenizer_difference=tokenizer_difference(original.tokenizer, model.tokenizer),
        changed_settings=settings,
        changed_tensors=list(changed_tensors(original, model)),
    )


@torch.no_grad()
def _bf16_noise(source: Checkpoint, windows: list[Window], scratch: Path, device: torch.device) -> float:
    decoder = Decoder(source.config, source.weights, device)
    windows = [Window(window.ids[:WINDOW], window.kind) for window in windows]
    exact, rounded = (Stream(scratch, name, windows, decoder) for name in ("fp32", "bf16"))
    exact.start()
    rounded.start()
    with progress("Measuring bf16 noise", decoder.depth) as advance:
        for depth in range(decoder.depth):
            layer = decoder.layer(depth)
            exact.advance(depth, layer)
            layer.module.bfloat16()
            rounded.advance(depth, layer)
            exact.forget(depth)
            rounded.forget(depth)
            advance()
    return mean([s.kl for s in score(windows, (decoder, exact.final()), (decoder, rounded.final()), torch.bfloat16)])


def _by_quarter(scores: list[Scores]) -> dict[str, float]:
    longest = max(len(s.kl) for s in scores)
    edges = sorted({longest * quarter // 4 for quarter in range(5)})
    return {f"{a}-{b - 1}": mean([s.kl[a:b] for s in scores]) for a, b in itertools.pairwise(edges)}


def _worst_tokens(scores: list[Scores], tokenizer: PreTrainedTokenizerBase) -> list[WorstToken]:
    candidates = [(s.kl[i].item(), i, s.window) for s in scores for i in s.kl.argsort()[-_WORST_TOKENS:].tolist()]
    return [
        WorstToken(kl=kl, kind=w.kind, position=i, context=tokenizer.decode(w.ids[: i + 1][-_CONTEXT_TOKENS:]))
        for kl, i, w in sorted(candidates, key=lambda candidate: -candidate[0])[:_WORST_TOKENS]
    ]
