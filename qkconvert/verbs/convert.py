"""Write a checkpoint again with QK-norm."""

import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any, ClassVar

import torch

from ..checkpoint.checkpoint import Checkpoint, Name, open_checkpoint
from ..checkpoint.config import resolve, without_target
from ..checkpoint.export_features import export_features_of
from ..checkpoint.identity import fingerprint
from ..data.images import selector_for
from ..data.selection import Corpus
from ..devices import choose_device, plain_torch
from ..engine.conversion import Converted
from ..engine.decisions import convert_model
from ..engine.model import Model
from ..engine.template import OtherConversion
from ..errors import InputError
from ..families.family import RawConfig
from ..families.runtimes import runtime_problems, where_it_runs
from ..families.translation import converted_fields
from ..healing.healer import Healer
from ..healing.launch import Trackers, accelerator_on, tracker_names
from ..healing.plan import HealingPlan
from ..healing.recipes import load_recipe
from ..lazy import total_bytes
from ..location import watching
from ..options import DEFAULT_HEADROOM, DataDtype, FitOptions, Init, MaxKl, MaxLogit, Style
from ..output.job_record import JobRecord
from ..output.manifest import MODEL_ALONE
from ..output.preflight import conversion_scratch, conversion_seconds, layer_memory, make_plan, source_warnings
from ..output.resumption import what_it_is
from ..output.staging import Stage, staged
from ..output.tables import duration
from ..output.tokenizer import copy_tokenizer
from ..output.writer import copy_model, fetch_auxiliary_files, write_description, write_weights
from ..progress import say
from ..results.plan import Plan
from ..results.record import Report
from ..resume.run import SavedRun
from .job import Job, run_job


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
        template = None
        if like is not None:
            other = open_checkpoint(like, "converted", trust_remote_code=trust_remote_code)
            template = OtherConversion.checked(other, checkpoint)
            options = template.options_for(checkpoint.architecture, options)
        job = Converting(checkpoint, options, device, str(out), allow_state_loss, param_names, template)
        if healing:
            healing_plan = HealingPlan.plan(checkpoint, healing, recipe, options)
            job = _ConvertingAndHealing(**vars(job), healing_plan=healing_plan, log_with=log_with)
        result = run_job(job, out, overwrite=overwrite, dry_run=dry_run)
    if isinstance(result, Report):
        say(f"Wrote {out}. {what_it_is(out, result)}{job.where_it_runs}")
    return result


