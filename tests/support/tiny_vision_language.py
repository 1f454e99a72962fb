"""Tiny vision-language checkpoints, and what their processors make of an image, worked out without qkconvert."""

import json

import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText as Auto

MARKS = ("<image>", "<fake_token_around_image>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|image_pad|>", "<|video_pad|>")
MARKS += ("<|vision_start|>", "<|vision_end|>", "<end_of_utterance>")
ID = {mark: 258 + index for index, mark in enumerate(MARKS)}
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 24, 3), np.uint8))

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_PIXTRAL = {"vision_config": _TOWER | {"model_type": "pixtral", "image_size": 24}, "image_token_index": ID["[IMG]"]}
_PIXTRAL |= {"multimodal_projector_bias": True}
_GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
_TILED = _GRIDS | {"vision_config": _TOWER, "image_token_index": ID["<image>"]}
_SIGLIP = _TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
_IDEFICS = {"vision_config": _TOWER, "image_token_id": ID["<image>"], "scale_factor": 2}
_QWEN = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
_QWEN |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_MROPE = {
    "hidden_size": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]},
}
# The wrapper's model type, the language model's, and the wrapper's other settings.
VISION_LANGUAGE_MODELS = {
    "llava": ("llava", "qwen2", {"vision_config": _TOWER, "image_token_index": ID["<image>"]}),
    "llava_next": ("llava_next", "mistral", _TILED),
    "llava_onevision": ("llava_onevision", "qwen2", _TILED | {"vision_config": _SIGLIP, "video_token_index": 271}),
    "mistral3": ("mistral3", "mistral", _PIXTRAL),
    "ministral3": ("mistral3", "ministral3", _PIXTRAL | {"tie_word_embeddings": False}),
    "idefics3": ("idefics3", "llama", _IDEFICS),
    "smolvlm": ("smolvlm", "llama", _IDEFICS),
    "qwen2_vl": (
        "qwen2_vl",
        "qwen2_vl_text",
        _QWEN | {"vision_config": _QWEN_TOWER | {"embed_dim": 16, "hidden_size": 64}},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        "qwen2_5_vl_text",
        _QWEN
        | {"tie_word_embeddings": True}
        | {"vision_config": _QWEN_TOWER | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 64}},
    ),
}
_PROCESSOR_SETTINGS = {
    "idefics3": {"image_seq_len": 4, "processor_class": "Idefics3Processor"},
    "smolvlm": {"image_seq_len": 4, "processor_class": "SmolVLMProcessor"},
    "llava_onevision": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
}


def draw_small(monkeypatch):
    """Drawing at full size would take longer than converting."""
    monkeypatch.setattr("qkconvert.data.images.drawing._SIZES", ((96, 96), (112, 80)))


def tokenizer():
    built = tiny.tokenizer()
    built.add_tokens(list(MARKS), special_tokens=True)
    return built


def image_processor(name):
    kind = VISION_LANGUAGE_MODELS[name][0]
    if kind == "llava":
        return transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    if kind == "llava_next":
        return transformers.LlavaNextImageProcessorPil(size={"shortest_edge": 16}, crop_size=16, **_GRIDS)
    if kind == "llava_onevision":
        return transformers.LlavaOnevisionImageProcessorPil(size={"height": 16, "width": 16}, **_GRIDS)
    if kind == "mistral3":
        return transformers.PixtralImageProcessorPil(size={"longest_edge": 24}, patch_size=4)
    if kind.startswith("qwen"):
        return transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 768}, patch_size=4)
    tiler = transformers.Idefics3ImageProcessorPil if kind == "idefics3" else transformers.SmolVLMImageProcessorPil
    return tiler(size={"longest_edge": 16}, max_image_size={"longest_edge": 16})


@torch.no_grad()
def model(name, family=None):
    kind, usual_family, settings = VISION_LANGUAGE_MODELS[name]
    text = tiny.config(family or usual_family, vocab_size=272, **_MROPE if kind.startswith("qwen") else {})
    torch.manual_seed(0)
    built = Auto.from_config(transformers.AutoConfig.for_model(kind, text_config=text, **settings)).eval()
    tiny.as_if_trained(built.get_decoder())
    _with_the_steady_unit(built.model)
    return built


def _with_the_steady_unit(inner):
    """Images get the hidden unit that the tokens' embeddings have."""
    text = set(inner.get_decoder().modules())
    last = [m for m in inner.modules() if isinstance(m, torch.nn.Linear) and m not in text][-1]
    last.weight.normal_(std=0.2)[0] = 0
    if last.bias is not None:
        last.bias[0] = 200
    else:
        norm = inner.vision_model.post_layernorm
        norm.weight[0], norm.bias[0], last.weight[0, 0] = 0, 1, 200


def save(folder, name, family=None):
    for part in (model(name, family), tokenizer(), image_processor(name)):
        part.save_pretrained(folder)
    if settings := _PROCESSOR_SETTINGS.get(name):
        (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def load(folder, **options):
    return tiny.load(folder, Auto, **options)


def image_text(name):
    """What stands for IMAGE."""
    return {
        "llava": "<image>" * 16,
        **dict.fromkeys(("llava_next", "llava_onevision"), "<image>" * (16 + 4 * 7)),  # the whole, then rows of tiles
        "mistral3": "[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]",
        "idefics3": f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>",
        "qwen2_vl": f"<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>",
    }[
        {"smolvlm": "idefics3", "qwen2_5_vl": "qwen2_vl"}.get(
            VISION_LANGUAGE_MODELS[name][0], VISION_LANGUAGE_MODELS[name][0]
        )
    ]


def inputs(name):
    """IMAGE, and then text."""
    kind = VISION_LANGUAGE_MODELS[name][0]
    pixels = image_processor(name)([IMAGE], return_tensors="pt", **{"patch_size": 8} if kind == "mistral3" else {})
    ids = torch.tensor([tokenizer()(image_text(name) + tiny.TEXTS[0]).input_ids])
    types = {"mm_token_type_ids": (ids == ID["<|image_pad|>"]).long()} if kind.startswith("qwen") else {}
    return {"input_ids": ids} | {key: torch.as_tensor(value) for key, value in pixels.items()} | types


@torch.no_grad()
def logits(built, given):
    return built(**given, use_cache=False).logits
