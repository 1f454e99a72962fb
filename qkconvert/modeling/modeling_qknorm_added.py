"""What it takes to add Qwen3's QK-norm to a stock class that has none. Each family has a file that uses this.

This file is saved beside the weights, so it needs torch and transformers alone.
"""

from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

NORMED: dict[type, Any] = {}  # our attention classes, by the stock ones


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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        NORMED.setdefault(cls.stock, cls)

    def __init__(self, config: Any, layer_idx: int) -> None:
        self.stock.__init__(self, config, layer_idx)
        self.q_norm = Qwen3RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = Qwen3RMSNorm(self.head_dim, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.stock.forward(NormedView(self), hidden_states, *args, **kwargs)


class WithNorms:
    """Swaps the attention into a stock model, once it is built and before its weights are initialized."""

    get_decoder: Any

    def post_init(self) -> None:
        for layer in self.get_decoder().layers:
            attention: nn.Module = layer.self_attn
            if ours := NORMED.get(type(attention)):
                layer.self_attn = ours(attention.config, layer.self_attn.layer_idx)
        super().post_init()  # type: ignore[misc]


class WithOurTextConfig:
    """For a vision-language model's config. Each version of transformers has its own way to name that class."""

    text_class: Any
    text_config: Any

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.text_config, dict | None):
            self.text_config = self.text_class(**self.text_config or {})
        super().__post_init__(**kwargs)  # type: ignore[misc]


def store_as_stock(*classes: Any) -> None:
    """Tell transformers the names under which their tensors are stored. It goes by class or by model type."""
    for cls in classes:
        for ours in (cls.__name__, cls.config_class.model_type):
            if mapping := get_checkpoint_conversion_mapping(ours.removeprefix("QKNorm").removeprefix("qknorm_")):
                register_checkpoint_conversion_mapping(ours, mapping, overwrite=True)


def set_default_lora_targets(model_type: str) -> None:
    """PEFT knows no `target_modules` for a new model type."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
    except ImportError:
        return
    LORA_TARGETS[model_type] = LORA_TARGETS["qwen3"]
