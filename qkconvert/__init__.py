"""Add QK-norm to a trained Llama, Qwen or Mistral model without changing what it says.

The names in `__all__` are the public API. Every submodule is private, except that `qkconvert.modeling` may be imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CheckFailed, InputError

if TYPE_CHECKING:
    from .results.inspection import Inspection
    from .results.plan import Plan
    from .results.record import Report
    from .results.rescue import Rescue
    from .results.reversion import Reversion
    from .results.verification import Verification
    from .verbs.convert import convert
    from .verbs.heal import heal
    from .verbs.inspect import inspect
    from .verbs.patch import patch
    from .verbs.rescue import rescue
    from .verbs.revert import revert
    from .verbs.verify import verify
    from .watch.callback import LogitWatch

__version__ = "0.5.0"
__all__ = [
    "CheckFailed",
    "InputError",
    "Inspection",
    "LogitWatch",
    "Plan",
    "Report",
    "Rescue",
    "Reversion",
    "Verification",
    "convert",
    "heal",
    "inspect",
    "patch",
    "rescue",
    "revert",
    "verify",
]

_HOMES = {
    "Inspection": "results.inspection",
    "LogitWatch": "watch.callback",
    "Plan": "results.plan",
    "Report": "results.record",
    "Rescue": "results.rescue",
    "Reversion": "results.reversion",
    "Verification": "results.verification",
    **{verb: f"verbs.{verb}" for verb in ("convert", "heal", "inspect", "patch", "rescue", "revert", "verify")},
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `qkconvert --help` never waits for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'qkconvert' has no attribute '{name}'")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
