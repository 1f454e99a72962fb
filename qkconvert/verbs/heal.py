"""Remove what error is left in a converted model."""

from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator

from ..checkpoint.checkpoint import Checkpoint, Name, open_checkpoint
from ..checkpoint.identity import fingerprint
from ..checkpoint.tokenizer import tokenizer_difference
from ..devices import choose_device, plain_torch
from ..engine.comparison import changed_settings, changed_tensors
from ..engine.pairs import open_recorded_source, open_source_of
from ..errors import InputError
from ..healing.healer import Healer
from ..healing.launch import Trackers, accelerator_on
from ..healing.plan import HealingPlan
from ..healing.recipes import load_recipe
from ..location import watching
from ..options import DataDtype, MaxKl, TextOptions
from ..output.destination import check_out
from ..output.job_record import JobRecord
from ..output.preflight import make_plan
from ..output.resumption import what_it_is
from ..output.staging import Stage
from ..progress import say
from ..results.plan import Plan
from ..results.record import RECORD_FILE, Report
from ..resume.run import ACCEPT_FLAG, SavedRun
from .job import Job, run_job

_NAME_IT = "Give --teacher the model that it was converted from."


def heal(
    model: Name,
    out: Name,
    *,
    recipe: Name | None = None,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    teacher: Name | None = None,
    max_kl: MaxKl = None,
    log_with: Trackers = (),
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    allow_state_loss: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report | Plan | None:
    """Train LoRA and the gains of the converted `model` towards its source, and write the merged model to `out`.

    The arguments are the command's flags. Returns the self-check, or the plan of a dry run. Under `accelerate launch`,
    every process calls this, and all but the main one get None. Bad input raises `InputError`.
    """
    options = TextOptions.checked(data=data, data_dtype=data_dtype, tokens=tokens, max_kl=max_kl)
    settings = load_recipe(recipe, tokens=tokens)
    device = choose_device(device)
    with plain_torch(device), watching(model):
        student = open_checkpoint(model, "converted", trust_remote_code=trust_remote_code)
        source = _open_teacher(student, teacher)
        path = check_out(out, *student.folders, *source.folders, options.data, overwrite=overwrite)
        healing_plan = HealingPlan.plan(source, settings, recipe, options, tokens)
        with accelerator_on(device, log_with, path) as accelerator:
            run = _saved_run(student, allow_state_loss)
            job = _Healing(student, source, options, healing_plan, run, str(out), accelerator)
            result = run_job(job, out, overwrite=overwrite, dry_run=dry_run)
    if isinstance(result, Report):
        say(f"Wrote {out}. {what_it_is(out, result)}".strip())
    return result if job.is_main else None


@dataclass
class _Healing(Job[Report | None]):
    student: Checkpoint
    teacher: Checkpoint
    options: TextOptions
    healing_plan: HealingPlan
    run: SavedRun
    out: str  # as it was given
    accelerator: Accelerator

    def __post_init__(self) -> None:
        self.is_main = self.accelerator.is_main_process

    @property
    def inputs(self) -> list[Path | str | None]:
        return [*self.student.folders, *self.teacher.folders, self.options.data]

    def plan(self, out: Path) -> Plan:
        student, healing, accelerator = self.student, self.healing_plan, self.accelerator
        shards = accelerator.num_processes if accelerator.is_fsdp2 else 1
        plan = make_plan(
            student,
            student.raw_config,
            healing.corpus,
            out,
            accelerator.device,
            memory_bytes=healing.memory_bytes(student, accelerator.device) // shards,
            scratch_bytes=healing.scratch_bytes(student, accelerator.num_processes) + self.run.disk_bytes,
            warnings=(self.run.warnings if self.run.lost else []) + healing.corpus.warnings,
        )
        return plan.model_copy(update={"healing": healing.training})

    def begin(self, plan: Plan) -> None:
        self.student, self.teacher = self.student.downloaded(), self.teacher.downloaded()
        _check_teacher(self.student, self.teacher)

    def record(self) -> JobRecord:
        models = {"model": fingerprint(self.student.tensors), "teacher": fingerprint(self.teacher.tensors)}
        return JobRecord(heals=True, models=models, asked=self.healing_plan.asked, resolved=self.healing_plan.resolved)

    def write(self, stage: Stage, plan: Plan) -> Report | None:
        self.accelerator.wait_for_everyone()
        healer = Healer(self.student, self.teacher, self.healing_plan, stage, self.run.summary(self.out))
        history = healer.train(self.accelerator)
        if not self.is_main:
            return None
        return healer.write(history, self.options, self.accelerator.device, base=self.student.name)


def _saved_run(student: Checkpoint, allow_state_loss: bool) -> SavedRun:
    """The training state beside the student's weights. If the input can be resumed, so can the output."""
    run = SavedRun(student, student.architecture, heals=True)
    if run.lost and not run.resumes and not allow_state_loss and SavedRun(student, student.architecture).resumes:
        cause = f"The training state in {student.name} would not be carried: {run.lost[-1].cause}."
        raise InputError(cause, f"Resume from it unhealed, or pass {ACCEPT_FLAG} to heal the model alone.")
    return run


def _open_teacher(student: Checkpoint, given: Name | None) -> Checkpoint:
    record = student.record()
    trust = {"trust_remote_code": student.trust_remote_code}
    if given is not None:
        teacher = open_source_of(student, record, given, **trust)
    elif record is None:
        raise InputError(f"{student.name} has no {RECORD_FILE} to name its source.", _NAME_IT)
    else:
        try:
            teacher = open_recorded_source(student, record, **trust)
        except InputError as error:
            raise InputError(f"The recorded source can't be opened. {error}", _NAME_IT) from error
    settings = changed_settings(teacher, student)
    difference = settings[0] if settings else tokenizer_difference(teacher.tokenizer, student.tokenizer, ids_only=True)
    if difference:
        raise InputError(f"{student.name} and the teacher {teacher.name} differ in {difference}.", _NAME_IT)
    return teacher


def _check_teacher(student: Checkpoint, teacher: Checkpoint) -> None:
    record = student.record()
    student.describe()  # refuses weights that aren't finite
    digest = teacher.describe().digest
    if record and record.source.digest != digest:
        raise InputError(f"{teacher.name} is not the model that {student.name} was converted from.", _NAME_IT)
    if changed := next(changed_tensors(teacher, student), None):
        cause = f"{changed} differs between {student.name} and the teacher {teacher.name}."
        raise InputError(cause, f"{_NAME_IT} Heal before any training of your own, which healing would undo.")
