"""Write a checkpoint again with QK-norm."""

import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.config import resolve, without_target
from ..checkpoint.export_features import export_features_of
from ..checkpoint.folder import Checkpoint, Name, open_checkpoint
from ..checkpoint.identity import fingerprint
from ..checkpoint.location import watching
from ..devices import choose_device, plain_torch
from ..engine.decisions import convert_model
from ..engine.model import Model
from ..engine.template import OtherConversion
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.family import RawConfig
from ..families.runtimes import runtime_problems, where_it_runs
from ..families.translation import converted_fields
from ..files import read_json
from ..healing.healer import Healer
from ..healing.launch import Trackers, accelerator_on, tracker_names
from ..healing.plan import HealingPlan
from ..healing.recipes import load_recipe
from ..images.selection import selector_for
from ..options import DEFAULT_HEADROOM, DataDtype, FitOptions, Init, MaxKl, MaxLogit, Style
from ..output.destination import check_out
from ..output.duration import conversion_seconds
from ..output.job import Job
from ..output.manifest import MODEL_ALONE
from ..output.preflight import conversion_scratch, layer_memory, make_plan
from ..output.resumption import what_it_is
from ..output.staging import Stage, staged
from ..output.tables import duration
from ..output.tokenizer import copy_tokenizer
from ..output.warnings import source_warnings
from ..output.writer import copy_model, fetch_auxiliary_files, write_the_rest, write_weights
from ..progress import say, warn
from ..results.plan import Plan
from ..results.record import Report
from ..resume.run import SavedRun
from ..text.selection import Corpus


