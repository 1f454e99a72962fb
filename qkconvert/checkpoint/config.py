"""From config.json to a checked config, and from a source's config to its converted model's."""

import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from .. import modeling
from ..errors import InputError, first_line
from ..families.table import FAMILIES, SLIDING, foreign_keys, head_size, legacy_rope_keys, translate

MAX_CONFIG_BYTES = 4 * 2**20
_FIX = "Correct config.json, or download the model again."
_SIZE_LIMITS = {
    "num_hidden_layers": 1024,
    "num_local_experts": 1024,
    "num_attention_heads": 4096,
    "num_key_value_heads": 4096,
    "head_dim": 4096,
    "hidden_size": 2**18,
    "intermediate_size": 2**20,
    "vocab_size": 2**23,
    "max_position_embeddings": 2**32,
}


def resolve(raw: dict[str, Any], name: str = "the model") -> PreTrainedConfig:
    """The config that transformers makes of these keys, without running any code that they name."""
    for key, limit in _SIZE_LIMITS.items():
        value = raw.get(key)
        if value is not None and not (type(value) is int and 1 <= value <= limit):
            raise InputError(f"{key} of {name} is {value!r:.40}, not a whole number from 1 to {limit:,}.", _FIX)
    fields = {key: copy.deepcopy(value) for key, value in raw.items() if not key.startswith("_")}
    kind = fields.pop("model_type")
    if kind == "mistral" and "layer_types" in fields:  # as AutoConfig.from_pretrained does
        kind = "ministral"
    for key in ("attn_implementation", "dtype", "torch_dtype"):  # the tensors say what their dtype is
        fields.pop(key, None)
    try:
        config = AutoConfig.for_model(kind, **fields)
        _check_geometry(config)
        model = skeleton(config)
        rotary = type(model.model.rotary_emb)(config)
        cos, _ = rotary(torch.zeros(1), torch.arange(2)[None])
        if cos.shape[-1] != head_size(config) or not cos.isfinite().all():
            raise ValueError("its RoPE settings don't give a finite turn to every channel of a head")
    except Exception as error:  # transformers meets a bad value wherever it first uses it
        raise InputError(f"The config of {name} is not valid: {first_line(error)}.", _FIX) from error
    return config


def _check_geometry(config: PreTrainedConfig) -> None:
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if head_size(config) % 2 or head_size(config) < 4:
        raise ValueError("head_dim must be even and at least 4")
    if not 0 <= config.rms_norm_eps < 1:
        raise ValueError("rms_norm_eps must be a small positive number")
    if config.max_position_embeddings < 16:
        raise ValueError("max_position_embeddings must be at least 16")
    if family := FAMILIES.get(config.model_type):
        fields = translate(config)
        if (fields["use_sliding_window"] or SLIDING in fields.get("layer_types", ())) and not (
            (fields["sliding_window"] or 0) > 0
        ):
            raise ValueError("layers use a sliding window, but sliding_window is not positive")
        if family.has_experts and not 1 <= config.num_experts_per_tok <= config.num_local_experts:
            raise ValueError("num_experts_per_tok must be between 1 and num_local_experts")


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model's modules without their weights."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="sdpa",
            experts_implementation="eager",
            trust_remote_code=False,
        )
    return model.eval().requires_grad_(False)


def converted_fields(source: PreTrainedConfig, raw: dict[str, Any], style: str) -> dict[str, Any]:
    """The keys of the converted model's config.json."""
    fields = translate(source)
    fields |= foreign_keys(raw, fields)
    if style == "qwen3":
        return fields | legacy_rope_keys(source)
    # No legacy RoPE keys here: under a custom model type they crash AutoTokenizer.
    return fields | modeling.config_fields(style, has_experts=FAMILIES[source.model_type].has_experts)
