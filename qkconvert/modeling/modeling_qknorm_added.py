"""Ministral 3, Qwen2-MoE, Qwen2-VL and Qwen2.5-VL with Qwen3's QK-norm added. No stock class with it is like them.

This file is saved beside the weights, so it needs torch and transformers alone.
"""

from typing import Any

import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.ministral3.modeling_ministral3 import Ministral3Attention
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLAttention
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeAttention
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLAttention
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm


class NormedView:
    """An attention module as its stock forward sees it here: the projections of q and k end in their norms.

    So that forward is never copied, and the real projections stay plain, with any LoRA ahead of the norm.
    """

    def __init__(self, attention: Any) -> None:
        self.attention = attention

    def __getattr__(self, name: str) -> Any:
        return getattr(self.attention, name)

    def q_proj(self, x: Tensor) -> Tensor:
        return self.q_norm(self.attention.q_proj(x).unflatten(-1, (-1, self.head_dim))).flatten(-2)

    def k_proj(self, x: Tensor) -> Tensor:
        return self.k_norm(self.attention.k_proj(x).unflatten(-1, (-1, self.head_dim))).flatten(-2)


class NormedAttention:
    stock: Any
    head_dim: int

    def __init__(self, config: Any, layer_idx: int) -> None:
        self.stock.__init__(self, config, layer_idx)
        self.q_norm = Qwen3RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = Qwen3RMSNorm(self.head_dim, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.stock.forward(NormedView(self), hidden_states, *args, **kwargs)


class QKNormMinistral3Attention(NormedAttention, Ministral3Attention):
    stock = Ministral3Attention


class QKNormQwen2MoeAttention(NormedAttention, Qwen2MoeAttention):
    stock = Qwen2MoeAttention


class QKNormQwen2VLAttention(NormedAttention, Qwen2VLAttention):
    stock = Qwen2VLAttention


class QKNormQwen2_5_VLAttention(NormedAttention, Qwen2_5_VLAttention):
    stock = Qwen2_5_VLAttention


NORMED = {ours.stock: ours for ours in NormedAttention.__subclasses__()}


class WithNorms:
    """Swaps the attention into a stock model, once it is built and before its weights are initialized."""

    get_decoder: Any

    def post_init(self) -> None:
        for layer in self.get_decoder().layers:
            attention: nn.Module = layer.self_attn
            if ours := NORMED.get(type(attention)):
                layer.self_attn = ours(attention.config, layer.self_attn.layer_idx)
        super().post_init()  # type: ignore[misc]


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


class QKNormMistral3Config(transformers.Mistral3Config):
    model_type = "qknorm_mistral3"
    sub_configs_defaults = {**transformers.Mistral3Config.sub_configs_defaults, "text_config": QKNormMinistral3Config}


class QKNormMistral3Model(transformers.Mistral3Model):
    config_class = QKNormMistral3Config


class QKNormMistral3ForConditionalGeneration(transformers.Mistral3ForConditionalGeneration):
    config_class = QKNormMistral3Config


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


class QKNormQwen2VLTextConfig(transformers.Qwen2VLTextConfig):
    model_type = "qknorm_qwen2_vl_text"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan


class QKNormQwen2VLConfig(transformers.Qwen2VLConfig):
    model_type = "qknorm_qwen2_vl"
    sub_configs_defaults = {**transformers.Qwen2VLConfig.sub_configs_defaults, "text_config": QKNormQwen2VLTextConfig}


class QKNormQwen2VLModel(WithNorms, transformers.Qwen2VLModel):
    config_class = QKNormQwen2VLConfig


class QKNormQwen2VLForConditionalGeneration(WithNorms, transformers.Qwen2VLForConditionalGeneration):
    config_class = QKNormQwen2VLConfig


class QKNormQwen2_5_VLTextConfig(transformers.Qwen2_5_VLTextConfig):
    model_type = "qknorm_qwen2_5_vl_text"
    base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan


class QKNormQwen2_5_VLConfig(transformers.Qwen2_5_VLConfig):
    model_type = "qknorm_qwen2_5_vl"
    sub_configs_defaults = {
        **transformers.Qwen2_5_VLConfig.sub_configs_defaults,
        "text_config": QKNormQwen2_5_VLTextConfig,
    }


class QKNormQwen2_5_VLModel(WithNorms, transformers.Qwen2_5_VLModel):
    config_class = QKNormQwen2_5_VLConfig


class QKNormQwen2_5_VLForConditionalGeneration(WithNorms, transformers.Qwen2_5_VLForConditionalGeneration):
    config_class = QKNormQwen2_5_VLConfig


# Mistral 3 and the task heads build their decoder with AutoModel.
transformers.AutoModel.register(QKNormMinistral3Config, QKNormMinistral3Model, exist_ok=True)
transformers.AutoModel.register(QKNormQwen2MoeConfig, QKNormQwen2MoeModel, exist_ok=True)

# Without these, transformers doesn't know the names under which a custom class's tensors are stored.
for ours, stock in {
    "QKNormMistral3Model": "Mistral3Model",
    "QKNormMistral3ForConditionalGeneration": "mistral3",
    "qknorm_qwen2_moe": "qwen2_moe",
    "QKNormQwen2VLModel": "Qwen2VLModel",
    "QKNormQwen2VLForConditionalGeneration": "Qwen2VLForConditionalGeneration",
    "QKNormQwen2_5_VLModel": "Qwen2_5_VLModel",
    "QKNormQwen2_5_VLForConditionalGeneration": "Qwen2_5_VLForConditionalGeneration",
}.items():
    register_checkpoint_conversion_mapping(ours, get_checkpoint_conversion_mapping(stock), overwrite=True)


def set_default_lora_targets(*model_types: str) -> None:
    """PEFT knows no `target_modules` for a new model type."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
    except ImportError:
        return
    LORA_TARGETS.update(dict.fromkeys(model_types, LORA_TARGETS["qwen3"]))


set_default_lora_targets("qknorm_ministral3", "qknorm_qwen2_moe")
