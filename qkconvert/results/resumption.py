"""What became of a training checkpoint's state."""

from typing import Literal

from .base import Result

SavedBy = Literal["trainer", "accelerate", "script"]
Part = Literal[
    "step",
    "optimizer",
    "master_weights",
    "schedule",
    "loss_scale",
    "random_state",
    "data_loader",
    "weight_copies",
    "other_models",
    "other",
]
PART_NAMES: dict[Part, str] = {
    "step": "step",
    "optimizer": "optimizer state",
    "master_weights": "fp32 master weights",
    "schedule": "schedule",
    "loss_scale": "loss scale",
    "random_state": "random state",
    "data_loader": "place in the data",
    "weight_copies": "copies of the weights",
    "other_models": "other models",
    "other": "other saved objects",
}


class Lost(Result):
    """A part of the training state that the output lacks."""

    part: Part
    cause: str
    remedy: str
    parameters: list[str] = []  # if only these parameters' optimizer state starts afresh

    @property
    def what(self) -> str:
        return PART_NAMES[self.part] + (f" of {len(self.parameters):,} parameters" if self.parameters else "")


class FrameworkSettings(Result):
    """What to change in a framework's YAML or flags."""

    framework: str
    changes: dict[str, str | bool | float]
    deleted: list[str]
    needs_launcher: bool = False  # the model's key stays, and only `watch --rescue` gives that model the norms
    may_be_a_script: bool  # its files don't tell its command from a script that uses its Trainer


class Resumption(Result):
    """What was carried over from a training run's checkpoint. Records before 0.4 have only the first four fields."""

    saved_by: SavedBy
    step: int | None  # if the checkpoint states it
    carried: list[str]  # `parts`, in words
    script: list[str]  # the lines that the training script now needs
    parts: list[Part] = []
    optimizers: list[str] = []  # the kinds that were recognized, such as "Adam"
    lost: list[Lost] = []
    has_reference: bool = False  # its trainer would take the output for its reference model, if told to load that

    @property
    def resumes(self) -> bool:
        """Whether the output is a checkpoint. If not, it is the model alone, for a new run to start from."""
        return bool(self.carried)
