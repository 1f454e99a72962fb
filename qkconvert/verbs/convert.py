"""Write a checkpoint again with QK-norm."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.config import converted_fields, resolve
from ..checkpoint.folder import Checkpoint, open_checkpoint
from ..devices import choose_device
from ..engine.conversion import Conversion, ballast_fields
from ..engine.decoder import Decoder
from ..errors import InputError
from ..healing.healer import Course, Healer
from ..healing.launch import make_accelerator
from ..healing.recipes import load_recipe
from ..options import DEFAULT_HEADROOM, FitOptions, Init, Style
from ..output.card import write_card
from ..output.destination import check_out
from ..output.preflight import layer_memory, make_plan, source_warnings, stream_bytes, weight_bytes
from ..output.staging import Stage, staged
from ..output.tokenizer import copy_tokenizer
from ..output.writer import ModelWriter
from ..progress import say, warn
from ..results.plan import Plan
from ..results.record import RECORD_FILE, Report, Source, read_record, write_record
from ..text.selection import Corpus, Selector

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
    options = FitOptions.checked(
        style=style, init=init, headroom=headroom, data=data, tokens=tokens, seq_len=seq_len, max_kl=max_kl
    )
    healing = load_recipe(recipe) if heal or recipe is not None else None
    if healing and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("Conversion runs in one process.", "Convert first, then launch `heal` on the result.")
    device = choose_device(device)
    checkpoint = open_checkpoint(source, revision=revision, trust_remote_code=trust_remote_code)
    out = check_out(out, checkpoint.location.folder, options.data, overwrite=overwrite)
    corpus = Selector(checkpoint.tokenizer, checkpoint.config, options).for_fit()
    job = _Job(checkpoint, options, corpus, device, Course.plan(checkpoint, healing, options.data) if healing else None)

    plan = job.plan(out, dry_run)
    for warning in plan.warnings:
        warn(warning)
    if dry_run:
        return plan

    say(f"Converting {plan.source} on {device}, with {plan.text.tokens:,} calibration tokens.")
    checkpoint.fetch()
    with staged(out, job.identity(), overwrite) as stage:
        return job.write_healed(stage, job.course, plan.warnings) if job.course else job.write(stage, plan.warnings)


@dataclass
class _Job:
    source: Checkpoint
    options: FitOptions
    corpus: Corpus
    device: torch.device
    course: Course | None

    @cached_property
    def origin(self) -> Source:
        return self.source.describe()

    def fields(self) -> dict[str, Any]:
        return converted_fields(self.source.config, self.source.raw_config, self.options.style)

    def plan(self, out: Path, dry_run: bool) -> Plan:
        source, corpus = self.source, self.corpus
        unseen = [_UNSEEN] if dry_run and source.assume_unseen_weights() else []
        warnings = unseen + source_warnings(source) + corpus.warnings
        memory, scratch = layer_memory(source, corpus), stream_bytes(source, corpus)
        if self.course:
            memory = max(memory, self.course.memory_bytes(source, self.device))
            scratch += weight_bytes(source) + self.course.scratch_bytes(source)
        return make_plan(
            source,
            self.fields(),
            corpus,
            out,
            self.device,
            memory_bytes=memory,
            scratch_bytes=scratch,
            warnings=warnings,
        )

    def identity(self) -> list[Any]:
        """If any of this changes, earlier progress is void."""
        model = [self.source.file_stamps(), self.origin.model_dump()]
        return [model, self.options.model_dump(), self.corpus.used().digest, self.course and self.course.identity()]

    def write(self, stage: Stage, warnings: list[str]) -> Report:
        source, fields = self.source, self.fields()
        config = resolve(fields)
        copy_tokenizer(source.location, source.tokenizer, stage.files, config, source.trust_remote_code)
        writer = ModelWriter(source, stage.files)
        before, after = (Decoder(c, source.weights, self.device) for c in (source.config, config))
        conversion = Conversion(before, after, self.corpus, self.options, stage.state)
        report = conversion.run(writer.write_layer, self.origin, warnings)
        writer.write_rest()
        write_card(stage.files, report, source, fields)
        write_record(stage.files, report)
        writer.write_config(fields | ballast_fields(report))
        return report

    def write_healed(self, stage: Stage, course: Course, warnings: list[str]) -> Report:
        unhealed = stage.state / "unhealed"
        if not unhealed.exists():
            with staged(unhealed, self.identity(), overwrite=False) as inner:
                self.write(inner, warnings)
        student = open_checkpoint(unhealed, converted=True, trust_remote_code=self.source.trust_remote_code)
        healer = Healer(student, self.source, course, stage)
        history = healer.train(make_accelerator(self.device, (), unhealed))
        return healer.write(history, read_record(unhealed / RECORD_FILE), self.options.kl_limit, self.device, base=None)
