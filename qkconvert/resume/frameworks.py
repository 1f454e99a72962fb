"""The frameworks whose users write settings and no Python: how to know a run of each, and what to change in it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..files import read_json
from ..formats.parts import TRAINER_STATE, trainers_arguments
from ..results.resumption import FrameworkSettings
from .script import Script

_RESUMING = ("resume_from_checkpoint", "auto_resume_from_checkpoints")


@dataclass(frozen=True)
class Framework:
    title: str
    arguments: str  # how the name of its class in training_args.bin begins
    marker: str | None  # a file of its own, in a checkpoint or beside it. FSDP's shards come without the arguments
    changes: dict[str, Any]  # "{model}", "{run}" and "{checkpoint}" are filled in, and so is a key of the marker's
    deleted: tuple[str, ...] = ()
    may_be_a_script: bool = False


FRAMEWORKS = (
    Framework(
        "LLaMA-Factory",
        "llamafactory.",
        "trainer_log.jsonl",
        {"model_name_or_path": "{model}", "output_dir": "{run}", "overwrite_output_dir": False},
        deleted=("resume_from_checkpoint",),
    ),
    Framework(
        "axolotl",
        "axolotl.",
        "tokens_state.json",
        {"base_model": "{model}", "output_dir": "{run}", "auto_resume_from_checkpoints": True},
        deleted=("model_type", "base_model_config", "resume_from_checkpoint"),
    ),
    Framework(
        "ms-swift",
        "swift.",
        "args.json",
        # It goes by the architecture, and would give the run Qwen's template.
        {
            **{"model": "{model}", "model_type": "{model_type}", "template": "{template}"},
            **{"output_dir": "{run}", "resume_from_checkpoint": "{checkpoint}"},
            "add_version": False,  # in a dated folder, its saves would lie below the one that it resumed from
        },
    ),
    Framework(
        "trl sft",
        "trl.trainer.sft_config.",
        None,
        {"model_name_or_path": "{model}", "output_dir": "{run}", "resume_from_checkpoint": "{checkpoint}"},
        may_be_a_script=True,
    ),
)


def settings_for(old_checkpoint: Path, script: Script, places: dict[str, Path]) -> FrameworkSettings | None:
    """What its user must change to resume from the new run, if the old one's files show its framework."""
    framework = _framework_of(old_checkpoint)
    if framework is None:
        return None
    marker = _marker(framework, old_checkpoint)
    known = read_json(marker) if marker and marker.suffix == ".json" else {}
    changes = {}
    for key, value in framework.changes.items():
        if (value == "{model}" and script.has_reference) or (key in _RESUMING and not script.resumes):
            continue
        with suppress(KeyError):  # the marker is gone
            changes[key] = value.format_map(known | places) if isinstance(value, str) else value
    changes |= {"trust_remote_code": True} if script.needs_own_code else {}
    changes |= {"learning_rate": script.learning_rate} if script.learning_rate else {}
    return FrameworkSettings(
        framework=framework.title,
        changes=changes,
        deleted=list(framework.deleted),
        needs_launcher=script.has_reference,
        may_be_a_script=framework.may_be_a_script,
    )


def _framework_of(checkpoint: Path) -> Framework | None:
    if arguments := trainers_arguments(checkpoint):
        return next((each for each in FRAMEWORKS if arguments.kind.startswith(each.arguments)), None)
    if (checkpoint / TRAINER_STATE).is_file():
        return next((each for each in FRAMEWORKS if _marker(each, checkpoint)), None)
    return None


def _marker(framework: Framework, checkpoint: Path) -> Path | None:
    places = [folder / framework.marker for folder in (checkpoint, checkpoint.parent)] if framework.marker else []
    return next(filter(Path.is_file, places), None)
