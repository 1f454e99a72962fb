"""Remove what error is left in a converted model."""

import os
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from ..checkpoint.folder import Checkpoint, open_checkpoint
from ..checkpoint.tokenizer import tokenizer_difference
from ..devices import choose_device
from ..engine.comparison import changed_settings, changed_tensors
from ..errors import InputError
from ..healing.healer import Course, Healer
from ..healing.launch import make_accelerator, tracking
from ..healing.recipes import load_recipe
from ..options import DEFAULT_MAX_KL, TextOptions
from ..output.destination import check_out
from ..output.preflight import make_plan
from ..output.staging import Stage, staged
from ..results.plan import Plan
from ..results.record import RECORD_FILE, Report, read_record

_NAME_IT = "Give --teacher the model that it was converted from."


def heal(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    teacher: str | os.PathLike[str] | None = None,
    max_kl: float | None = None,
    log_with: str | Sequence[str] = (),
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Report | Plan | None:
    """Train LoRA and the gains of the converted `model` towards its source, and write the merged model to `out`.

    The arguments are the command's flags. Returns the self-check, or the plan of a dry run. Under `accelerate launch`,
    every process calls this, and all but the main one get None. Bad input raises `InputError`.
    """
    options = TextOptions.checked(data=data, tokens=tokens, max_kl=max_kl)
    settings = load_recipe(recipe, tokens=tokens)
    student = open_checkpoint(model, converted=True, trust_remote_code=trust_remote_code)
    record = read_record(student.location.fetch(RECORD_FILE)) if RECORD_FILE in student.location.sizes else None
    source = _open_teacher(student, record, teacher, trust_remote_code)
    out = check_out(out, student.location.folder, source.location.folder, options.data, overwrite=overwrite)
    course = Course.plan(student, settings, options.data)
    accelerator = make_accelerator(choose_device(device), log_with, out)
    memory = course.memory_bytes(student, accelerator.device) // (
        accelerator.num_processes if accelerator.is_fsdp2 else 1
    )
    plan = make_plan(
        student,
        student.raw_config,
        course.corpus,
        out,
        accelerator.device,
        memory_bytes=memory,
        scratch_bytes=course.scratch_bytes(student),
        warnings=[],
    )
    if dry_run:
        return plan if accelerator.is_main_process else None

    for checkpoint in (student, source):
        checkpoint.fetch()
    _check_teacher(student, source, record)
    job = [student.file_stamps(), source.file_stamps(), course.identity()]
    with staged(out, job, overwrite) if accelerator.is_main_process else nullcontext(Stage.beside(out)) as stage:
        accelerator.wait_for_everyone()
        healer = Healer(student, source, course, stage)
        with tracking(accelerator, course.recipe):
            history = healer.train(accelerator)
        if not accelerator.is_main_process:
            return None
        limit = DEFAULT_MAX_KL if options.max_kl is None else options.max_kl
        return healer.write(history, record, limit, accelerator.device, base=student.name)


def _open_teacher(
    student: Checkpoint, record: Report | None, given: str | os.PathLike[str] | None, trust_remote_code: bool
) -> Checkpoint:
    if given is not None:
        teacher = open_checkpoint(given, trust_remote_code=trust_remote_code)
    elif record is None:
        raise InputError(f"{student.name} has no {RECORD_FILE} to name its source.", _NAME_IT)
    else:
        try:
            teacher = open_checkpoint(
                record.source.name, revision=record.source.revision, trust_remote_code=trust_remote_code
            )
        except InputError as error:
            raise InputError(f"The recorded source can't be opened. {error}", _NAME_IT) from error
    difference = next(iter(changed_settings(teacher, student)), None)
    if difference := difference or tokenizer_difference(teacher.tokenizer, student.tokenizer, ids_only=True):
        raise InputError(f"{student.name} and the teacher {teacher.name} differ in {difference}.", _NAME_IT)
    return teacher


def _check_teacher(student: Checkpoint, teacher: Checkpoint, record: Report | None) -> None:
    student.describe()  # refuses weights that aren't finite
    digest = teacher.describe().digest
    if record and record.source.digest != digest:
        raise InputError(f"{teacher.name} is not the model that {student.name} was converted from.", _NAME_IT)
    if changed := next(changed_tensors(teacher, student), None):
        cause = f"{changed} differs between {student.name} and the teacher {teacher.name}."
        raise InputError(cause, f"{_NAME_IT} Heal before any training of your own, which healing would undo.")
