"""The configs of the classes with QK-norm. Every size is spelt out, because each has its own defaults."""

import copy
from collections.abc import Sequence

from transformers import PreTrainedConfig

from .family import NoTargetError, RawConfig, head_size
from .vision_language import OURS

SLIDING, FULL = "sliding_attention", "full_attention"
_SAME_IN_ALL = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "max_position_embeddings", "initializer_range", "rms_norm_eps"),
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_ROUTING = ("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")
SHARED_EXPERT_KEYS = (
    *_ROUTING,
    *("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size", "norm_topk_prob"),
    *("decoder_sparse_step", "mlp_only_layers"),
)
WINDOW_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")


def decoder(config: PreTrainedConfig, model_type: str, *same: str) -> RawConfig:
    """The keys that every target needs, and those in `same`."""
    rope = {key: value for key, value in config.rope_parameters.items() if key != "type"}  # rope_type's old name
    return {
        "model_type": model_type,
        **{key: getattr(config, key) for key in (*_SAME_IN_ALL, *same)},
        "tie_word_embeddings": getattr(config, "tie_word_embeddings", False),  # a VLM may keep it outside
        "head_dim": head_size(config),
        "attention_dropout": config.attention_dropout or 0.0,
        "rope_parameters": copy.deepcopy(rope),
    }


def qwen3(config: PreTrainedConfig, bias: bool = False, layer_types: Sequence[str] = ()) -> RawConfig:
    layer_types = list(layer_types) or [FULL] * config.num_hidden_layers
    window = _window(config, SLIDING in layer_types)
    return decoder(config, "qwen3") | window | {"attention_bias": bool(bias), "layer_types": layer_types}


def qwen3_moe(config: PreTrainedConfig) -> RawConfig:
    return {
        **decoder(config, "qwen3_moe", *_ROUTING),
        **_window(config, config.sliding_window is not None),
        "attention_bias": False,
        "num_experts": config.num_local_experts,
        "moe_intermediate_size": config.intermediate_size,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def like_llama(config: PreTrainedConfig) -> RawConfig:
    return hy_v3(config) if config.mlp_bias else qwen3(config, config.attention_bias)


def hy_v3(config: PreTrainedConfig) -> RawConfig:
    """The target for biases in the MLP. None of its experts are used."""
    fields = decoder(config, "hy_v3", "attention_bias", "mlp_bias")
    return fields | {"mlp_layer_types": ["dense"] * config.num_hidden_layers}


def glm4_moe(config: PreTrainedConfig) -> RawConfig:
    """The target for RoPE on a part of each head. None of its experts are used."""
    dense = {"first_k_dense_replace": config.num_hidden_layers, "num_nextn_predict_layers": 0}
    return decoder(config, "glm4_moe") | dense | {"attention_bias": False, "use_qk_norm": True}


def exaone_moe(config: PreTrainedConfig) -> RawConfig:
    """The target for layers without RoPE. Only its sliding layers get RoPE, so their window is the whole context."""
    if config.attention_bias or config.mlp_bias or SLIDING in config.layer_types:
        raise NoTargetError("no stock class with QK-norm has layers without RoPE beside biases or a sliding window")
    depth = config.num_hidden_layers
    return decoder(config, "exaone_moe") | {
        "layer_types": [SLIDING if has_rope else FULL for has_rope in config.no_rope_layers[:depth]],
        "sliding_window": config.max_position_embeddings,
        "mlp_layer_types": ["dense"] * depth,
        "first_k_dense_replace": depth,
    }


def ours(config: PreTrainedConfig, *same: str) -> RawConfig:
    """The source's own class, with the norms added by our modeling file."""
    return decoder(config, OURS + type(config).model_type, *same)


def _window(config: PreTrainedConfig, slides: bool) -> RawConfig:
    if slides and not (config.sliding_window or 0) > 0:
        raise ValueError("layers use a sliding window, but sliding_window is not positive")
    return {"use_sliding_window": slides, "sliding_window": config.sliding_window if slides else None}
