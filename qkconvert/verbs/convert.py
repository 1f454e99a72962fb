"""Write a checkpoint again with QK-norm."""

import os
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..checkpoint.config import converted_fields, resolve
from ..checkpoint.folder import Checkpoint, open_checkpoint
from ..checkpoint.staging import Stage, check_out, staged
from ..checkpoint.tokenizer import copy_tokenizer
from ..checkpoint.writer import ModelWriter
from ..conversion import Conversion, ballast_fields
from ..corpus.selection import Corpus, Selector
from ..devices import choose_device
from ..options import DEFAULT_HEADROOM, FitOptions, Init, Style
from ..preflight import layer_memory, make_plan, source_warnings, stream_bytes
from ..progress import say, warn
from ..report.card import write_card
from ..report.plan import Plan
from ..report.record import Report, Source, write_record
from ..stream.decoder import Decoder


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    style: Style = "qwen3",
    init: Init = "ballast",
    headroom: float = DEFAULT_HEADROOM,
    data: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report | Plan:
    """Add QK-norm to `source` (a folder, a hub id or an alias) and write the result to the folder `out`.

    The arguments are the command's flags. Returns the self-check, whose `passed` is false if KL is above `max_kl`;
    the output is kept either way. A dry run returns the plan and writes nothing. Bad input raises `InputError`.
    """
    options = FitOptions.checked(
        style=style, init=init, headroom=headroom, data=data, tokens=tokens, seq_len=seq_len, max_kl=max_kl
    )
    device = choose_device(device)
    checkpoint = open_checkpoint(source, revision=revision, trust_remote_code=trust_remote_code)
    out = check_out(out, checkpoint.location.folder, options.data, overwrite=overwrite)
    corpus = Selector(checkpoint.tokenizer, checkpoint.config, options).for_fit()
    plan = make_plan(
        checkpoint,
        converted_fields(checkpoint.config, checkpoint.raw_config, style),
        corpus,
        out,
        device,
        memory_bytes=layer_memory(checkpoint, corpus),
        scratch_bytes=stream_bytes(checkpoint, corpus),
        warnings=source_warnings(checkpoint) + corpus.warnings,
    )
    for warning in plan.warnings:
        warn(warning)
    if dry_run:
        return plan

    say(f"Converting {plan.source} on {device}, with {plan.text.tokens:,} calibration tokens.")
    checkpoint.fetch()
    origin = checkpoint.describe()
    job = {"version": __version__, "source": checkpoint.file_stamps(), "origin": origin.model_dump()}
    job |= {"options": options.model_dump(), "text": plan.text.digest}
    with staged(out, job, overwrite) as stage:
        return _write(checkpoint, origin, corpus, options, device, plan.warnings, stage)


def _write(
    checkpoint: Checkpoint,
    origin: Source,
    corpus: Corpus,
    options: FitOptions,
    device: torch.device,
    warnings: list[str],
    stage: Stage,
) -> Report:
    fields = converted_fields(checkpoint.config, checkpoint.raw_config, options.style)
    config = resolve(fields)
    copy_tokenizer(checkpoint.location, checkpoint.tokenizer, stage.files, config, checkpoint.trust_remote_code)
    writer = ModelWriter(checkpoint, stage.files)
    source, target = (Decoder(c, checkpoint.weights, device) for c in (checkpoint.config, config))
    report = Conversion(source, target, corpus, options, stage.state).run(writer.write_layer, origin, warnings)
    writer.write_rest()
    write_card(stage.files, report, checkpoint, fields)
    write_record(stage.files, report)
    writer.write_config(fields | ballast_fields(report))
    return report
