"""Qwen3 and Qwen3-MoE with another style of QK-norm. Only `q_norm` and `k_norm` differ.

This file is saved beside the weights, so it needs torch and transformers alone. Every norm takes and returns
[batch, tokens, heads, head_dim], and applies any temperature itself, so attention kernels work unchanged.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import initialization
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping


class Normalize(nn.Module):
    """Scale the last dimension to an RMS of one.

    A weightless module of its own, because some servers replace any module that looks like an RMSNorm with their
    kernel for one-dimensional gains.
    """

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class StyledNorm(nn.Module):
    def __init__(self, head_dim: int, eps: float) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.normalize = Normalize(eps)

    def reset_parameters(self) -> None:
        """Start where a fresh Qwen3 norm does."""
        for name, parameter in self.named_parameters():
            initialization.constant_(parameter, self.neutral_temperature() if name == "temperature" else 1.0)

    def neutral_temperature(self) -> float:
        return self.head_dim**-0.5


class PerHeadNorm(StyledNorm):
    """Gains for each head. The queries' temperature takes the place of 1/sqrt(head_dim)."""

    def __init__(self, heads: int, head_dim: int, eps: float, is_query: bool) -> None:
        super().__init__(head_dim, eps)
        self.weight = nn.Parameter(torch.empty(heads, head_dim))
        self.temperature = nn.Parameter(torch.empty(heads)) if is_query else None

    def forward(self, x: Tensor) -> Tensor:
        gain: Tensor = self.weight
        if self.temperature is not None:  # attention will still divide by sqrt(head_dim)
            gain = gain.float() * self.temperature.float()[:, None] * self.head_dim**0.5
        return self.normalize(x) * gain.to(x.dtype)


class CosineNorm(StyledNorm):
    """Unit vectors, so that a logit is the query head's temperature times a cosine."""

    def __init__(self, heads: int, head_dim: int, eps: float, is_query: bool) -> None:
        super().__init__(head_dim, eps)
        self.temperature = nn.Parameter(torch.empty(heads)) if is_query else None

    def neutral_temperature(self) -> float:
        return self.head_dim**0.5

    def forward(self, x: Tensor) -> Tensor:
        if self.temperature is None:
            return self.normalize(x) * self.head_dim**-0.5
        return self.normalize(x) * self.temperature[:, None].to(x.dtype)  # attention's scaling makes it a unit vector


class FullWidthNorm(StyledNorm):
    """One RMS over all heads together."""

    def __init__(self, heads: int, head_dim: int, eps: float, is_query: bool) -> None:
        super().__init__(head_dim, eps)
        self.weight = nn.Parameter(torch.empty(heads * head_dim))

    def forward(self, x: Tensor) -> Tensor:
        return (self.normalize(x.flatten(-2)) * self.weight.to(x.dtype)).view_as(x)


NORMS = {"per-head": PerHeadNorm, "cosine": CosineNorm, "full-width": FullWidthNorm}


def whole_attention(plan: dict[str, str]) -> dict[str, str]:
    """Tensor parallelism splits only the MLP: a norm given some of its heads would need its gains split to match."""
    return {pattern: style for pattern, style in plan.items() if ".self_attn." not in pattern}


class QKNormConfig(transformers.Qwen3Config):
    model_type = "qknorm"
    base_model_tp_plan = whole_attention(transformers.Qwen3Config.base_model_tp_plan)
    qk_norm_style: str = "per-head"


class QKNormMoeConfig(transformers.Qwen3MoeConfig):
    model_type = "qknorm_moe"
    base_model_tp_plan = whole_attention(transformers.Qwen3MoeConfig.base_model_tp_plan)
    qk_norm_style: str = "per-head"


class WithStyledNorms:
    """Swaps the norms into a stock model, once it is built and before its weights are initialized."""

    config: Any
    base_model: Any

    def post_init(self) -> None:
        config = self.config
        for layer in self.base_model.layers:
            attention = layer.self_attn
            if config.qk_norm_style != "qwen3" and not isinstance(attention.q_norm, StyledNorm):
                norm = NORMS[config.qk_norm_style]
                attention.q_norm = norm(config.num_attention_heads, attention.head_dim, config.rms_norm_eps, True)
                attention.k_norm = norm(config.num_key_value_heads, attention.head_dim, config.rms_norm_eps, False)
                attention.q_norm.reset_parameters()
                attention.k_norm.reset_parameters()
        super().post_init()  # type: ignore[misc]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, StyledNorm):
            module.reset_parameters()
        else:
            super()._init_weights(module)  # type: ignore[misc]


class QKNormModel(WithStyledNorms, transformers.Qwen3Model):
    config_class = QKNormConfig


class QKNormForCausalLM(WithStyledNorms, transformers.Qwen3ForCausalLM):
    config_class = QKNormConfig


class QKNormForSequenceClassification(WithStyledNorms, transformers.Qwen3ForSequenceClassification):
    config_class = QKNormConfig


class QKNormForTokenClassification(WithStyledNorms, transformers.Qwen3ForTokenClassification):
    config_class = QKNormConfig


class QKNormForQuestionAnswering(WithStyledNorms, transformers.Qwen3ForQuestionAnswering):
    base_model_prefix = "model"  # the stock class looks for "transformer", and so misses the stored decoder
    config_class = QKNormConfig


class QKNormMoeModel(WithStyledNorms, transformers.Qwen3MoeModel):
    config_class = QKNormMoeConfig


class QKNormMoeForCausalLM(WithStyledNorms, transformers.Qwen3MoeForCausalLM):
    config_class = QKNormMoeConfig


class QKNormMoeForSequenceClassification(WithStyledNorms, transformers.Qwen3MoeForSequenceClassification):
    config_class = QKNormMoeConfig


class QKNormMoeForTokenClassification(WithStyledNorms, transformers.Qwen3MoeForTokenClassification):
    config_class = QKNormMoeConfig


class QKNormMoeForQuestionAnswering(WithStyledNorms, transformers.Qwen3MoeForQuestionAnswering):
    base_model_prefix = "model"
    config_class = QKNormMoeConfig


# The task heads build their decoder with AutoModel, which must know these configs even when only a head was asked for.
transformers.AutoModel.register(QKNormConfig, QKNormModel, exist_ok=True)
transformers.AutoModel.register(QKNormMoeConfig, QKNormMoeModel, exist_ok=True)

# Without this, transformers doesn't fuse the stored experts of a custom class, and silently leaves them random.
register_checkpoint_conversion_mapping("qknorm_moe", get_checkpoint_conversion_mapping("qwen3_moe"), overwrite=True)

try:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
except ImportError:
    pass
else:
    LORA_TARGETS.update(dict.fromkeys(("qknorm", "qknorm_moe"), LORA_TARGETS["qwen3"]))
