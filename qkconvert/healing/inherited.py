"""Take over a healing run of format 1. It recorded only a digest of its job, so it is known by its tensors."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..checkpoint.checkpoint import Checkpoint
from ..data.windows import Window
from ..errors import InputError
from ..options import BEFORE_THEIR_KEYS, Recipe
from ..output.staging import Stage
from ..progress import warn
from .loop import Trainer, load_state
from .plan import HealingPlan
from .student import LORA_A
from .teacher import Teacher

_DEFAULTS_OF_0_1_0 = {"tokens": 106_496, "generated_share": 0.075, "attention_share": 0.94, "evaluations": 2}
_ROUNDING = 0.05  # it may have begun on another device, in another precision


def inherited_plan(healing_plan: HealingPlan, source: Checkpoint, stage: Stage) -> HealingPlan:
    """The plan with the run's own rank, optimizer, window length and held-out text.

    The rest is this command's, under the defaults of the release that began the run.
    """
    trained = load_state(stage.state)["trained"]
    rank = next(len(tensor) for name, tensor in trained.items() if LORA_A in name)
    own = BEFORE_THEIR_KEYS | {"rank": rank}
    if cached := next(stage.state.glob("train-*.safetensors"), None):
        own["seq_len"] = len(load_file(cached)["ids"])
    recipe = Recipe.model_validate(_DEFAULTS_OF_0_1_0 | healing_plan.stated | own)

    count = len(list(stage.state.glob("held-out-*.safetensors")))
    evaluated = [Window(_cached_states(stage, number)["ids"], "saved") for number in range(count)]
    plan = HealingPlan.plan(source, recipe, None, healing_plan.text)
    return replace(plan, asked=healing_plan.asked, evaluated=evaluated)


def check_inherited(trainer: Trainer, teacher: Teacher, healing_plan: HealingPlan, stage: Stage) -> None:
    """Refuse a run that other models began."""
    history = load_state(stage.state)["history"]
    if not _began_with(trainer, teacher, healing_plan.evaluated, stage, history["kl_by_step"][0]):
        cause = f"{stage.root} holds an unfinished healing run of another model."
        raise InputError(cause, "Finish it with that model, remove the folder, or change --out.")
    if trainer.accelerator.is_main_process:
        warn(
            f"Carrying on from step {history['step']} of a run by an earlier release. Its tensors match this model. "
            f"It didn't record its recipe or text, so this command's apply. To start again, remove {stage.root}."
        )


@torch.no_grad()
def _began_with(trainer: Trainer, teacher: Teacher, held_out: list[Window], stage: Stage, first_kl: float) -> bool:
    """Whether this teacher gives the cached hidden states, and this student the KL that the run began with."""
    cached = _cached_states(stage, 0)["hidden"].float()
    vocabulary, width = trainer.head.weight.shape
    if cached.shape[-1] != width or any(window.ids.max() >= vocabulary for window in held_out):
        return False
    with tempfile.TemporaryDirectory(dir=stage.state) as scratch:
        (hidden,) = teacher.hidden_states(held_out[:1], Path(scratch), visible=False)
    is_same_teacher = bool((hidden.cpu() - cached).norm() <= _ROUNDING * cached.norm())
    is_same_student = math.isclose(trainer.held_out_kl(len(held_out)), first_kl, rel_tol=_ROUNDING)
    return is_same_teacher and is_same_student


def _cached_states(stage: Stage, number: int) -> dict[str, torch.Tensor]:
    return load_file(stage.state / f"held-out-{number}.safetensors")
