"""What a finished conversion warns of."""

import shlex
from collections.abc import Mapping
from typing import Any

from ..progress import warn
from ..results.record import HIGH_CEILING, Report, short


def with_warnings(report: Report, said: list[str], rescue: str) -> Report:
    """Say what the figures call for, and record it after what was `said` before. `rescue` is how to cool the model."""
    late = report.warnings + report.doubts()
    for warning in late:
        warn(warning)
    if report.ceiling > HIGH_CEILING:
        high = sum(layer.ceiling > HIGH_CEILING for layer in report.layers)
        cause = f"In {high} of {len(report.layers)} layers the logit ceiling is too high to protect a run"
        advice = f"{cause}: up to {short(report.ceiling)}. To cool the heads whose logits have exploded"
        warn(f"{advice}: {rescue}")
        late.append(f"{advice}, convert with --max-logit auto.")  # the command would put the user's paths in the card
    return report.model_copy(update={"warnings": said + late})


def rescue_command(source: str, out: str, flags: Mapping[str, Any]) -> str:
    """`flags` are those of the command that was run, with None or False for any that was left out."""
    words = ["qkconvert", source, "--out", out]
    for name, value in {**flags, "max_logit": "auto", "overwrite": True}.items():
        if value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    return shlex.join(words)
