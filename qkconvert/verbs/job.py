"""The one way in which a verb writes a folder: check the destination, plan, stage, write, publish."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import Generic, TypeVar

from ..checkpoint.checkpoint import Name
from ..output.destination import check_out
from ..output.job_record import JobRecord
from ..output.staging import Stage, staged
from ..progress import warn
from ..results.plan import Plan

Outcome = TypeVar("Outcome")


class Job(ABC, Generic[Outcome]):
    """Its inputs are open, and no heavy work is done yet."""

    is_main = True  # of several processes, only one speaks and stages

    @property
    @abstractmethod
    def inputs(self) -> list[Path | str | None]:
        """What the output must stay clear of."""

    @abstractmethod
    def plan(self, out: Path) -> Plan:
        """Raises if the job can't succeed, or would lose something."""

    @abstractmethod
    def begin(self, plan: Plan) -> None:
        """Download whatever is missing."""

    @abstractmethod
    def record(self) -> JobRecord:
        """What a later run must match to carry on from this one."""

    @abstractmethod
    def write(self, stage: Stage, plan: Plan) -> Outcome: ...


def run_job(job: Job[Outcome], out: Name, *, overwrite: bool, dry_run: bool) -> Outcome | Plan:
    path = check_out(out, *job.inputs, overwrite=overwrite)
    plan = job.plan(path)
    for warning in plan.warnings if job.is_main else ():
        warn(warning)
    if dry_run:
        return plan

    job.begin(plan)
    stage = Stage.beside(path, job.record())
    stage.refuse_to_lose_training(overwrite)  # in every process, so that none is left waiting
    with staged(path, stage.job, overwrite) if job.is_main else nullcontext():
        return job.write(stage, plan)
