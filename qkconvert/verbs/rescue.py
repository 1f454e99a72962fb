"""Turn the latest checkpoint of a diverging run into the first of a new run, with QK-norm."""

from pathlib import Path

import torch

from ..checkpoint.folder import Name
from ..errors import InputError
from ..options import DataDtype, MaxLogit
from ..progress import say
from ..results.plan import Plan
from ..results.rescue import Rescue, has_exploded
from ..resume.latest import RunFolder
from ..resume.new_run import NewRun
from .convert import convert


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
    max_kl: float | None = None,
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
    path = Path(run).expanduser().resolve()
    if not path.is_dir():
        raise InputError(f"There is no folder {run}.", "Pass a run's output folder, or one of its checkpoints.")
    choice = RunFolder(path, config, tokenizer, trust_remote_code, param_names).choose(step, allow_state_loss)
    for name, flaw in choice.passed_over.items():
        say(f"Passing over {name}: {flaw}.")
    say(f"Taking {choice.folder}.")
    for part, place in choice.borrowed.items():
        say(f"Its {part} is taken from {place}.")

    new_run = NewRun(Path(out).expanduser(), choice.step)
    new_run.check(path, overwrite)
    if max_logit is None and choice.source.architecture.has_qk_norm:  # its gains have grown since an earlier rescue
        max_logit = "auto"
    report = convert(
        choice.folder,
        new_run.checkpoint,
        max_logit=max_logit,
        bias=bias,
        data=data,
        data_dtype=data_dtype,
        tokens=tokens,
        seq_len=seq_len,
        max_kl=max_kl,
        device=device,
        tokenizer=choice.borrowed.get("tokenizer", tokenizer),
        config=choice.borrowed.get("config", config),
        trust_remote_code=trust_remote_code,
        param_names=param_names,
        allow_state_loss=allow_state_loss,
        overwrite=overwrite or new_run.is_unfinished,
        dry_run=dry_run,
    )
    if isinstance(report, Plan):
        return report
    new_run.write_model()

    script = choice.run.script.for_run(str(new_run.path), str(new_run.model), str(new_run.checkpoint))
    if report.resume:
        report = report.model_copy(update={"resume": report.resume.model_copy(update={"script": script})})
    return Rescue(
        **dict(report),
        checkpoint=str(choice.folder),
        passed_over=choice.passed_over,
        out=str(new_run.checkpoint),
        model=str(new_run.model),
        logits_exploded=has_exploded(report),
    )
