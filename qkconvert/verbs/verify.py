"""Judge a converted model against its source, or compare any two models."""

import itertools
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from ..checkpoint.checkpoint import Checkpoint, Name
from ..checkpoint.tokenizer import tokenizer_difference
from ..data.images import selector_for
from ..data.selection import WINDOW
from ..data.windows import Window
from ..devices import choose_device, plain_torch
from ..engine.comparison import changed_settings, changed_tensors, changed_token_ids, compare
from ..engine.distance import different_settings, different_tensors, distance
from ..engine.model import Layer, Model
from ..engine.pairs import open_pair
from ..engine.readout import Scores, mean, score
from ..engine.walk import Walk
from ..files import scratch_folder
from ..location import watching
from ..options import DataDtype, MaxKl, TextOptions
from ..results.record import Checked
from ..results.verification import Verification, WorstToken

_NOISE_WINDOWS = 2  # bf16 is slow on many CPUs
_WORST_TOKENS, _CONTEXT_TOKENS = 5, 12


def verify(
    source: Name,
    converted: Name,
    *,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: MaxKl = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
) -> Verification:
    """Compare `converted` with `source`, a layer at a time. The arguments are the command's flags.

    `passed` is false if KL is above `max_kl`; "none" only measures. An untrained conversion of `source` also fails if
    the tokenizer, the config or a tensor changed that shouldn't have.
    """
    options = TextOptions.checked(data=data, data_dtype=data_dtype, tokens=tokens, seq_len=seq_len, max_kl=max_kl)
    device = choose_device(device)
    opening = {"revision": revision, "tokenizer": tokenizer, "config": config, "trust_remote_code": trust_remote_code}
    with plain_torch(device), watching(source, converted), scratch_folder() as scratch:
        original, model, is_conversion = open_pair(source, converted, **opening)
        windows = selector_for(original, options).for_evaluation()
        if is_conversion:
            settings = changed_settings(original, model) + changed_token_ids(original, model)
            checked, scores = compare(original, model, windows, options, scratch, device)
            tensors = changed_tensors(original, model)
        else:
            settings = different_settings(original, model)
            fidelity, scores = distance(original, model, windows, scratch, device)
            checked = Checked(fidelity=fidelity, layers=[], max_kl=options.limit(fidelity.measure.limit))
            tensors = different_tensors(original, model)

        kinds = sorted({s.window.kind for s in scores})
        verification = Verification(
            **dict(checked),
            is_conversion=is_conversion,
            source=original.name,
            converted=model.name,
            bf16_noise_kl=_bf16_noise(original, [s.window for s in scores[:_NOISE_WINDOWS]], scratch, device),
            kl_by_kind={kind: mean([s.error for s in scores if s.window.kind == kind]) for kind in kinds},
            kl_by_position=_by_quarter(scores),
            worst_tokens=_worst_tokens(scores, original.tokenizer),
            tokenizer_difference=tokenizer_difference(original.tokenizer, model.tokenizer),
            changed_settings=settings,
            changed_tensors=list(tensors),
        )
    for checkpoint in (original, model):
        checkpoint.check_unchanged()
    return verification


@torch.no_grad()
def _bf16_noise(source: Checkpoint, windows: list[Window], scratch: Path, device: torch.device) -> float:
    walk = Walk("Measuring bf16 noise", Model(source.architecture, source.tensors, device), scratch)
    windows = [Window(window.ids[:WINDOW], window.kind) for window in windows]
    exact, rounded = (walk.add_activations(name, windows) for name in ("fp32", "bf16"))

    def visit(layer: Layer) -> None:
        exact.advance(layer)
        layer.module.bfloat16()
        rounded.advance(layer)

    walk.run(visit)
    return mean([s.error for s in score(exact, rounded, torch.bfloat16)])


def _by_quarter(scores: list[Scores]) -> dict[str, float]:
    longest = max(len(s.error) for s in scores)
    edges = sorted({longest * quarter // 4 for quarter in range(5)})
    return {f"{a}-{b - 1}": mean([s.error[a:b] for s in scores]) for a, b in itertools.pairwise(edges)}


def _worst_tokens(scores: list[Scores], tokenizer: PreTrainedTokenizerBase) -> list[WorstToken]:
    candidates = [(s.error[i].item(), i, s.window) for s in scores for i in s.error.argsort()[-_WORST_TOKENS:].tolist()]
    return [
        WorstToken(kl=kl, kind=w.kind, position=i, context=tokenizer.decode(w.ids[: i + 1][-_CONTEXT_TOKENS:]))
        for kl, i, w in sorted(candidates, key=lambda candidate: -candidate[0])[:_WORST_TOKENS]
    ]
