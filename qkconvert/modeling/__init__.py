"""Importing this lets `from_pretrained` load every converted model without `trust_remote_code`."""

import importlib
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_import_files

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
    return {"model_type": "qknorm_moe" if has_experts else "qknorm", "qk_norm_style": style}


def with_auto_map(fields: dict[str, Any]) -> dict[str, Any]:
    """The config, naming the files that hold its classes today if they are ours."""
    ours = AUTO_MAPS.get(fields["model_type"])
    return fields | {"auto_map": dict(ours)} if ours else fields


def source_files(fields: dict[str, Any]) -> list[Path]:
    """The files of ours that a config needs beside it."""
    named = str(fields.get("auto_map", ""))
    for path in Path(__file__).parent.glob("modeling_*.py"):
        if f"'{path.stem}." in named:
            return [path, *map(Path, get_relative_import_files(path))]
    return []


def _register(file: str, *prefixes: str) -> None:
    try:
        module = importlib.import_module(f".{file}", __name__)
    except (ImportError, AttributeError):  # this transformers lacks the family, which is refused by name if it is met
        return
    for prefix in prefixes:
        config = getattr(module, f"{prefix}Config")
        names = {auto: prefix + suffix for auto, suffix in _AUTO_CLASSES.items() if hasattr(module, prefix + suffix)}
        AUTO_MAPS[config.model_type] = {auto: f"{file}.{name}" for auto, name in names.items()}
        for auto, name in names.items():
            ours = getattr(module, name)
            getattr(transformers, auto).register(config.model_type if ours is config else config, ours, exist_ok=True)
            ours.register_for_auto_class(auto)  # makes save_pretrained write the modeling file


_register("modeling_qknorm", "QKNorm", "QKNormMoe")
_register("modeling_qknorm_granite", "QKNormGranite")
_register("modeling_qknorm_ministral3", "QKNormMinistral3", "QKNormMistral3")
_register("modeling_qknorm_qwen2_moe", "QKNormQwen2Moe")
_register("modeling_qknorm_qwen2_vl", "QKNormQwen2VL")
_register("modeling_qknorm_qwen2_5_vl", "QKNormQwen2_5_VL")
