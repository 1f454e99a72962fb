"""Importing this lets `from_pretrained` load every style of QK-norm without `trust_remote_code`."""

from pathlib import Path
from typing import Any

import transformers

from . import modeling_qknorm

__all__: list[str] = []

SOURCE_FILE = Path(modeling_qknorm.__file__)
_AUTO_CLASSES = {
    "AutoConfig": "Config",
    "AutoModel": "Model",
    **{
        f"AutoModelFor{task}": f"For{task}"
        for task in ("CausalLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
    },
}


def config_fields(style: str, has_experts: bool) -> dict[str, Any]:
    """What turns a stock Qwen3 config into one of ours. Under Qwen3's own type, the gains would be dropped on load."""
    prefix = "QKNormMoe" if has_experts else "QKNorm"
    return {
        "model_type": getattr(modeling_qknorm, f"{prefix}Config").model_type,
        "auto_map": {auto: f"{SOURCE_FILE.stem}.{prefix}{suffix}" for auto, suffix in _AUTO_CLASSES.items()},
        "qk_norm_style": style,
    }


def source_files(fields: dict[str, Any]) -> list[Path]:
    """The files of ours that a config names, which are saved beside it."""
    named = str(fields.get("auto_map", ""))
    return [path for path in sorted(Path(__file__).parent.glob("modeling_*.py")) if f"'{path.stem}." in named]


def _register(prefix: str) -> None:
    config = getattr(modeling_qknorm, f"{prefix}Config")
    for auto, suffix in _AUTO_CLASSES.items():
        ours = getattr(modeling_qknorm, prefix + suffix)
        getattr(transformers, auto).register(config.model_type if ours is config else config, ours, exist_ok=True)
        ours.register_for_auto_class(auto)  # makes save_pretrained write the modeling file


_register("QKNorm")
_register("QKNormMoe")
