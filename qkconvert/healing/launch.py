"""Set up accelerate for this process, however it was launched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from ..errors import InputError, did_you_mean
from ..options import Recipe
from ..progress import warn


def _check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            remedy = f"{did_you_mean(name, LOGGER_TYPE_TO_CLASS)}Use one of {', '.join(LOGGER_TYPE_TO_CLASS)}."
            raise InputError(f"--log-with has no tracker '{name}'.", remedy)
        if name not in {tracker.value for tracker in get_available_trackers()}:
            raise InputError(f"The tracker {name} is not installed.", f"Run `pip install {name}`.")


@contextmanager
def accelerator_on(device: torch.device, log_with: str | Sequence[str], out: Path) -> Iterator[Accelerator]:
    """accelerate keeps its settings in globals, and the first use wins. So the caller's are set aside meanwhile."""
    shared = [state._shared_state for state in (PartialState, AcceleratorState, GradientState)]
    callers = [dict(state) for state in shared]
    for state in shared:
        state.clear()
    try:
        yield _make_accelerator(device, log_with, out)
    finally:
        for state, earlier in zip(shared, callers, strict=True):
            state.clear()
            state.update(earlier)


def _make_accelerator(device: torch.device, log_with: str | Sequence[str], out: Path) -> Accelerator:
    trackers = [log_with] if isinstance(log_with, str) else list(log_with)
    _check_trackers(trackers)
    logs = out.with_name(out.name + ".logs")
    accelerator = Accelerator(cpu=device.type == "cpu", log_with=trackers or None, project_dir=logs)
    if accelerator.num_processes == 1:  # it would take the first device of the kinds that it knows
        PartialState().device = accelerator.state.device = device
    kind = accelerator.distributed_type
    if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM) or (
        kind == DistributedType.FSDP and not accelerator.is_fsdp2
    ):
        cause = f"Healing runs under DDP or FSDP 2, and accelerate is set up for {kind.value}."
        raise InputError(cause, "Set fsdp_version: 2 in its config, or choose MULTI_GPU.")
    accelerator.gradient_accumulation_steps = 1  # the recipe sets the batch, whatever the launcher says
    return accelerator


@contextmanager
def tracking(accelerator: Accelerator, recipe: Recipe) -> Iterator[None]:
    if accelerator.is_main_process and recipe.batch_windows < accelerator.num_processes:
        warn(f"A step has {recipe.batch_windows} windows, so some processes idle. Raise the recipe's batch_windows.")
    accelerator.init_trackers("qkconvert", recipe.model_dump())
    try:
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
