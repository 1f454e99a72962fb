"""The families, by model type. A new one is an entry here and one in tests/tiny.py."""

import math

from transformers import PreTrainedConfig

from . import targets
from .family import Family, NoTargetError, RawConfig, TensorTransform, head_size
from .targets import SLIDING


def _mistral(config: PreTrainedConfig) -> RawConfig:
    slides = config.sliding_window is not None
    return targets.qwen3(config, layer_types=[SLIDING] * config.num_hidden_layers if slides else ())


def _ministral3_stretch(config: PreTrainedConfig) -> float:
    """The most that a query is lengthened. It grows at each multiple of the original context."""
    rope = config.rope_parameters
    stretches = (config.max_position_embeddings - 1) // rope["original_max_position_embeddings"]
    return max(1, abs(1 + rope["llama_4_scaling_beta"] * math.log1p(stretches)))


def _ministral3(config: PreTrainedConfig) -> RawConfig:
    if config.rope_parameters["llama_4_scaling_beta"]:
        return targets.ours(config, "sliding_window")
    fields = _mistral(config)
    unread = {"llama_4_scaling_beta", "max_position_embeddings"}
    return fields | {"rope_parameters": {k: v for k, v in fields["rope_parameters"].items() if k not in unread}}


def _qwen_vl(config: PreTrainedConfig) -> RawConfig:
    """Qwen3-VL interleaves the three axes of its RoPE, where these give each a block of channels."""
    return targets.ours(config, *targets.WINDOW_KEYS)


def _qwen2_moe(config: PreTrainedConfig) -> RawConfig:
    """Qwen3-Next has a shared expert too, but would need a doubled o_proj, and a gate that training moves."""
    return targets.ours(config, "qkv_bias", *targets.SHARED_EXPERT_KEYS, *targets.WINDOW_KEYS)


def _granite(config: PreTrainedConfig) -> RawConfig:
    multipliers = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
    return targets.ours(config, "attention_bias", "mlp_bias", *multipliers)


def _phi3(config: PreTrainedConfig) -> RawConfig:
    slides = (config.sliding_window or config.max_position_embeddings) < config.max_position_embeddings
    if config.rope_parameters["partial_rotary_factor"] == 1:
        fields = _mistral(config) if slides else targets.qwen3(config)
        del fields["rope_parameters"]["partial_rotary_factor"]
    elif slides:
        raise NoTargetError("no stock class with QK-norm has both a sliding window and RoPE on a part of each head")
    else:
        fields = targets.glm4_moe(config)
    if original := fields["rope_parameters"].pop("original_max_position_embeddings", None):
        fields["original_max_position_embeddings"] = original  # where LongRoPE reads it in transformers 4
    return fields


def _phi3_tensors(config: PreTrainedConfig, name: str) -> dict[str, TensorTransform]:
    q, k = (heads * head_size(config) for heads in (config.num_attention_heads, config.num_key_value_heads))
    width = config.intermediate_size
    parts = {
        "qkv_proj": {"q_proj": (0, q), "k_proj": (q, q + k), "v_proj": (q + k, q + 2 * k)},
        "gate_up_proj": {"gate_proj": (0, width), "up_proj": (width, 2 * width)},
    }
    fused = name.split(".")[-2]
    return {name.replace(fused, part): TensorTransform(name, rows) for part, rows in parts.get(fused, {}).items()}


SOURCES = {
    "llama": Family("Llama", targets.like_llama),
    "qwen2": Family("Qwen2", lambda config: targets.qwen3(config, bias=True, layer_types=config.layer_types)),
    "qwen2_moe": Family("Qwen2-MoE", _qwen2_moe),
    "mistral": Family("Mistral", _mistral),
    "ministral": Family("Ministral", lambda config: targets.qwen3(config, layer_types=config.layer_types)),
    "ministral3": Family("Ministral 3", _ministral3),
    "mixtral": Family("Mixtral", targets.qwen3_moe),
    "granite": Family("Granite", _granite),
    "phi3": Family("Phi-3", _phi3, _phi3_tensors),
    "smollm3": Family("SmolLM3", targets.exaone_moe, has_rope=lambda config, i: bool(config.no_rope_layers[i])),
    "qwen2_vl_text": Family("Qwen2-VL", _qwen_vl),
    "qwen2_5_vl_text": Family("Qwen2.5-VL", _qwen_vl),
}
TARGETS = {
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3-MoE"),
    "qwen3_next": Family("Qwen3-Next", gain_offset=1, allows_partial_rope=True),
    "hy_v3": Family("HYV3"),
    "glm4_moe": Family("GLM-4-MoE", allows_partial_rope=True),
    "exaone_moe": Family("EXAONE-MoE", has_rope=lambda config, layer: config.layer_types[layer] == SLIDING),
    "qknorm": Family("Qwen3 with another style of norm"),
    "qknorm_moe": Family("Qwen3-MoE with another style of norm"),
    "qknorm_ministral3": Family("Ministral 3 with QK-norm", query_stretch=_ministral3_stretch),
    "qknorm_granite": Family("Granite with QK-norm", logit_divisor=lambda config: config.logits_scaling),
    "qknorm_qwen2_moe": Family("Qwen2-MoE with QK-norm"),
    "qknorm_qwen2_vl_text": Family("Qwen2-VL with QK-norm"),
    "qknorm_qwen2_5_vl_text": Family("Qwen2.5-VL with QK-norm"),
}
