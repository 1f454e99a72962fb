"""Write a checkpoint again with QK-norm."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import __version__
from ..checkpoint.config import converted_fields, resolve
from ..checkpoint.destination import check_out
from ..checkpoint.folder import Checkpoint, open_checkpoint
from ..checkpoint.staging import Stage, staged
from ..checkpoint.tokenizer import copy_tokenizer
from ..checkpoint.writer import ModelWriter
from ..conversion import Conversion, ballast_fields
from ..corpus.selection import Corpus, Selector
from ..devices import choose_device
from ..errors import InputError
from ..options import DEFAULT_HEADROOM, FitOptions, Init, Recipe, Style
from ..preflight import layer_memory, make_plan, source_warnings, stream_bytes, weight_bytes
from ..progress import say, warn
from ..recipes import load_recipe
from ..report.card import write_card
from ..report.plan import Plan
from ..report.record import RECORD_FILE, Report, Source, read_record, write_record
from ..stream.decoder import Decoder

if TYPE_CHECKING:
    from ..healing import Course

_UNSEEN = "The weights are pickled, so their names, shapes and dtype can't be checked until they are downloaded."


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
    heal: bool = False,
    recipe: str | os.PathLike[str] | None = None,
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
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and (heal or recipe):
        raise InputError("Conversion runs in one process.", "Convert first, then launch `heal` on the result.")
    options = FitOptions.checked(
        style=style, init=init, headroom=headroom, data=data, tokens=tokens, seq_len=seq_len, max_kl=max_kl
    )
    settings = load_recipe(recipe) if heal or recipe is not None else None
    device = choose_device(device)
    checkpoint = open_checkpoint(source, revision=revision, trust_remote_code=trust_remote_code)
    out = check_out(out, checkpoint.location.folder, options.data, overwrite=overwrite)
    corpus = Selector(checkpoint.tokenizer, checkpoint.config, options).for_fit()
    unseen = [_UNSEEN] if dry_run and checkpoint.assume_unseen_weights() else []
    memory, scratch = layer_memory(checkpoint, corpus), stream_bytes(checkpoint, corpus)
    if course := settings and _plan_healing(checkpoint, settings, options):
        memory = max(memory, course.memory_bytes(checkpoint, device))
        scratch += weight_bytes(checkpoint) + course.scratch_bytes(checkpoint)
    plan = make_plan(
        checkpoint,
        converted_fields(checkpoint.config, checkpoint.raw_config, style),
        corpus,
        out,
        device,
        memory_bytes=memory,
        scratch_bytes=scratch,
        warnings=unseen + source_warnings(checkpoint) + corpus.warnings,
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
    write = partial(_write, checkpoint, origin, corpus, options, device, plan.warnings)
    if not course:
        with staged(out, job, overwrite) as stage:
            return write(stage)
    with staged(
        out, job | {"recipe": course.recipe.model_dump(), "more": course.corpus.used().digest}, overwrite
    ) as stage:
        unhealed = stage.state / "unhealed"
        if not unhealed.exists():
            with staged(unhealed, job, overwrite=False) as inner:
                write(inner)
        return _heal(unhealed, checkpoint, course, options, device, stage)


def _plan_healing(checkpoint: Checkpoint, recipe: Recipe, options: FitOptions) -> "Course":
    from ..healing import Course  # peft and accelerate take seconds to import

    return Course.plan(checkpoint, recipe, options.data)


def _heal(
    folder: Path, source: Checkpoint, course: "Course", options: FitOptions, device: torch.device, stage: Stage
) -> Report:
    from ..healing import Healer
    from ..training.launch import make_accelerator

    student = open_checkpoint(folder, converted=True, trust_remote_code=source.trust_remote_code)
    healer = Healer(student, source, course, stage)
    history = healer.train(make_accelerator(device, (), folder))
    return healer.write(history, read_record(folder / RECORD_FILE), options.kl_limit, device, base=None)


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
