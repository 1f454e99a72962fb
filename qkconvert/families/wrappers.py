"""The vision-language wrappers, by model type. Each holds a language model of one of the families."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

OURS = "qknorm_"  # begins the model type of a stock class to which our modeling file adds the norms
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Wrapper:
    title: str
    text_type: str  # where its config doesn't say
    processor: str  # the class that lays out its pictures as tokens


WRAPPERS = {
    "llava": Wrapper("Llava", "llama", "LlavaProcessor"),
    "llava_next": Wrapper("Llava-NeXT", "llama", "LlavaNextProcessor"),
    "llava_onevision": Wrapper("Llava-OneVision", "qwen2", "LlavaOnevisionProcessor"),
    "mistral3": Wrapper("Mistral 3", "mistral", "PixtralProcessor"),
    "idefics3": Wrapper("Idefics3", "llama", "Idefics3Processor"),
    "smolvlm": Wrapper("SmolVLM", "llama", "Idefics3Processor"),
    "qwen2_vl": Wrapper("Qwen2-VL", "qwen2_vl_text", "Qwen2VLProcessor"),
    "qwen2_5_vl": Wrapper("Qwen2.5-VL", "qwen2_5_vl_text", "Qwen2_5_VLProcessor"),
}


def takes_pictures(model_type: str) -> bool:
    """Whether it is one of these, or converted from one."""
    return model_type.removeprefix(OURS) in WRAPPERS


def processor_name(config: PreTrainedConfig) -> str:
    """A Llava around Pixtral's tower takes pictures as Pixtral does."""
    has_pixtral = config.vision_config.model_type == "pixtral"
    return "PixtralProcessor" if has_pixtral else WRAPPERS[config.model_type.removeprefix(OURS)].processor


def has_clip_tower(config: PreTrainedConfig) -> bool:
    """CLIP is always fed in one way, and gives one token more than it has patches."""
    return config.vision_config.model_type == "clip_vision_model"
