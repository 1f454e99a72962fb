"""Measure a model's attention logits, head by head, or diagnose a run."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import torch

from ..checkpoint.checkpoint import Checkpoint, Name, open_checkpoint
from ..checkpoint.run import Run, SavedStep
from ..data.images import selector_for
from ..data.windows import count_tokens
from ..devices import choose_device, plain_torch
from ..diagnosis.judging import Judgement
from ..diagnosis.measurements import TOKENS, Measurements, plain_windows
from ..engine.cap_sweep import lowest_free_cap, sweep_caps
from ..engine.measuring import measure_layers
from ..engine.model import Model
from ..errors import InputError, machine_failures
from ..files import MAX_HISTORY_BYTES, read_json, replacing, scratch_folder
from ..formats.parts import TRAINER_STATE, step_in_name
from ..location import watching
from ..options import DataDtype, FitOptions
from ..output.destination import check_page
from ..output.page import MARKER, render_page
from ..progress import say
from ..results.inspection import Inspection, Moment

_MOST_LOG_ENTRIES = 1000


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
    """Measure a decoder, a run's folder or a list of checkpoints, and write an HTML page to `out` if that is given."""
    options = FitOptions.checked(data=data, data_dtype=data_dtype, tokens=tokens, seq_len=seq_len)
    device = choose_device(device)
    opening: dict[str, Any] = {"tokenizer": tokenizer, "config": config, "trust_remote_code": trust_remote_code}
    names = [model] if isinstance(model, str | os.PathLike) else list(model)
    is_local = len(names) == 1 and not revision and os.path.exists(os.path.expanduser(names[0]))  # noqa: PTH110, PTH111

    def page_beside(*inputs: Path) -> Path | None:
        return None if out is None else check_page(out, MARKER, *inputs, options.data, overwrite=overwrite)

    with plain_torch(device):
        run = Run(names[0], "any", **opening) if is_local else None
        if run and not run.named:
            page = page_beside(run.path)
            inspection = _inspect_run(run, options, device)
        else:
            with watching(*names):
                models = [run.open(run.named)] if run and run.named else _open_all(names, revision=revision, **opening)
                page = page_beside(*(folder for checkpoint in models for folder in checkpoint.folders))
                inspection = _inspect_models(models, options, device)
    if page:
        _write(page, inspection)
        say(f"Wrote {out}")
    return inspection


def _inspect_run(run: Run, options: FitOptions, device: torch.device) -> Inspection:
    measurements = Measurements(run, options.model_copy(update={"tokens": options.tokens or TOKENS}), device)
    judgement = Judgement(measurements)
    rows = {}
    for saved in run.steps:
        moment = measurements.of(saved)
        flaw = moment.flaw or _gap_in_state(run, saved)
        rows[saved] = moment.model_copy(update={"flaw": flaw, "logged": judgement.log.at(saved.step)})
    measurable = [saved for saved in judgement.candidates() if saved in measurements.layers]
    chosen = next((saved for saved in measurable if not rows[saved].flaw), measurable[0])
    entries = judgement.log.entries
    stride = 1 + len(entries) // _MOST_LOG_ENTRIES
    return Inspection(
        model=str(run.path),
        tokens=count_tokens(measurements.windows),
        layers=measurements.layers[judgement.last],
        history=list(rows.values()),
        diagnosis=judgement.diagnosis(chosen),
        log=[entry for index, entry in enumerate(entries) if index % stride == 0 or entry.peak_logit],
    )


def _gap_in_state(run: Run, saved: SavedStep) -> str | None:
    return next((lost.cause for lost in saved.inventory.parts.damage), None) or run.missing_part(saved)


def _inspect_models(models: list[Checkpoint], options: FitOptions, device: torch.device) -> Inspection:
    latest, architecture = models[-1], models[-1].architecture
    windows, history = plain_windows(latest, options), []
    with scratch_folder() as scratch:
        for checkpoint in models:
            title = f"Measuring {PurePath(checkpoint.name).name}"
            layers, loss = measure_layers(_model(checkpoint, device), windows, scratch, title)
            history.append(Moment.of(checkpoint.name, _step(checkpoint) if len(models) > 1 else None, layers, loss))
        can_cool = architecture.family.target or architecture.is_target
        caps = (
            sweep_caps(_model(latest, device), selector_for(latest, options).for_caps(), options, scratch)
            if can_cool
            else []
        )
    is_near_trouble = any(layer.finding == "spread" for layer in layers)
    return Inspection(
        model=latest.name,
        tokens=count_tokens(windows),
        layers=layers,
        caps=caps,
        recommended_cap=lowest_free_cap(caps) if caps and is_near_trouble else None,
        history=history if len(models) > 1 else [],
    )


def _open_all(names: Sequence[Name], **opening: Any) -> list[Checkpoint]:
    """In the order of their steps, since a shell lists checkpoint-1000 before checkpoint-200."""
    if not names:
        raise InputError("The list of models is empty.", "Name at least one.")
    models = [open_checkpoint(name, "any", **opening) for name in names]
    for checkpoint in models:
        if len({(c.architecture.depth, c.architecture.head_counts) for c in (models[0], checkpoint)}) > 1:
            cause = f"{models[0].name} and {checkpoint.name} differ in their layers or heads."
            raise InputError(cause, "Give checkpoints of one run, or inspect each alone.")
    return models if None in map(_step, models) else sorted(models, key=lambda checkpoint: _step(checkpoint) or 0)


def _step(checkpoint: Checkpoint) -> int | None:
    if TRAINER_STATE in checkpoint.given.sizes:
        step = read_json(checkpoint.given.fetch(TRAINER_STATE), MAX_HISTORY_BYTES).get("global_step")
        return step if isinstance(step, int) else None
    return step_in_name(PurePath(checkpoint.name).name)


def _model(checkpoint: Checkpoint, device: torch.device) -> Model:
    checkpoint = checkpoint.downloaded()
    return Model(checkpoint.architecture, checkpoint.tensors, device)


def _write(page: Path, inspection: Inspection) -> None:
    with machine_failures(page.parent):
        page.parent.mkdir(parents=True, exist_ok=True)
        with replacing(page) as scratch:
            scratch.write_text(render_page(inspection), encoding="utf-8")
