"""Ministral 3 with QK-norm, alone or inside Mistral 3. No stock class with QK-norm scales its queries by position.

This file and the one that it imports are saved beside the weights.
"""

import transformers
from transformers.models.ministral3.modeling_ministral3 import Ministral3Attention

from .modeling_qknorm_added import (
    NormedAttention,
    WithNorms,
    WithOurTextConfig,
    set_default_lora_targets,
    store_as_stock,
)


class QKNormMinistral3Attention(NormedAttention, Ministral3Attention):
    stock = Ministral3Attention


class QKNormMinistral3Config(transformers.Ministral3Config):
    model_type = "qknorm_ministral3"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan


class QKNormMinistral3Model(WithNorms, transformers.Ministral3Model):
    config_class = QKNormMinistral3Config


class QKNormMinistral3ForCausalLM(WithNorms, transformers.Ministral3ForCausalLM):
    config_class = QKNormMinistral3Config


class QKNormMinistral3ForSequenceClassification(WithNorms, transformers.Ministral3ForSequenceClassification):
    config_class = QKNormMinistral3Config


class QKNormMinistral3ForTokenClassification(WithNorms, transformers.Ministral3ForTokenClassification):
    config_class = QKNormMinistral3Config


class QKNormMistral3Config(WithOurTextConfig, transformers.Mistral3Config):
    model_type = "qknorm_mistral3"
    text_class = QKNormMinistral3Config


class QKNormMistral3Model(transformers.Mistral3Model):
    config_class = QKNormMistral3Config


class QKNormMistral3ForConditionalGeneration(transformers.Mistral3ForConditionalGeneration):
    config_class = QKNormMistral3Config


# Mistral 3 and the task heads build their decoder with AutoModel.
transformers.AutoModel.register(QKNormMinistral3Config, QKNormMinistral3Model, exist_ok=True)
store_as_stock(QKNormMistral3Model, QKNormMistral3ForConditionalGeneration)
set_default_lora_targets("qknorm_ministral3")
