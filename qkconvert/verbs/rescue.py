"""Turn the latest checkpoint of a diverging run into the first of a new run, with QK-norm."""

from dataclasses import replace
from pathlib import Path

import torch

from ..checkpoint.folder import Name
from ..checkpoint.location import watching
from ..devices import choose_device, plain_torch
from ..errors import InputError
from ..images.selection import selector_for
from ..options import DataDtype, FitOptions, MaxKl, MaxLogit
from ..output.destination import check_out
from ..output.new_run import NewRun
from ..output.staging import staged
from ..progress import say
from ..results.plan import Plan
from ..results.rescue import Rescue, has_exploded
from ..resume.frameworks import settings_for
from ..resume.latest import Choice, RunFolder
from .convert import Work


def rescue(
    run: Name,
    out: Name,
    *,
    step: int | None = None,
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
    """Cool and convert the latest whole checkpoint of `run`, with its training state, into `out`/checkpoint-N.

    `run` is a run's output folder, or one checkpoint. The other arguments are the command's flags. The result's
    `passed` says whether to resume from the output, and its `verdict` says why. Bad input raises `InputError`.
    """
    text = {"data": data, "data_dtype": data_dtype, "tokens": tokens, "seq_len": seq_len, "max_kl": max_kl}
    options = FitOptions.checked(bias=bias, max_logit=max_logit, **text)
    device = choose_device(device)
    old_run = Path(run).expanduser().resolve()
    if not old_run.is_dir():
        raise InputError(f"There is no folder {run}.", "Pass a run's output folder, or one of its checkpoints.")
    path = check_out(out, old_run, options.data, overwrite=overwrite)

    with plain_torch(device):
        choice = RunFolder(old_run, config, tokenizer, trust_remote_code, param_names).choose(step, allow_state_loss)
        _announce(choice)
        source, new_run = choice.source, NewRun(Path(out).expanduser(), choice.step)
        check_out(out, *source.folders, overwrite=overwrite)
        if source.architecture.has_qk_norm and not options.asks_for_cap:  # its gains have grown since an earlier rescue
            options = options.model_copy(update={"max_logit": "auto"})

        with watching(choice.folder):
            corpus = selector_for(source, options).for_fit()
            work = Work(source, options, corpus, device, str(new_run.checkpoint), allow_state_loss, param_names)
            plan = work.plan(path)
            if dry_run:
                return plan

            work = work.begun(plan)
            with staged(path, work.job(), overwrite) as stage:
                unpublished = replace(new_run, path=stage.files)
                unpublished.checkpoint.mkdir()
                report = work.write(unpublished.checkpoint, stage.state, plan.warnings, unpublished.model_files)
                unpublished.link_model()
    say(f"Wrote {new_run.checkpoint}.")

    if report.resume:
        script = choice.run.script.for_run(str(new_run.path), str(new_run.model), str(new_run.checkpoint))
        report = report.model_copy(update={"resume": report.resume.model_copy(update={"script": script})})
    settings = None
    if report.resume and report.resume.resumes:
        places = {"model": new_run.model, "run": new_run.path, "checkpoint": new_run.checkpoint}
        settings = settings_for(choice.folder, "auto_map" in work.fields, places)
    return Rescue(
        **dict(report),
        checkpoint=str(choice.folder),
        passed_over=choice.passed_over,
        out=str(new_run.checkpoint),
        model=str(new_run.model),
        logits_exploded=has_exploded(report),
        settings=settings,
    )


def _announce(choice: Choice) -> None:
    for name, flaw in choice.passed_over.items():
        say(f"Passing over {name}: {flaw}.")
    say(f"Taking {choice.folder}.")
    for part, place in choice.borrowed.items():
        say(f"Its {part} is taken from {place}.")
