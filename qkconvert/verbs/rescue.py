"""Turn the best checkpoint of a diverging run into the first of a new run, with QK-norm."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from ..checkpoint.checkpoint import Checkpoint, Name
from ..checkpoint.run import Run, SavedStep
from ..devices import choose_device, plain_torch
from ..diagnosis.judging import Judgement
from ..diagnosis.measurements import TOKENS, Measurements, flaw_of
from ..engine.conversion import Converted
from ..errors import DamagedState, InputError, NotFinite
from ..location import Deleted, watching
from ..options import DataDtype, FitOptions, MaxKl, MaxLogit, RescueOptions
from ..output.destination import check_out
from ..output.new_run import NewRun
from ..output.staging import Stage
from ..output.writer import copy_model
from ..progress import say, warn
from ..results.diagnosis import Diagnosis
from ..results.plan import Plan
from ..results.record import Report
from ..results.rescue import Rescue
from ..results.resumption import Resumption
from ..resume.frameworks import settings_for
from ..resume.rates import peak_rate
from ..resume.run import ACCEPT_FLAG
from .convert import Converting
from .job import run_job

_NOTHING_TO_RESUME = "it holds no training state that fits the whole model, as after save_only_model or with LoRA"


def rescue(
    run: Name,
    out: Name,
    *,
    step: int | Literal["latest"] | None = None,
    learning_rate: float | Literal["auto"] | None = None,
    max_logit: MaxLogit = None,
    bias: bool | None = None,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: MaxKl = None,
    device: str | torch.device | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
    param_names: Name | None = None,
    allow_state_loss: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Rescue | Plan:
    """Convert the latest checkpoint of `run` from before any damage, with its training state, into the folder `out`.

    `run` is a run's output folder, or one checkpoint. The other arguments are the command's flags. The result's
    `passed` says whether to resume from the output, and its `verdict` says why. Bad input raises `InputError`.
    """
    text = {"data": data, "data_dtype": data_dtype, "tokens": tokens, "seq_len": seq_len, "max_kl": max_kl}
    options = FitOptions.checked(bias=bias, max_logit=max_logit, **text)
    wishes = RescueOptions.checked(step=step, learning_rate=learning_rate)
    device = choose_device(device)

    def attempt() -> Rescue | Plan:
        old_run = Run(run, "either", config, tokenizer, trust_remote_code)
        check_out(out, old_run.path, options.data, overwrite=overwrite)
        asked = old_run.at(wishes.step) if isinstance(wishes.step, int) else old_run.named
        measurements = Measurements(old_run, options.model_copy(update={"tokens": TOKENS}), device)
        rescuer = _Rescuer(measurements, options, wishes, device, Path(out).expanduser(), allow_state_loss, param_names)
        for job in rescuer.jobs(asked):
            try:
                with watching(job.saved.path):
                    result = run_job(job, out, overwrite=overwrite, dry_run=dry_run)
            except DamagedState as error:  # it shows only as the state is written, which spares reading it twice
                rescuer.pass_over(job.saved, error)
            else:
                return result if isinstance(result, Plan) else job.result(result, rescuer.passed_over)
        raise rescuer.errors[0]

    with plain_torch(device):
        try:
            return attempt()
        except Deleted:  # a trainer deletes one only once it has saved another
            if step is not None or not os.path.exists(os.path.expanduser(run)):  # noqa: PTH110, PTH111
                raise
        return attempt()


@dataclass
class _Rescuer:
    """Goes through a run's checkpoints, from the best to resume."""

    measurements: Measurements
    options: FitOptions
    wishes: RescueOptions
    device: torch.device
    out: Path
    allows_state_loss: bool
    param_names: Name | None
    passed_over: dict[str, str] = field(default_factory=dict)
    errors: list[InputError] = field(default_factory=list)

    def jobs(self, asked: SavedStep | None) -> Iterator["_Rescuing"]:
        """Those with all of their state, and then those whose weights alone are sound."""
        run, judgement = self.measurements.run, Judgement(self.measurements)
        candidates = [asked] if asked else run.steps[::-1] if self.wishes.step == "latest" else judgement.candidates()
        for saved in () if asked else reversed(run.steps[run.steps.index(judgement.last) + 1 :]):
            self.pass_over(saved, self.measurements.errors[saved])
        incomplete = []
        for saved in candidates:
            if saved.name in self.passed_over:
                continue
            try:
                with watching(saved.path):
                    job = self._job(saved, judgement)
                    gap = job.gap()
                    _check_finite(job.source, saved)
            except Deleted:
                raise
            except InputError as error:
                self.pass_over(saved, error)
                continue
            if gap:
                incomplete.append(job)
                self.passed_over[saved.name] = gap
            else:
                yield self._announced(job)
        for job in incomplete:
            gap = self.passed_over.pop(job.saved.name)
            if not self.allows_state_loss:
                job.run.refuse_losses()
                raise InputError(
                    f"{job.saved.path} can't be resumed from: {gap}.", f"Pass {ACCEPT_FLAG} to take what it has."
                )
            yield self._announced(job)

    def pass_over(self, saved: SavedStep, error: InputError) -> None:
        self.passed_over[saved.name] = flaw_of(error, saved)
        self.errors.append(error)

    def _job(self, saved: SavedStep, judgement: Judgement) -> "_Rescuing":
        run = self.measurements.run
        source = run.open(saved).downloaded()
        diagnosis, options = judgement.diagnosis(saved), self.options
        if options.max_logit is None and (diagnosis.blames_logits or source.architecture.has_qk_norm):
            options = options.model_copy(update={"max_logit": "auto"})
        new_run = NewRun.mirroring(self.out, run, saved)
        return _Rescuing(
            source,
            options,
            self.device,
            str(new_run.checkpoint),
            self.allows_state_loss,
            self.param_names,
            old_run=run,
            saved=saved,
            new_run=new_run,
            diagnosis=diagnosis,
            learning_rate=diagnosis.advised_rate if self.wishes.learning_rate == "auto" else self.wishes.learning_rate,
            logged_rates=judgement.log.values("learning_rate"),
        )

    def _announced(self, job: "_Rescuing") -> "_Rescuing":
        say(" ".join(job.diagnosis.findings))
        if self.wishes.learning_rate == "auto" and job.learning_rate is None:
            warn("The log shows no rise of the learning rate behind the trouble, so the rate stays as it is.")
        elif job.learning_rate is None and job.diagnosis.advised_rate:
            warn("The norms make that rate survivable, not good. To lower it, stop and add --learning-rate auto.")
        for name, flaw in self.passed_over.items():
            say(f"Passing over {name}: {flaw}.")
        say(f"Taking {job.saved.path}.")
        for part, place in job.old_run.borrowed[job.saved].items():
            say(f"Its {part} is taken from {place}.")
        return job


