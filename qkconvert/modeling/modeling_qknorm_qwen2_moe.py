"""Qwen2-MoE with QK-norm. The one stock class with both that and a shared expert would train at another pace.

This file and the one that it imports are saved beside the weights.
"""

import transformers
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeAttention

from .modeling_qknorm_added import NormedAttention, WithNorms, set_default_lora_targets, store_as_stock


class QKNormQwen2MoeAttention(NormedAttention, Qwen2MoeAttention):
    stock = Qwen2MoeAttention


class QKNormQwen2MoeConfig(transformers.Qwen2MoeConfig):
    model_type = "qknorm_qwen2_moe"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan


class QKNormQwen2MoeModel(WithNorms, transformers.Qwen2MoeModel):
    config_class = QKNormQwen2MoeConfig


class QKNormQwen2MoeForCausalLM(WithNorms, transformers.Qwen2MoeForCausalLM):
    config_class = QKNormQwen2MoeConfig


class QKNormQwen2MoeForSequenceClassification(WithNorms, transformers.Qwen2MoeForSequenceClassification):
    config_class = QKNormQwen2MoeConfig


class QKNormQwen2MoeForTokenClassification(WithNorms, transformers.Qwen2MoeForTokenClassification):
    config_class = QKNormQwen2MoeConfig


# The task heads build their decoder with AutoModel.
transformers.AutoModel.register(QKNormQwen2MoeConfig, QKNormQwen2MoeModel, exist_ok=True)
store_as_stock(QKNormQwen2MoeModel)
set_default_lora_targets("qknorm_qwen2_moe")