@dataclass
class Converting(Job[Report]):
    """One conversion, of a model or of a run's checkpoint."""

    source: Checkpoint
    options: FitOptions
    device: torch.device
    out: str  # as it was given
    allows_state_loss: bool
    param_names: Name | None
    like: OtherConversion | None = None

    heals: ClassVar[bool] = False

    @property
    def inputs(self) -> list[Path | str | None]:
        return [*self.source.folders, *(self.like.checkpoint.folders if self.like else ()), self.options.data]

    @cached_property
    def corpus(self) -> Corpus:
        return selector_for(self.source, self.options).for_fit()

    @cached_property
    def fields(self) -> RawConfig:
        """The output's config. It changes if the conversion turns out to need biases."""
        source, options = self.source, self.options
        with without_target(source.name):
            return converted_fields(source.architecture, source.raw_config, options.style, bool(options.bias))

    @cached_property
    def run(self) -> SavedRun:
        return SavedRun(self.source, resolve(self.fields), self.heals, self.param_names)

    @property
    def where_it_runs(self) -> str:
        return where_it_runs(runtime_problems(self.fields, export_features_of(self.source)))

    def plan(self, out: Path) -> Plan:
        source, corpus, warnings = self.source, self.corpus, self._warnings()
        self._refuse_losses()
        memory, scratch = self._needs()
        plan = make_plan(
            source,
            self.fields,
            corpus,
            out,
            self.device,
            memory_bytes=memory,
            scratch_bytes=scratch,
            warnings=warnings,
        )
        seconds = conversion_seconds(source, corpus, self.device)
        return plan.model_copy(update={"seconds": seconds, "resume": self.run.summary(self.out)})

    def begin(self, plan: Plan) -> None:
        takes, tokens = duration(plan.seconds or 0), plan.text.tokens
        say(f"Converting {plan.source} on {self.device}, with {tokens:,} calibration tokens. It takes {takes}.")
        fetch_auxiliary_files(self.source)
        planned_for, self.source = self.source.architecture, self.source.downloaded()
        if self.source.architecture is not planned_for:  # its head turned out not to be tied
            del self.fields, self.run

    def record(self) -> JobRecord:
        return self._record([self.source.file_stamps(), self.source.describe().digest])

    def write(self, stage: Stage, plan: Plan) -> Report:
        report, converted = self.write_model(stage.files, stage.state, plan)
        if self.run.resumes:
            copy_model(stage.files, stage.files / MODEL_ALONE)
        self.run.write_state(stage.files, converted)
        self.source.check_unchanged()
        return report

    def write_model(self, folder: Path, scratch: Path, plan: Plan) -> tuple[Report, Converted]:
        source, planned = self.source, resolve(self.fields)
        copy_tokenizer(source.tokenizer_location, source.tokenizer, folder, planned.config, source.trust_remote_code)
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
        self.fields = converted.fields
        if resolve(self.fields).has_qk_bias != planned.has_qk_bias:
            del self.run
            self._refuse_losses()
        report = converted.report.model_copy(update={"warnings": plan.warnings, "resume": self.run.summary(self.out)})
        write_description(folder, source, self.fields, report)
        return report, converted

    def _refuse_losses(self) -> None:
        if not self.allows_state_loss:
            self.run.refuse_losses()

    def _needs(self) -> tuple[int, int]:
        """Bytes of memory, and of disk beside the output's weights."""
        memory = max(layer_memory(self.source, self.corpus, self.device), self.run.memory_bytes)
        return memory, conversion_scratch(self.source, self.corpus) + self.run.disk_bytes

    def _warnings(self) -> list[str]:
        warnings = source_warnings(self.source) + self.run.warnings + self.corpus.warnings
        if (best := self.run.best_checkpoint) and PurePath(self.out).name != f"checkpoint-{self.run.step}":
            warnings.append(
                f"The run's best checkpoint, {best}, has no norms, so the resumed Trainer won't count it as its best. "
                "Resume with the new output_dir that is printed at the end, where save_total_limit can't delete it."
            )
        return warnings

    def _record(self, weights: list[Any]) -> JobRecord:
        options = self.options.model_dump(exclude_defaults=True, exclude={"max_kl"})
        like = {"model given as --like": self.like.fingerprint()} if self.like else {}
        return JobRecord(
            heals=False,
            models={"source": weights, "source's config": self.source.raw_config} | like,
            asked={"options": options},
            resolved={"options": options, "text": self.corpus.used().digest},
        )


@dataclass(kw_only=True)
class _ConvertingAndHealing(Converting):
    healing_plan: HealingPlan
    log_with: Trackers

    heals = True

    def plan(self, out: Path) -> Plan:
        return super().plan(out).model_copy(update={"healing": self.healing_plan.training})

    def record(self) -> JobRecord:
        """Healing outlives a copy of the source, so that goes by its content."""
        own, healing = self._record([fingerprint(self.source.tensors)]), self.healing_plan
        changes = {"heals": True, "asked": own.asked | healing.asked, "resolved": own.resolved | healing.resolved}
        return own.model_copy(update=changes)

    def write(self, stage: Stage, plan: Plan) -> Report:
        unhealed = stage.state / "unhealed"
        if not unhealed.exists():
            with staged(unhealed, super().record(), overwrite=False) as inner:
                super().write(inner, plan)
        student = open_checkpoint(unhealed, "converted", trust_remote_code=self.source.trust_remote_code)
        self.fields = student.raw_config
        resumption = SavedRun(self.source, student.architecture, True, self.param_names).summary(self.out)
        healer = Healer(student, self.source, self.healing_plan, stage, resumption)
        with accelerator_on(self.device, self.log_with, Path(plan.out)) as accelerator:
            history = healer.train(accelerator)
        return healer.write(history, self.options, self.device, base=None)

    def _needs(self) -> tuple[int, int]:
        (memory, scratch), healing = super()._needs(), self.healing_plan
        scratch += total_bytes(self.source.weights) + self.run.disk_bytes + healing.scratch_bytes(self.source)
        return max(memory, healing.memory_bytes(self.source, self.device)), scratch