@dataclass(kw_only=True)
class _Rescuing(Converting):
    old_run: Run
    saved: SavedStep
    new_run: NewRun
    diagnosis: Diagnosis
    learning_rate: float | None
    logged_rates: list[float]

    @property
    def inputs(self) -> list[Path | str | None]:
        """A checkpoint that is a file may well lie in the working folder, where `--out` can do it no harm."""
        shared = self.saved.path.parent if self.saved.files else Path()
        return [*self.saved.files, *(each for each in super().inputs if each != shared)]

    def gap(self) -> str | None:
        """What its training state lacks."""
        if self.run.lost:
            return self.run.lost[0].cause
        return self.old_run.missing_part(self.saved) if self.run.optimizers else _NOTHING_TO_RESUME

    def plan(self, out: Path) -> Plan:
        self._rate_factor()
        return super().plan(out).model_copy(update={"diagnosis": self.diagnosis, "runtime_problems": {}})

    def write(self, stage: Stage, plan: Plan) -> Report:
        """A trainer would take any checkpoint for one to resume from, so without state there is none."""
        new_run = replace(self.new_run, path=stage.files)
        new_run.model_files.mkdir()
        report, converted = self.write_model(new_run.model_files, stage.state, plan)
        new_run.link_model()
        if self.run.resumes:
            self._write_checkpoint(new_run, converted, stage.state / "checkpoint")
        self.source.check_unchanged()
        return report

    def result(self, report: Report, passed_over: dict[str, str]) -> Rescue:
        new_run, script = self.new_run, replace(self.run.script, learning_rate=self.learning_rate)
        lines = script.for_run(str(new_run.path), str(new_run.model), str(new_run.checkpoint))
        resume = report.resume or Resumption(saved_by=script.saved_by, step=self.saved.step, carried=[], script=[])
        places = {"model": new_run.model, "run": new_run.path, "checkpoint": new_run.checkpoint}
        return Rescue(
            **dict(report.model_copy(update={"resume": resume.model_copy(update={"script": lines})})),
            checkpoint=str(self.saved.path),
            passed_over=passed_over,
            out=str(new_run.checkpoint if resume.resumes else new_run.model),
            model=str(new_run.model),
            diagnosis=self.diagnosis,
            learning_rate=self.learning_rate,
            settings=settings_for(self.saved.path, script, places),
        )

    def _write_checkpoint(self, new_run: NewRun, converted: Converted, scratch: Path) -> None:
        """One that was a file, or a few, is that again."""
        shutil.rmtree(scratch, ignore_errors=True)
        folder = scratch if self.saved.files else new_run.checkpoint
        copy_model(new_run.model_files, folder)
        self.run.write_state(folder, converted, self._rate_factor())
        self.run.restore_prefix(new_run.model_files, folder)
        self.source.inventory.copy_others(folder)
        new_run.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        for file in self.saved.files:
            with suppress(FileNotFoundError):  # it is among the losses
                (folder / file.name).rename(new_run.checkpoint.with_name(file.name))
        if self.run.script.saved_by != "trainer":
            for name, content in self.old_run.pointers_to(self.saved).items():
                new_run.checkpoint.with_name(name).write_text(content, encoding="utf-8")

    def _rate_factor(self) -> float:
        if self.learning_rate is None or not self.run.resumes:
            return 1
        if not (peak := peak_rate(self.run.optimizers, self.logged_rates)):
            raise InputError(f"{self.saved.path} states no learning rate.", "Leave out --learning-rate.")
        return self.learning_rate / peak


def _check_finite(source: Checkpoint, saved: SavedStep) -> None:
    """Measuring misses any weight that its text doesn't reach, such as an idle expert's."""
    for name, tensor in source.tensors.items():
        if tensor.dtype.itemsize > 1 and not all(block.isfinite().all() for block in tensor.rows()):
            raise NotFinite(f"{name} in {saved.name} holds NaN or infinity.", "Give --step an earlier checkpoint.")
