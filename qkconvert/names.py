"""Tensor names, as Qwen3 spells them."""

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def attention_name(layer: int, part: str) -> str:
    return f"{layer_prefix(layer)}self_attn.{part}"
