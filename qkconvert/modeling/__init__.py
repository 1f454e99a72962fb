"""Importing this lets `from_pretrained` load every converted model without `trust_remote_code`."""

from pathlib import Path
from types import ModuleType
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_import_files

from . import modeling_qknorm, modeling_qknorm_added, modeling_qknorm_granite

__all__: list[str] = []

_AUTO_CLASSES = {
    "AutoConfig": "Config",
    "AutoModel": "Model",
    "AutoModelForImageTextToText": "ForConditionalGeneration",
    **{
        f"AutoModelFor{task}": f"For{task}"
        for task in ("CausalLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
    },
}
AUTO_MAPS: dict[str, dict[str, str]] = {}  # for each model type of ours, what its config says of its classes


def config_fields(style: str, has_experts: bool) -> dict[str, Any]:
    """What turns a stock Qwen3 config into one of ours. Under Qwen3's own type, the gains would be dropped on load."""
    model_type = "qknorm_moe" if has_experts else "qknorm"
    return {"model_type": model_type, "auto_map": dict(AUTO_MAPS[model_type]), "qk_norm_style": style}


def source_files(fields: dict[str, Any]) -> list[Path]:
    """The files of ours that a config needs beside it."""
    named = str(fields.get("auto_map", ""))
    for path in Path(__file__).parent.glob("modeling_*.py"):
        if f"'{path.stem}." in named:
            return [path, *map(Path, get_relative_import_files(path))]
    return []


def _register(module: ModuleType, *prefixes: str) -> None:
    for prefix in prefixes:
        config, file = getattr(module, f"{prefix}Config"), module.__name__.rpartition(".")[2]
        names = {auto: prefix + suffix for auto, suffix in _AUTO_CLASSES.items() if hasattr(module, prefix + suffix)}
        AUTO_MAPS[config.model_type] = {auto: f"{file}.{name}" for auto, name in names.items()}
        for auto, name in names.items():
            ours = getattr(module, name)
            getattr(transformers, auto).register(config.model_type if ours is config else config, ours, exist_ok=True)
            ours.register_for_auto_class(auto)  # makes save_pretrained write the modeling file


_register(modeling_qknorm, "QKNorm", "QKNormMoe")
_register(modeling_qknorm_added, "QKNormMinistral3", "QKNormMistral3", "QKNormQwen2Moe")
_register(modeling_qknorm_added, "QKNormQwen2VL", "QKNormQwen2_5_VL")
_register(modeling_qknorm_granite, "QKNormGranite")
