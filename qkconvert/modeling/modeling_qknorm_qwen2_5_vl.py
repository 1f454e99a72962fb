"""Qwen2.5-VL with QK-norm. Qwen3-VL has that, but lays out the three axes of its RoPE in another way.

This file and the one that it imports are saved beside the weights.
"""

import transformers
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLAttention

from .modeling_qknorm_added import NormedAttention, WithNorms, WithOurTextConfig, store_as_stock


class QKNormQwen2_5_VLAttention(NormedAttention, Qwen2_5_VLAttention):
    stock = Qwen2_5_VLAttention


class QKNormQwen2_5_VLTextConfig(transformers.Qwen2_5_VLTextConfig):
    model_type = "qknorm_qwen2_5_vl_text"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan


class QKNormQwen2_5_VLConfig(WithOurTextConfig, transformers.Qwen2_5_VLConfig):
    model_type = "qknorm_qwen2_5_vl"
    text_class = QKNormQwen2_5_VLTextConfig


class QKNormQwen2_5_VLModel(WithNorms, transformers.Qwen2_5_VLModel):
    config_class = QKNormQwen2_5_VLConfig


class QKNormQwen2_5_VLForConditionalGeneration(WithNorms, transformers.Qwen2_5_VLForConditionalGeneration):
    config_class = QKNormQwen2_5_VLConfig


store_as_stock(QKNormQwen2_5_VLModel, QKNormQwen2_5_VLForConditionalGeneration)
