"""All that differs between model families: which convert, and how each is spelt as Qwen3."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from ..errors import InputError

SLIDING, FULL = "sliding_attention", "full_attention"
UNQUANTISED = "Pass the unquantised model, convert that, and quantise afterwards."


@dataclass(frozen=True)
class Family:
    title: str
    has_bias: Callable[[PreTrainedConfig], bool] = lambda config: False
    slides: Callable[[PreTrainedConfig, int], bool] = lambda config, layer: False
    has_experts: bool = False


def _every_layer(config: PreTrainedConfig, layer: int) -> bool:
    return config.sliding_window is not None


def _by_layer_type(config: PreTrainedConfig, layer: int) -> bool:
    return config.layer_types[layer] == SLIDING


FAMILIES = {
    "llama": Family("Llama", has_bias=lambda config: config.attention_bias),
    "qwen2": Family("Qwen2", has_bias=lambda config: True, slides=_by_layer_type),
    "mistral": Family("Mistral", slides=_every_layer),
    "ministral": Family("Ministral", slides=_by_layer_type),
    "mixtral": Family("Mixtral", slides=_every_layer, has_experts=True),
}
CONVERTED_TYPES = ("qwen3", "qwen3_moe", "qknorm", "qknorm_moe")
_NORMED_TYPES = (*CONVERTED_TYPES, "qwen3_next", "qwen3_5", "olmo2", "olmo3", "olmoe", "gemma3", "gemma3_text")
_NO_STOCK_TARGET = {
    "qwen2_moe": "Qwen2-MoE has a shared expert, which no stock class with QK-norm has",
    "ministral3": "Ministral 3 scales its queries by position, which Qwen3 can't",
}
_SUPPORTED = "Pass a Llama, Qwen2, Qwen2.5, Mistral, Ministral or Mixtral text model."


def refuse_unconvertible(raw: dict[str, Any], name: str) -> None:
    """Check a config, as stored, for all that has no exact Qwen3 form."""
    kind = raw.get("model_type")
    if not isinstance(kind, str):
        raise InputError(f"The config of {name} has no model_type.", _SUPPORTED)
    if kind in _NORMED_TYPES:
        raise InputError(f"{name} ({kind}) already has QK-norm, so there is nothing to do.", "Train it as it is.")
    if "vision_config" in raw or "text_config" in raw:
        cause = f"{name} is a multimodal wrapper ({kind})."
        raise InputError(cause, "Save its language model alone with save_pretrained, and pass that.")
    if kind in _NO_STOCK_TARGET:
        raise InputError(f"{name} ({kind}) can't be converted: {_NO_STOCK_TARGET[kind]}.", _SUPPORTED)
    if kind not in FAMILIES:
        raise InputError(f"{name} has the unsupported model_type '{kind}'.", _SUPPORTED)
    if kind == "llama" and raw.get("mlp_bias"):
        raise InputError(f"{name} sets mlp_bias, and Qwen3's MLP has no biases.", "Pass a model without them.")
    if raw.get("is_causal") is False:
        raise InputError(f"{name} sets is_causal to false.", "Pass a causal language model.")


def refuse_quantised(raw: dict[str, Any], name: str) -> None:
    if settings := raw.get("quantization_config") or raw.get("quantization") or raw.get("compression_config"):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        raise InputError(f"{name} is quantised{f' ({method})' if method else ''}.", UNQUANTISED)


_SAME_IN_QWEN3 = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "max_position_embeddings", "initializer_range", "rms_norm_eps"),
    *("use_cache", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)
# Keys that the translation replaces, that describe the old files, or that nothing reads any more.
_SUPERSEDED = {
    *("auto_map", "transformers_weights", "transformers_version", "torch_dtype", "dtype", "tokenizer_class"),
    *("rope_theta", "rope_scaling", "layer_types", "max_window_layers", "num_local_experts", "router_jitter_noise"),
    *("mlp_bias", "pretraining_tp", "is_llama_config", "rope_interleaved", "use_mrope", "attn_implementation"),
}


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def sliding_window(config: PreTrainedConfig) -> int:
    """Its length if any layer of a source or a converted model has one, or else 0."""
    family = FAMILIES.get(config.model_type)
    slides = family is None or any(family.slides(config, layer) for layer in range(config.num_hidden_layers))
    return (config.sliding_window or 0) if slides else 0


def translate(config: PreTrainedConfig) -> dict[str, Any]:
    """The Qwen3 config with the same arithmetic. Every size is spelt out, because Qwen3's defaults differ."""
    family = FAMILIES[config.model_type]
    layers = [SLIDING if family.slides(config, i) else FULL for i in range(config.num_hidden_layers)]
    fields = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        **{key: getattr(config, key) for key in _SAME_IN_QWEN3},
        "head_dim": head_size(config),
        "attention_bias": bool(family.has_bias(config)),
        "attention_dropout": config.attention_dropout or 0.0,
        "rope_parameters": copy.deepcopy(config.rope_parameters),
        "use_sliding_window": SLIDING in layers,
        "sliding_window": config.sliding_window if SLIDING in layers else None,
    }
    if not family.has_experts:
        return fields | {"layer_types": layers, "max_window_layers": [*layers, SLIDING].index(SLIDING)}
    return fields | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": config.num_local_experts,
        "num_experts_per_tok": config.num_experts_per_tok,
        "moe_intermediate_size": config.intermediate_size,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "output_router_logits": config.output_router_logits,
        "router_aux_loss_coef": config.router_aux_loss_coef,
    }


def foreign_keys(raw: dict[str, Any], translated: dict[str, Any]) -> dict[str, Any]:
    """What the translation doesn't know, and a server or a trainer may read."""
    known = _SUPERSEDED | translated.keys()
    return {key: value for key, value in raw.items() if key not in known and not key.startswith("_")}


def legacy_rope_keys(config: PreTrainedConfig) -> dict[str, Any]:
    """transformers 4 and most servers ignore `rope_parameters`, and would silently use a theta of 10,000."""
    scaling = dict(config.rope_parameters)
    theta = scaling.pop("rope_theta")
    return {"rope_theta": theta, "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}


_RENAMES = (
    (r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|^module\.", ""),  # left by trainers' wrappers
    (r"^(?=(layers|embed_tokens|norm)\.)", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
)


def standard_name(key: str) -> str:
    """What Qwen3 calls a stored tensor."""
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def expert_parts(name: str, experts: int) -> list[list[str]]:
    """For a parameter that transformers fuses on load, each expert's stored tensors in order. Otherwise empty."""
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts"):
        return []
    parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
    return [[f"{prefix}.{expert}.{part}.weight" for part in parts] for expert in range(experts)]
