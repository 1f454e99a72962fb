"""The vision-language models, by model type. Each holds a language model of one of the families."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

OURS = "qknorm_"  # begins the model type of a stock class to which our modeling file adds the norms
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class VisionLanguageModel:
    title: str
    text_type: str  # where its config doesn't say
    processor: str  # the class that lays out its images as tokens


VISION_LANGUAGE_MODELS = {
    "llava": VisionLanguageModel("Llava", "llama", "LlavaProcessor"),
    "llava_next": VisionLanguageModel("Llava-NeXT", "llama", "LlavaNextProcessor"),
    "llava_onevision": VisionLanguageModel("Llava-OneVision", "qwen2", "LlavaOnevisionProcessor"),
    "mistral3": VisionLanguageModel("Mistral 3", "mistral", "PixtralProcessor"),
    "idefics3": VisionLanguageModel("Idefics3", "llama", "Idefics3Processor"),
    "smolvlm": VisionLanguageModel("SmolVLM", "llama", "Idefics3Processor"),
    "qwen2_vl": VisionLanguageModel("Qwen2-VL", "qwen2_vl_text", "Qwen2VLProcessor"),
    "qwen2_5_vl": VisionLanguageModel("Qwen2.5-VL", "qwen2_5_vl_text", "Qwen2_5_VLProcessor"),
}


def takes_images(model_type: str) -> bool:
    """Whether it is one of these, or converted from one."""
    return model_type.removeprefix(OURS) in VISION_LANGUAGE_MODELS


def processor_name(config: PreTrainedConfig) -> str:
    """A Llava around Pixtral's tower takes images as Pixtral does."""
    has_pixtral = config.vision_config.model_type == "pixtral"
    return "PixtralProcessor" if has_pixtral else VISION_LANGUAGE_MODELS[config.model_type.removeprefix(OURS)].processor


def has_clip_tower(config: PreTrainedConfig) -> bool:
    """CLIP is always fed in one way, and gives one token more than it has patches."""
    return config.vision_config.model_type == "clip_vision_model"
