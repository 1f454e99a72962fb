"""What is refused from its config.json alone, and why."""

from ..errors import InputError
from .family import Fields
from .table import SOURCES, TARGETS

UNQUANTISED = "Pass the unquantised model, convert that, and quantise afterwards."
SUPPORTED = f"These convert: {', '.join(family.title for family in SOURCES.values())}."
_QUANTISATION_KEYS = ("quantization", "compression_config", "quantization_config")
_NORMED = (*TARGETS, "qwen3_5", "qwen3_5_text", "qwen3_vl_text", "olmo2", "olmo3", "olmoe", "gemma3_text")
_LEFT_OUT = {
    "llama4_text": "Llama 4's chunked attention and layers without RoPE have no stock class with QK-norm",
    "mllama_text_model": "Llama 3.2 Vision's cross-attention layers have no stock class with QK-norm throughout",
    "qwen": "the first Qwen runs only by its own code, and has no class in transformers",
    "mistral4": "Mistral 4's latent attention has no q and k of each head to fit",
    "gemma2": "Gemma 2 caps its logits in a way that Gemma 3 ignores",
    "ministral3": "Ministral 3 scales its queries by position, which Qwen3 can't",
}


def text_type(raw: Fields, name: str) -> str:
    """The model type of the language model."""
    if not isinstance(raw.get("model_type"), str):
        raise InputError(f"The config of {name} has no model_type.", SUPPORTED)
    text = raw.get("text_config")
    return str(text.get("model_type", raw["model_type"]) if isinstance(text, dict) else raw["model_type"])


def refuse_unconvertible(raw: Fields, name: str) -> None:
    kind = text_type(raw, name)
    if kind in _NORMED:
        remedy = "Train it as it is. If its gains have grown too high, give --max-logit to cool it."
        raise InputError(f"{name} ({kind}) already has QK-norm, so there is nothing to do.", remedy)
    if reason := _LEFT_OUT.get(kind) or _LEFT_OUT.get(f"{kind}_text"):
        raise InputError(f"{name} ({raw['model_type']}) can't be converted: {reason}.", SUPPORTED)
    if "vision_config" in raw or "text_config" in raw:
        raise InputError(f"{name} is a multimodal wrapper ({raw['model_type']}).", SUPPORTED)
    if kind not in SOURCES:
        raise InputError(f"{name} has the unsupported model_type '{kind}'.", SUPPORTED)
    if raw.get("is_causal") is False:
        raise InputError(f"{name} sets is_causal to false.", "Pass a model with causal attention.")


def without_quantisation(raw: Fields, name: str) -> Fields:
    """Merging after QLoRA leaves the settings behind. For these methods, the tensors will show if they still hold."""
    key = next((key for key in _QUANTISATION_KEYS if raw.get(key)), None)
    if key is None:
        return raw
    method = raw[key].get("quant_method") if isinstance(raw[key], dict) else None
    if key != "quantization_config" or method not in (None, "bitsandbytes", "gptq", "awq", "fp8"):
        leftover = f"If the weights are plain floats and {key} is a leftover, delete that key from config.json."
        raise InputError(f"{name} is quantised{f' ({method})' if method else ''}.", f"{UNQUANTISED} {leftover}")
    return {key: value for key, value in raw.items() if key not in (*_QUANTISATION_KEYS, "_pre_quantization_dtype")}
