"""Granite with QK-norm, in any style. No stock class with QK-norm has its four multipliers.

Folding those into the weights would give the same outputs, but each weight would then train at another pace.
This file and the two that it imports are saved beside the weights.
"""

from typing import Any

import transformers
from transformers.models.granite.modeling_granite import GraniteAttention

from .modeling_qknorm import NORMS, WithStyledNorms, whole_attention
from .modeling_qknorm_added import NormedAttention, WithNorms, set_default_lora_targets


class QKNormGraniteAttention(NormedAttention, GraniteAttention):
    stock = GraniteAttention


class QKNormGraniteConfig(transformers.GraniteConfig):
    model_type = "qknorm_granite"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan
    qk_norm_style: str = "qwen3"

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.qk_norm_style in NORMS:
            self.base_model_tp_plan = whole_attention(self.base_model_tp_plan)


class QKNormGraniteModel(WithNorms, WithStyledNorms, transformers.GraniteModel):
    config_class = QKNormGraniteConfig


class QKNormGraniteForCausalLM(WithNorms, WithStyledNorms, transformers.GraniteForCausalLM):
    config_class = QKNormGraniteConfig


set_default_lora_targets("qknorm_granite")
