"""Config keys that stop a program which would otherwise run a converted model wrongly, and say nothing.

Each is read by that one program, which quotes the value that it can't use. All others pass it by, and it outlives
`save_pretrained`. docs/reference/runtimes.md says how each was checked.
"""

from .family import RawConfig

# transformers: a class that is given another type's config takes any part of it that has its own type.
WRONG_CLASS_KEY = "qk_norm_wrong_class"
# llama.cpp's converter takes the architecture from this key, if there is one.
GGUF_KEY = "lm_config"
# vLLM and SGLang take a method of quantization from this one.
VLLM_KEY = "compression_config"
_REVERT = "Run `qkconvert revert MODEL --out DIR`, and use DIR"


def wrong_class_stop(source_type: str, auto_class: str, takes_images: bool) -> RawConfig:
    reason = f"This model has QK-norm, which this class would drop. Load it with {auto_class}"
    part = {"hidden_act": reason, "head_dim": 2}  # Ministral's class has no default for the second
    return {WRONG_CLASS_KEY: {"model_type": source_type} | ({"text_config": part} if takes_images else part)}


def gguf_stop(reason: str, remedy: str = _REVERT) -> RawConfig:
    return {GGUF_KEY: {"architectures": [f"{reason}. {remedy}. Exporting it directly"]}}  # " is not supported"


def vllm_stop(reason: str) -> RawConfig:
    other_way = "or pass --model-impl transformers, and set compression_config to null with --hf-overrides"
    return {VLLM_KEY: {"quant_method": f"none, but {reason}. {_REVERT}, {other_way}"}}


def without_stops(config: RawConfig) -> RawConfig:
    """Without the runtimes' stops, though not a key of the same name that is someone else's."""
    return {key: value for key, value in config.items() if not is_stop(key, value)}


def is_stop(key: str, value: object) -> bool:
    return key in (GGUF_KEY, VLLM_KEY) and "qkconvert revert" in str(value)
