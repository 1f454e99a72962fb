"""Turn an image into tokens and pixels with the model's own processor, using pillow alone."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ...errors import InputError, first_line
from ...families.vision_language import PROCESSOR_FILES, has_clip_tower, processor_name
from ...files import read_json
from ...location import Location

_TILED_FROM = 513  # pixels. A processor that tiles would enlarge every image, for as many as 17 passes of the tower
_REMEDY = "Use the processor files that the model was trained with."
_TEXT_ONLY = ("attention_mask", "token_type_ids")


class ImageInputs(NamedTuple):
    ids: Tensor  # the tokens that stand for the image
    arguments: dict[str, Tensor]  # the model's others, such as pixel_values


def find_processor(locations: Sequence[Location], config: PreTrainedConfig, tokenizer: Any) -> Any | None:
    """The processor of the first location that has one."""
    for location in locations:
        settings: dict[str, Any] = {}
        for file in PROCESSOR_FILES:
            if file in location.sizes:
                settings |= read_json(location.fetch(file))
        if "preprocessor_config.json" in location.sizes or "image_processor" in settings:
            try:
                images = transformers.AutoImageProcessor.from_pretrained(
                    location.folder, backend="pil", config=config, trust_remote_code=False
                )
                return _assemble(images, settings, config, tokenizer)
            except Exception as error:  # transformers meets a bad value wherever it first uses it
                cause = f"The processor of {location.name} doesn't load: {first_line(error)}."
                raise InputError(
                    cause, "Install that package." if isinstance(error, ImportError) else _REMEDY
                ) from error
    return None


def usual_processor(config: PreTrainedConfig, tokenizer: Any) -> Any | None:
    """A processor for a model without processor files, if its tower is always fed in one way."""
    if processor_name(config) != "LlavaProcessor" or not has_clip_tower(config):
        return None
    side = config.vision_config.image_size
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    return _assemble(images, {}, config, tokenizer)


def expand(processor: Any, config: PreTrainedConfig, image: Image.Image) -> ImageInputs:
    """The image as the model takes it."""
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    if tile := getattr(processor.image_processor, "max_image_size", None):
        options["size"] = {"longest_edge": tile["longest_edge"] * (2 if max(image.size) >= _TILED_FROM else 1)}
    try:
        inputs = dict(processor(images=[image], text=processor.image_token, **options))
    except Exception as error:  # as above
        raise InputError(f"The model's processor fails on an image: {first_line(error)}.", _REMEDY) from error
    ids = inputs.pop("input_ids")[0]
    if config.image_token_id not in ids or ids.max() >= config.get_text_config().vocab_size:
        cause = f"The processor doesn't give the image token that the config names ({config.image_token_id})."
        raise InputError(cause, "Use the tokenizer and the processor files that the model was trained with.")
    arguments = {name: torch.as_tensor(value) for name, value in inputs.items() if name not in _TEXT_ONLY}
    return ImageInputs(ids, arguments)


def _assemble(images: Any, settings: dict[str, Any], config: PreTrainedConfig, tokenizer: Any) -> Any:
    """The processor, for still images. AutoProcessor would want torchvision and num2words for videos."""
    tokenizer = copy.deepcopy(tokenizer)  # some processors add tokens to it
    if processor_name(config) == "PixtralProcessor":
        return _Pixtral(images, tokenizer, config)
    stock = getattr(transformers, processor_name(config))
    accepted = inspect.signature(stock.__init__).parameters
    if "patch_size" in accepted:
        stated = {key: value for key, value in settings.items() if value is not None}
        settings = _llava_settings(config, tokenizer) | stated
    settings = {key: value for key, value in settings.items() if key in accepted and not key.endswith("processor")}
    return type(stock.__name__, (_ForStills, stock), {})(image_processor=images, tokenizer=tokenizer, **settings)


def _llava_settings(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """What the files of an older Llava leave out."""
    if token := tokenizer.convert_ids_to_tokens(config.image_token_id):
        tokenizer.add_tokens(token, special_tokens=True)
    return {
        "image_token": token,
        "patch_size": config.vision_config.patch_size,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "num_additional_image_tokens": int(has_clip_tower(config)),
    }


class _ForStills:
    def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
        """Accept any argument, so that the video processor may be None."""


class _Pixtral:
    """A replacement for PixtralProcessor, whose module can't be imported without torchvision."""

    image_token = "[IMG]"

    def __init__(self, images: Any, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        self.image_processor, self.tokenizer = images, tokenizer
        self._step = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)

    def __call__(self, images: list[Image.Image], text: str, **options: Any) -> dict[str, Tensor]:
        inputs = self.image_processor(images, patch_size=self._step, return_tensors="pt")
        rows, columns = (int(side) // self._step for side in inputs["image_sizes"][0])
        grid = "[IMG_BREAK]".join([text * columns] * rows) + "[IMG_END]"
        return {**inputs, **self.tokenizer(grid, **options)}
