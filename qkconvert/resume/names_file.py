"""A list of an optimizer's parameter names, the user's or LogitWatch's, for when several namings fit."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from .groups import Names

RECORDED_NAMES = "optimizer_parameters"  # in LogitWatch's part of trainer_state.json
_MAX_BYTES = 2**26
_NAME = re.compile(r"[\w.]+")  # so a JSON list, a printed one and a name to a line all read alike
_SCRIPT_LINE = (
    'open("names.txt", "w").write(str([name for group in optimizer.param_groups for p in group["params"] '
    "for name, q in model.named_parameters() if q is p]))"
)
WRITE_NAMES = (
    "Have your script list the source's parameters once it has built its optimizer, and pass --param-names names.txt: "
    + _SCRIPT_LINE
)


def read_names(path: Path, sizes: Sequence[int]) -> Names:
    """Return the names, cut into groups of these sizes."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            names = _NAME.findall(file.read(_MAX_BYTES))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Can't read the parameter names in {path}: {first_line(error)}.", WRITE_NAMES) from error
    if len(names) != sum(sizes):
        raise InputError(f"{path} has {len(names)} names, but the run trains {sum(sizes)} parameters.", WRITE_NAMES)
    return in_groups(names, sizes)


def recorded_names(trainer_state: dict[str, Any]) -> list[str]:
    """Those that LogitWatch noted, if it watched the run."""
    noted = (trainer_state.get("stateful_callbacks") or {}).get("LogitWatch")
    return (noted.get(RECORDED_NAMES) if isinstance(noted, dict) else None) or []


def in_groups(names: Sequence[str], sizes: Sequence[int]) -> Names:
    remaining = iter(names)
    return [list(itertools.islice(remaining, size)) for size in sizes]
