"""Measure a model's attention logits, head by head."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint.folder import open_checkpoint
from ..devices import choose_device
from ..engine.attention import logit_ceiling, logit_chunks, queries_and_keys
from ..engine.decoder import Decoder, Layer
from ..engine.states import Stream
from ..errors import machine_failures
from ..files import replacing, scratch_folder
from ..options import TextOptions
from ..output.destination import check_page
from ..output.page import MARKER, render_page
from ..progress import progress
from ..results.inspection import Inspection, LayerInspection
from ..text.selection import Selector
from ..text.windows import count_tokens


def inspect(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> Inspection:
    """Measure a source or a converted `model`, and write a self-contained HTML page to `out` if that is given."""
    options = TextOptions.checked(data=data, tokens=tokens, seq_len=seq_len)
    device = choose_device(device)
    checkpoint = open_checkpoint(model, converted=None, revision=revision, trust_remote_code=trust_remote_code)
    page = (
        None if out is None else check_page(out, MARKER, checkpoint.location.folder, options.data, overwrite=overwrite)
    )
    windows = Selector(checkpoint.tokenizer, checkpoint.config, options).for_evaluation()
    windows = [window for window in windows if not window.answers]
    checkpoint.fetch()

    decoder, layers = Decoder(checkpoint.config, checkpoint.weights, device), []
    with torch.no_grad(), scratch_folder() as scratch, progress("Inspecting layers", decoder.depth) as advance:
        stream = Stream(scratch, "text", windows, decoder)
        stream.start()
        for depth in range(decoder.depth):
            layer = decoder.layer(depth)
            stream.advance(depth, layer)
            layers.append(_inspect_layer(layer, stream.at(depth), checkpoint.has_qk_norm))
            stream.forget(depth)
            del layer  # before the next is loaded
            advance()
    inspection = Inspection(model=checkpoint.name, tokens=count_tokens(windows), layers=layers)
    if page:
        _write(page, inspection)
    return inspection


def _inspect_layer(layer: Layer, states: Iterable[Tensor], has_qk_norm: bool) -> LayerInspection:
    highs, lows, entropies, q_lengths, k_lengths = [], [], [], [], []
    for hidden in states:
        q_HTd, k_HTd = queries_and_keys(layer, hidden)
        q_lengths.append(q_HTd.norm(dim=-1).mean(0))
        k_lengths.append(k_HTd.norm(dim=-1).mean(0))
        for logits, visible in logit_chunks(layer, q_HTd, k_HTd):
            lows.append(logits.masked_fill_(~visible, torch.inf).amin(-1))
            highs.append(logits.masked_fill_(~visible, -torch.inf).amax(-1))
            entropies.append(torch.special.entr(logits.softmax(-1)).sum(-1))
    high_HT, low_HT = torch.cat(highs, 1), torch.cat(lows, 1)
    return LayerInspection(
        peak_logit=high_HT.maximum(-low_HT).amax(1).tolist(),
        centred_peak=((high_HT - low_HT).amax(1) / 2).tolist(),
        entropy=torch.cat(entropies, 1).mean(1).tolist(),
        q_length_first=_mean(lengths[:1] for lengths in q_lengths),
        q_length_rest=_mean(lengths[1:] for lengths in q_lengths),
        k_length_first=_mean(lengths[:1] for lengths in k_lengths),
        k_length_rest=_mean(lengths[1:] for lengths in k_lengths),
        ceiling=logit_ceiling(layer) if has_qk_norm else None,
    )


def _mean(parts: Iterable[Tensor]) -> float:
    return torch.cat(list(parts)).mean().item()


def _write(page: Path, inspection: Inspection) -> None:
    with machine_failures(page.parent):
        page.parent.mkdir(parents=True, exist_ok=True)
        with replacing(page) as scratch:
            scratch.write_text(render_page(inspection), encoding="utf-8")
