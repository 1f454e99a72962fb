"""Measure a model's attention logits, head by head."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.folder import Checkpoint, Name, open_checkpoint
from ..checkpoint.location import watching
from ..devices import choose_device, plain_torch
from ..engine.cap_sweep import lowest_free_cap, sweep_caps
from ..engine.measuring import measure_layers
from ..engine.model import Model
from ..errors import InputError, machine_failures
from ..files import MAX_HISTORY_BYTES, read_json, replacing, scratch_folder
from ..images.selection import selector_for
from ..options import DataDtype, FitOptions
from ..output.destination import check_page
from ..output.page import MARKER, render_page
from ..progress import say
from ..results.inspection import Inspection, LayerInspection, Moment
from ..text.windows import count_tokens


def inspect(
    model: Name | Sequence[Name],
    out: Name | None = None,
    *,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> Inspection:
    """Measure a decoder, or a list of checkpoints of one run, and write an HTML page to `out` if that is given."""
    options = FitOptions.checked(data=data, data_dtype=data_dtype, tokens=tokens, seq_len=seq_len)
    device = choose_device(device)
    opening: dict[str, Any] = {"revision": revision, "tokenizer": tokenizer, "config": config}
    names = [model] if isinstance(model, str | os.PathLike) else list(model)
    with plain_torch(device), watching(*names):
        run = _open_run(names, trust_remote_code=trust_remote_code, **opening)
        inputs = [folder for checkpoint in run for folder in checkpoint.folders]
        page = None if out is None else check_page(out, MARKER, *inputs, options.data, overwrite=overwrite)
        latest, architecture = run[-1], run[-1].architecture
        selector = selector_for(latest, options)
        windows = [window for window in selector.for_evaluation() if not window.answers]

        with scratch_folder() as scratch:
            measured = [measure_layers(_model(checkpoint, device), windows, scratch) for checkpoint in run]
            can_cool = architecture.family.target or architecture.is_target
            caps = sweep_caps(_model(latest, device), selector.for_caps(), options, scratch) if can_cool else []
    is_near_trouble = any(layer.finding == "spread" for layer in measured[-1])
    inspection = Inspection(
        model=latest.name,
        tokens=count_tokens(windows),
        layers=measured[-1],
        caps=caps,
        recommended_cap=lowest_free_cap(caps) if caps and is_near_trouble else None,
        history=list(map(_moment, run, measured)) if len(run) > 1 else [],
    )
    if page:
        _write(page, inspection)
        say(f"Wrote {out}")
    return inspection


def _open_run(names: Sequence[Name], **opening: Any) -> list[Checkpoint]:
    """In the order of their steps, since a shell lists checkpoint-1000 before checkpoint-200."""
    if not names:
        raise InputError("The list of models is empty.", "Name at least one.")
    run = [open_checkpoint(name, "any", **opening) for name in names]
    for checkpoint in run:
        if len({(c.architecture.depth, c.architecture.head_counts) for c in (run[0], checkpoint)}) > 1:
            cause = f"{run[0].name} and {checkpoint.name} differ in their layers or heads."
            raise InputError(cause, "Give checkpoints of one run, or inspect each alone.")
    return run if None in map(_step, run) else sorted(run, key=lambda checkpoint: _step(checkpoint) or 0)


def _step(checkpoint: Checkpoint) -> int | None:
    if "trainer_state.json" in checkpoint.given.sizes:
        step = read_json(checkpoint.given.fetch("trainer_state.json"), MAX_HISTORY_BYTES).get("global_step")
        return step if isinstance(step, int) else None
    numbered = re.search(r"(?:checkpoint|ckpt|step|iter)[-_]?(\d+)$", checkpoint.name)
    return int(numbered[1]) if numbered else None


def _model(checkpoint: Checkpoint, device: torch.device) -> Model:
    checkpoint = checkpoint.fetched()
    return Model(checkpoint.architecture, checkpoint.tensors, device)


def _moment(checkpoint: Checkpoint, layers: list[LayerInspection]) -> Moment:
    return Moment(
        model=checkpoint.name,
        step=_step(checkpoint),
        peak_logit=[layer.peak_logit for layer in layers],
        centred_peak=[layer.centred_peak for layer in layers],
    )


def _write(page: Path, inspection: Inspection) -> None:
    with machine_failures(page.parent):
        page.parent.mkdir(parents=True, exist_ok=True)
        with replacing(page) as scratch:
            scratch.write_text(render_page(inspection), encoding="utf-8")
