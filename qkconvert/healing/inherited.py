"""Take over a healing run of format 1. It recorded only a digest of its job, so it is known by its tensors."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..checkpoint.folder import Checkpoint
from ..errors import InputError
from ..options import Recipe
from ..output.staging import Stage
from ..progress import warn
from ..text.windows import Window
from .loop import Trainer, load_state
from .plan import HealingPlan
from .teacher import Teacher

_DEFAULTS = {"tokens": 106_496, "generated_share": 0.075, "attention_share": 0.94, "evaluations": 2}
_ROUNDING = 0.05  # it may have begun on another device, in another precision


def inherited_plan(healing_plan: HealingPlan, source: Checkpoint, stage: Stage) -> HealingPlan:
    """Its own rank, optimizer, window length and held-out text. The rest is this command's, under the old defaults."""
    trained = load_state(stage.state)["trained"]
    own = {"optimizer": "adam", "rank": next(len(tensor) for name, tensor in trained.items() if ".lora_A." in name)}
    if taught := next(stage.state.glob("train-*.safetensors"), None):
        own["seq_len"] = len(load_file(taught)["ids"])
    recipe = Recipe.model_validate(_DEFAULTS | healing_plan.stated | own)
    count = len(list(stage.state.glob("held-out-*.safetensors")))
    evaluated = [Window(_cached_states(stage, number)["ids"], "saved") for number in range(count)]
    return replace(
        HealingPlan.plan(source, recipe, None, healing_plan.data), asked=healing_plan.asked, evaluated=evaluated
    )


@torch.no_grad()
def check_inherited(trainer: Trainer, teacher: Teacher, healing_plan: HealingPlan, stage: Stage) -> None:
    """This teacher must give the saved answers, and this student the KL that the run began with."""
    history, saved = load_state(stage.state)["history"], _cached_states(stage, 0)["hidden"].float()
    is_same = saved.shape[-1] == trainer.head.weight.shape[-1]
    is_same &= all(window.ids.max() < len(trainer.head.weight) for window in healing_plan.evaluated)
    if is_same:
        with tempfile.TemporaryDirectory(dir=stage.state) as scratch:
            (answer,) = teacher.hidden_states(healing_plan.evaluated[:1], Path(scratch), visible=False)
        is_same = bool((answer.cpu() - saved).norm() <= _ROUNDING * saved.norm())
        is_same &= math.isclose(
            trainer.held_out_kl(len(healing_plan.evaluated)), history["kl_by_step"][0], rel_tol=_ROUNDING
        )
    if not is_same:
        cause = f"{stage.root} holds an unfinished healing run of another model."
        raise InputError(cause, "Finish it with that model, remove the folder, or change --out.")
    if trainer.accelerator.is_main_process:
        warn(
            f"Carrying on from step {history['step']} of a run by an earlier release. Its tensors match this model. "
            f"It didn't record its recipe or text, so this command's apply. To start again, remove {stage.root}."
        )


def _cached_states(stage: Stage, number: int) -> dict[str, torch.Tensor]:
    return load_file(stage.state / f"held-out-{number}.safetensors")
