"""What transformers makes of a model type, as it loads a config or a tokenizer."""

import copy

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from .family import RawConfig

_LLAMA_TOKENIZER_IN_4 = {"llama", "llava", "ministral", "mistral", "mistral3", "mixtral", "phi3"}


def has_stock_config(raw: RawConfig) -> bool:
    return raw["model_type"] in CONFIG_MAPPING


def load_config(raw: RawConfig) -> PreTrainedConfig:
    """The stock config with these keys. No code that they name is run."""
    fields = {key: copy.deepcopy(value) for key, value in raw.items() if not key.startswith("_")}
    model_type = fields.pop("model_type")
    if model_type == "mistral" and "layer_types" in fields:  # as AutoConfig.from_pretrained does
        model_type = "ministral"
    for key in ("attn_implementation", "dtype", "torch_dtype"):  # the tensors say what their dtype is
        fields.pop(key, None)
    text = fields.get("text_config") or fields
    heads, width = text.get("num_attention_heads"), text.get("hidden_size")
    is_llama = text.get("model_type", model_type) == "llama"
    if not (is_llama and text.get("head_dim") and heads and width and width % heads):
        return AutoConfig.for_model(model_type, **fields)
    # transformers 5 wants Llama's heads to divide its width, although with a head_dim nothing depends on that.
    text["hidden_size"] = heads * text["head_dim"]
    config = AutoConfig.for_model(model_type, **fields)
    config.get_text_config().hidden_size = width
    return config


def has_llama_tokenizer_in_4(config: PreTrainedConfig) -> bool:
    """Whether transformers 4 takes Llama's class if the files name none. Otherwise it takes the one that 5 does."""
    return config.model_type in _LLAMA_TOKENIZER_IN_4
