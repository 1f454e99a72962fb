"""The forms in which earlier releases wrote Granite and Qwen2-MoE: stock classes, with constants folded into weights.

Those weights train at another pace, so no conversion gives them any more. `verify` and `heal` still open them.
"""

from transformers import PreTrainedConfig

from . import targets
from .family import Family, RawConfig, TensorTransform, head_size


def _granite_tensors(config: PreTrainedConfig, name: str) -> dict[str, TensorTransform]:
    """Each multiplier is folded into the weights. A tied head grows with the embedding, and the last norm undoes it."""
    logits = config.logits_scaling * (config.embedding_multiplier if config.tie_word_embeddings else 1)
    scale_by_module = {
        "embed_tokens": config.embedding_multiplier,
        "q_proj": config.attention_multiplier * head_size(config) ** 0.5,
        "o_proj": config.residual_multiplier,
        "down_proj": config.residual_multiplier,
        "norm": 1 / logits if config.architectures[0].endswith("ForCausalLM") else 1,
    }
    scale = scale_by_module.get(name.split(".")[-2], 1)
    return {name: TensorTransform(name, scale=scale)} if scale != 1 else {}


def _qwen3_next(config: PreTrainedConfig) -> RawConfig:
    """The one stock class with QK-norm and a gated shared expert. None of its linear attention is used."""
    fields = targets.decoder(config, "qwen3_next", *targets.SHARED_EXPERT_KEYS)
    fields["rope_parameters"]["partial_rotary_factor"] = 1.0
    return fields | {"attention_bias": config.qkv_bias, "layer_types": [targets.FULL] * config.num_hidden_layers}


def _qwen2_moe_tensors(config: PreTrainedConfig, name: str) -> dict[str, TensorTransform]:
    """Qwen3-Next gates attention's output. Rows of zeros hold that gate at a half, which o_proj makes up for."""
    if ".q_proj." in name:
        return {name: TensorTransform(name, gate_rows=head_size(config))}
    if name.endswith("o_proj.weight"):
        return {name: TensorTransform(name, scale=2)}
    if name.endswith("norm.weight"):
        return {name: TensorTransform(name, shift=-1)}
    return {}


FOLDED = {
    "granite": Family("Granite", targets.like_llama, _granite_tensors),
    "qwen2_moe": Family("Qwen2-MoE", _qwen3_next, _qwen2_moe_tensors),
}
