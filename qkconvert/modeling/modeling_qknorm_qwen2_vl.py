"""Qwen2-VL with QK-norm. Qwen3-VL has that, but lays out the three axes of its RoPE in another way.

This file and the one that it imports are saved beside the weights.
"""

import transformers
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLAttention

from .modeling_qknorm_added import NormedAttention, WithNorms, WithOurTextConfig, store_as_stock


class QKNormQwen2VLAttention(NormedAttention, Qwen2VLAttention):
    stock = Qwen2VLAttention


class QKNormQwen2VLTextConfig(transformers.Qwen2VLTextConfig):
    model_type = "qknorm_qwen2_vl_text"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan


class QKNormQwen2VLConfig(WithOurTextConfig, transformers.Qwen2VLConfig):
    model_type = "qknorm_qwen2_vl"
    text_class = QKNormQwen2VLTextConfig


class QKNormQwen2VLModel(WithNorms, transformers.Qwen2VLModel):
    config_class = QKNormQwen2VLConfig


class QKNormQwen2VLForConditionalGeneration(WithNorms, transformers.Qwen2VLForConditionalGeneration):
    config_class = QKNormQwen2VLConfig


store_as_stock(QKNormQwen2VLModel, QKNormQwen2VLForConditionalGeneration)
