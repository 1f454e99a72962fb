"""What is refused from its config.json alone, and why."""

import transformers

from ..errors import InputError
from .family import RawConfig
from .stops import is_stop
from .table import SOURCES, TARGETS
from .vision_language import OURS, VISION_LANGUAGE_MODELS

UNQUANTIZED = "Pass the unquantized model, convert that, and quantize afterwards."
LOAD_WITH_AUTO = "Load it with AutoModelForCausalLM, or the Auto class of its task. In axolotl, delete model_type."
_TITLES = dict.fromkeys(
    [family.title for family in SOURCES.values()] + [each.title for each in VISION_LANGUAGE_MODELS.values()]
)
SUPPORTED = f"These convert: {', '.join(_TITLES)}."
_QUANTIZATION_KEYS = ("quantization", "compression_config", "quantization_config")
_NORMED = (*TARGETS, "qwen3_5", "qwen3_5_text", "qwen3_vl_text", "olmo2", "olmo3", "olmoe", "gemma3_text")
_PARTS = ("text_config", "vision_config", "audio_config", "thinker_config", "llm_config")
_LEFT_OUT = {
    "llama4_text": "Llama 4's chunked attention and layers without RoPE have no stock class with QK-norm",
    "mllama_text_model": "Llama 3.2 Vision's cross-attention layers have no stock class with QK-norm throughout",
    "qwen": "the first Qwen runs only by its own code, and has no class in transformers",
    "mistral4": "Mistral 4's latent attention has no q and k of each head to fit",
    "gemma2": "Gemma 2 caps its logits in a way that Gemma 3 ignores",
}


def text_type(raw: RawConfig, name: str) -> str:
    """The model type of the language model."""
    if not isinstance(raw.get("model_type"), str):
        raise InputError(f"The config of {name} has no model_type.", SUPPORTED)
    outer, text = raw["model_type"], raw.get("text_config")
    inner = str(text.get("model_type", outer) if isinstance(text, dict) else outer)
    return VISION_LANGUAGE_MODELS[outer].text_type if inner == outer and outer in VISION_LANGUAGE_MODELS else inner


def refuse_unconvertible(raw: RawConfig, name: str) -> None:
    kind = text_type(raw, name)
    if kind in _NORMED:
        remedy = "Train it as it is. If its gains have grown too high, give --max-logit to cool it."
        raise InputError(f"{name} ({kind}) already has QK-norm, so there is nothing to do.", remedy)
    if reason := _LEFT_OUT.get(kind) or _LEFT_OUT.get(f"{kind}_text"):
        raise InputError(f"{name} ({raw['model_type']}) can't be converted: {reason}.", SUPPORTED)
    if raw["model_type"] not in VISION_LANGUAGE_MODELS and any(key in raw for key in _PARTS):
        cause = f"{name} is a multimodal model ({raw['model_type']}) whose other inputs the fit can't make."
        raise InputError(cause, SUPPORTED)
    if kind not in SOURCES:
        raise InputError(f"{name} has the unsupported model_type '{kind}'.", SUPPORTED)
    if any(isinstance(part, dict) and part.get("is_causal") is False for part in (raw, raw.get("text_config"))):
        raise InputError(f"{name} sets is_causal to false.", "Pass a model with causal attention.")


def refuse_dropped_norms(raw: RawConfig, name: str) -> None:
    """A class without QK-norm keeps our notes, in the config that it saves."""
    if "qk_norm_ballast" in raw and text_type(raw, name) not in TARGETS:
        raise dropped_norms(name)


def dropped_norms(name: str) -> InputError:
    return InputError(
        f"{name} is a converted model that was trained or saved without its norms: a class that has none loaded it, "
        "such as its source's. Its q and k mean nothing without them.",
        f"Train again from the converted model. {LOAD_WITH_AUTO}",
    )


def refuse_absent(model_type: str) -> None:
    """Raises if it is a family of ours for which the installed transformers has no class."""
    family = (
        SOURCES.get(model_type) or TARGETS.get(model_type) or VISION_LANGUAGE_MODELS.get(model_type.removeprefix(OURS))
    )
    stock_type = model_type.removesuffix("_text")  # such a language model comes with the class around it
    if family and stock_type not in transformers.CONFIG_MAPPING:
        cause = (
            f"This model needs the classes of {family.title}, and transformers {transformers.__version__} lacks them."
        )
        raise InputError(cause, "Upgrade transformers, wherever the model is to be loaded.")


def without_quantization(raw: RawConfig, name: str) -> RawConfig:
    """Merging after QLoRA leaves the settings behind. For these methods, the tensors will show if they still hold."""
    key = next((key for key in _QUANTIZATION_KEYS if raw.get(key) and not is_stop(key, raw[key])), None)
    if key is None:
        return raw
    method = raw[key].get("quant_method") if isinstance(raw[key], dict) else None
    if key != "quantization_config" or method not in (None, "bitsandbytes", "gptq", "awq", "fp8"):
        leftover = f"If the weights are plain floats and {key} is a leftover, delete that key from config.json."
        raise InputError(f"{name} is quantized{f' ({method})' if method else ''}.", f"{UNQUANTIZED} {leftover}")
    return {key: value for key, value in raw.items() if key not in (*_QUANTIZATION_KEYS, "_pre_quantization_dtype")}
