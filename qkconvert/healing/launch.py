"""Set up accelerate for this process, however it was launched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from ..errors import InputError, did_you_mean
from ..options import Recipe
from ..progress import warn

Trackers = str | Sequence[str]


def tracker_names(log_with: Trackers) -> list[str]:
    """The trackers that --log-with names, all known to be installed."""
    names = [log_with] if isinstance(log_with, str) else list(log_with)
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            remedy = f"{did_you_mean(name, LOGGER_TYPE_TO_CLASS)}Use one of {', '.join(LOGGER_TYPE_TO_CLASS)}."
            raise InputError(f"--log-with has no tracker '{name}'.", remedy)
        if name not in {tracker.value for tracker in get_available_trackers()}:
            raise InputError(f"The tracker {name} is not installed.", f"Run `pip install {name}`.")
    return names


@contextmanager
def accelerator_on(device: torch.device, log_with: Trackers, out: Path) -> Iterator[Accelerator]:
    """An accelerator of our own. accelerate's settings are global, so the caller's are set aside meanwhile."""
    shared = _global_states()
    callers = [dict(state) for state in shared]
    for state in shared:
        state.clear()
    try:
        yield _make_accelerator(device, tracker_names(log_with), out)
    finally:
        for state, earlier in zip(shared, callers, strict=True):
            state.clear()
            state.update(earlier)


def _global_states() -> list[dict[str, Any]]:
    return [state._shared_state for state in (PartialState, AcceleratorState, GradientState)]


def _make_accelerator(device: torch.device, trackers: list[str], out: Path) -> Accelerator:
    """accelerate's config is written for the user's own training, so only its processes and sharding apply."""
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="no",  # the student sets its own dtypes, and bf16's noise would hide the error to be healed
        dynamo_backend="no",  # compiling renames the trained tensors, and turns TF32 on
        log_with=trackers or None,
        project_dir=out.with_name(f"{out.name}.logs"),
    )
    accelerator.gradient_accumulation_steps = 1  # the recipe sets the batch
    if accelerator.num_processes == 1:  # it would take the first device of the kinds that it knows
        PartialState().device = accelerator.state.device = device

    kind = accelerator.distributed_type
    is_fsdp_1 = kind == DistributedType.FSDP and not accelerator.is_fsdp2
    if is_fsdp_1 or kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        cause = f"Healing runs under DDP or FSDP 2, and accelerate is set up for {kind.value}."
        raise InputError(cause, "Set fsdp_version: 2 in its config, or choose MULTI_GPU.")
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