def convert(
    source: Name,
    out: Name,
    *,
    style: Style = "qwen3",
    init: Init = "ballast",
    headroom: float = DEFAULT_HEADROOM,
    bias: bool | None = None,
    max_logit: MaxLogit = None,
    like: Name | None = None,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    heal: bool = False,
    recipe: Name | None = None,
    log_with: Trackers = (),
    max_kl: MaxKl = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
    param_names: Name | None = None,
    allow_state_loss: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report | Plan:
    """Add QK-norm to `source` (a folder, a hub id or an alias) and write the result to the folder `out`.

    The arguments are the command's flags. Returns the self-check. The output is kept even if its `passed` is false.
    A dry run returns the plan and writes nothing. Bad input raises `InputError`.
    """
    text = {"data": data, "data_dtype": data_dtype, "tokens": tokens, "seq_len": seq_len, "max_kl": max_kl}
    options = FitOptions.checked(style=style, init=init, headroom=headroom, bias=bias, max_logit=max_logit, **text)
    healing = load_recipe(recipe) if heal or recipe is not None else None
    if healing and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("Conversion runs in one process.", "Convert first, then launch `heal` on the result.")
    if tracker_names(log_with) and not healing:
        raise InputError("--log-with logs the steps of healing.", "Add --heal, or leave it out.")
    device = choose_device(device)
    opening: dict[str, Any] = {"revision": revision, "tokenizer": tokenizer, "config": config}
    opening["trust_remote_code"] = trust_remote_code

    with plain_torch(device), watching(source):
        checkpoint = open_checkpoint(source, "either" if options.asks_for_cap and like is None else "source", **opening)
        checkpoint = checkpoint.for_dry_run() if dry_run else checkpoint
        inputs, template = checkpoint.folders, None
        if like is not None:
            other = open_checkpoint(like, "converted", trust_remote_code=trust_remote_code)
            template = OtherConversion.checked(other, checkpoint)
            inputs, options = inputs + other.folders, template.options_for(checkpoint.architecture, options)
        path = check_out(out, *inputs, options.data, overwrite=overwrite)
        corpus = selector_for(checkpoint, options).for_fit()
        healing_plan = HealingPlan.plan(checkpoint, healing, recipe, options) if healing else None
        work = Work(
            checkpoint, options, corpus, device, str(out), allow_state_loss, param_names, healing_plan, template
        )
        plan = work.plan(path)
        if dry_run:
            return plan

        work = work.begun(plan)
        with staged(path, work.job(healing_plan), overwrite) as stage:
            if healing_plan:
                report = work.write_healed(stage, healing_plan, plan.warnings, log_with, path)
            else:
                report = work.write(stage.files, stage.state, plan.warnings)
        say(f"Wrote {out}. {what_it_is(out, report)}{work.where_it_runs(path)}")
        return report


@dataclass
class Work:
    """One conversion, of a model or of a run's checkpoint."""

    source: Checkpoint
    options: FitOptions
    corpus: Corpus
    device: torch.device
    out: str  # as it was given
    allows_state_loss: bool
    param_names: Name | None
    healing_plan: HealingPlan | None = None
    like: OtherConversion | None = None

    @cached_property
    def fields(self) -> RawConfig:
        """The output's config, unless the conversion turns out to need biases."""
        source, options = self.source, self.options
        with without_target(source.name):
            return converted_fields(source.architecture, source.raw_config, options.style, bool(options.bias))

    @cached_property
    def run(self) -> SavedRun:
        return self._plan_run(resolve(self.fields))

    def run_into(self, target: Architecture) -> SavedRun:
        """The saved run, for the class that the conversion settled on."""
        is_as_planned = target.has_qk_bias == resolve(self.fields).has_qk_bias
        return self.run if is_as_planned else self._plan_run(target)

    def _plan_run(self, target: Architecture) -> SavedRun:
        run = SavedRun(self.source, target, self.out, heals=self.healing_plan is not None, names_file=self.param_names)
        if not self.allows_state_loss:
            run.refuse_losses()
        return run

    def plan(self, out: Path) -> Plan:
        source, corpus = self.source, self.corpus
        fields, warnings = self.fields, source_warnings(source) + self.run.warnings + corpus.warnings
        memory, scratch = layer_memory(source, corpus, self.device), conversion_scratch(source, corpus)
        memory, scratch = max(memory, self.run.memory_bytes), scratch + self.run.disk_bytes
        if self.healing_plan:
            memory = max(memory, self.healing_plan.memory_bytes(source, self.device))
            scratch += source.weights.nbytes + self.run.disk_bytes + self.healing_plan.scratch_bytes(source)
        plan = make_plan(
            source, fields, corpus, out, self.device, memory_bytes=memory, scratch_bytes=scratch, warnings=warnings
        )
        for warning in warnings:
            warn(warning)
        training = self.healing_plan.training if self.healing_plan else None
        return plan.model_copy(update={"seconds": conversion_seconds(source, corpus, self.device), "healing": training})

    def begun(self, plan: Plan) -> "Work":
        """With all of its files at hand."""
        takes, tokens = duration(plan.seconds or 0), plan.text.tokens
        say(f"Converting {plan.source} on {self.device}, with {tokens:,} calibration tokens. It takes {takes}.")
        fetch_auxiliary_files(self.source)
        return replace(self, source=self.source.fetched())

    def where_it_runs(self, out: Path) -> str:
        return where_it_runs(runtime_problems(read_json(out / "config.json"), export_features_of(self.source)))

    def job(self, healing_plan: HealingPlan | None = None) -> Job:
        source, options = self.source, self.options.model_dump(exclude_defaults=True, exclude={"max_kl"})
        weights = [fingerprint(source.tensors)] if healing_plan else [source.file_stamps(), source.describe().digest]
        like = {"model given as --like": self.like.fingerprint()} if self.like else {}
        return Job(
            heals=healing_plan is not None,
            models={"source": weights, "source's config": source.raw_config} | like,
            asked={"options": options} | (healing_plan.asked if healing_plan else {}),
            resolved={"options": options, "text": self.corpus.used().digest}
            | (healing_plan.resolved if healing_plan else {}),
        )

    def write(self, folder: Path, scratch: Path, warnings: list[str], model_alone: Path | None = None) -> Report:
        """If `folder` gets training state, the model alone goes to `model_alone`, or else to a folder inside it."""
        source, config = self.source, resolve(self.fields).config
        copy_tokenizer(source.tokenizer_location, source.tokenizer, folder, config, source.trust_remote_code)
        converted = convert_model(
            Model(source.architecture, source.tensors, self.device),
            source.raw_config,
            source.describe(),
            self.corpus,
            self.options,
            scratch,
            is_training=self.run.exists,
            like=self.like,
            write=partial(write_weights, folder, source),
        )
        run = self.run_into(resolve(converted.fields))
        report = converted.report.model_copy(update={"warnings": warnings, "resume": run.summary()})
        write_the_rest(folder, source, converted.fields, report)
        if model_alone or run.resumes:
            copy_model(folder, model_alone or folder / MODEL_ALONE)
        run.write_state(folder, converted)
        source.check_unchanged()
        return report

    def write_healed(
        self, stage: Stage, healing_plan: HealingPlan, warnings: list[str], log_with: Trackers, out: Path
    ) -> Report:
        unhealed = stage.state / "unhealed"
        if not unhealed.exists():
            with staged(unhealed, self.job(healing_plan=None), overwrite=False) as inner:
                self.write(inner.files, inner.state, warnings)
        student = open_checkpoint(unhealed, "converted", trust_remote_code=self.source.trust_remote_code)
        healer = Healer(student, self.source, healing_plan, stage, self.run_into(student.architecture))
        with accelerator_on(self.device, log_with, out) as accelerator:
            history = healer.train(accelerator)
        return healer.write(history, self.options, self.device, base=None)
