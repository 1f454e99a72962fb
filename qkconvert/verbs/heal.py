"""Remove what error is left in a converted model."""

from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator

from ..checkpoint.folder import Checkpoint, Name, open_checkpoint
from ..checkpoint.identity import fingerprint
from ..checkpoint.location import watching
from ..checkpoint.tokenizer import tokenizer_difference
from ..devices import choose_device, plain_torch
from ..engine.comparison import changed_settings, changed_tensors
from ..errors import InputError
from ..healing.healer import Healer
from ..healing.launch import Trackers, accelerator_on
from ..healing.plan import HealingPlan
from ..healing.recipes import load_recipe
from ..options import DataDtype, MaxKl, TextOptions
from ..output.destination import check_out
from ..output.job import Job
from ..output.preflight import make_plan
from ..output.resumption import what_it_is
from ..output.staging import Stage, staged
from ..progress import say, warn
from ..results.plan import Plan
from ..results.record import RECORD_FILE, Report
from ..resume.run import ACCEPT_FLAG, SavedRun
from .pairs import open_recorded_source, open_source_of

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
        run = _saved_run(student, str(out), allow_state_loss)
        with accelerator_on(device, log_with, path) as accelerator:
            is_main = accelerator.is_main_process
            plan = _plan(student, healing_plan, run, path, accelerator)
            if is_main:
                for warning in plan.warnings:
                    warn(warning)
            if dry_run:
                return plan if is_main else None

            student, source = student.fetched(), source.fetched()
            _check_teacher(student, source)
            models = {"model": fingerprint(student.tensors), "teacher": fingerprint(source.tensors)}
            job = Job(heals=True, models=models, asked=healing_plan.asked, resolved=healing_plan.resolved)
            stage = Stage.beside(path, job)
            stage.refuse_to_lose_training(overwrite)  # in every process, so that none is left waiting
            with staged(path, job, overwrite) if is_main else nullcontext():
                accelerator.wait_for_everyone()
                healer = Healer(student, source, healing_plan, stage, run)
                history = healer.train(accelerator)
                report = healer.write(history, options, accelerator.device, base=student.name) if is_main else None
    if report:
        say(f"Wrote {out}. {what_it_is(out, report)}".strip())
    return report


def _saved_run(student: Checkpoint, out: str, allow_state_loss: bool) -> SavedRun:
    """The training state beside the student's weights. If the input can be resumed, so can the output."""
    run = SavedRun(student, student.architecture, out, heals=True)
    if run.lost and not run.resumes and not allow_state_loss and SavedRun(student, student.architecture, out).resumes:
        cause = f"The training state in {student.name} would not be carried: {run.lost[-1].cause}."
        raise InputError(cause, f"Resume from it unhealed, or pass {ACCEPT_FLAG} to heal the model alone.")
    return run


def _plan(student: Checkpoint, healing_plan: HealingPlan, run: SavedRun, out: Path, accelerator: Accelerator) -> Plan:
    shards = accelerator.num_processes if accelerator.is_fsdp2 else 1
    plan = make_plan(
        student,
        student.raw_config,
        healing_plan.corpus,
        out,
        accelerator.device,
        memory_bytes=healing_plan.memory_bytes(student, accelerator.device) // shards,
        scratch_bytes=healing_plan.scratch_bytes(student, accelerator.num_processes) + run.disk_bytes,
        warnings=(run.warnings if run.lost else []) + healing_plan.corpus.warnings,
    )
    return plan.model_copy(update={"healing": healing_plan.training})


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
