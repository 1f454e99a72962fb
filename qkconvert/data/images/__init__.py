"""Images for a vision-language model. The modules in here need pillow, which is optional, so they are imported late."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import is_vision_available

from ...checkpoint.checkpoint import Checkpoint
from ...errors import InputError
from ...families.architecture import Architecture
from ...families.vision_language import takes_images
from ...location import Location
from ...options import TextOptions
from ..rows import Batch
from ..selection import Selector


def selector_for(checkpoint: Checkpoint, options: TextOptions) -> Selector:
    locations = [checkpoint.given, checkpoint.location, checkpoint.tokenizer_location]
    return select(checkpoint.tokenizer, checkpoint.architecture, options, lambda: locations)


def select(
    tokenizer: PreTrainedTokenizerBase,
    architecture: Architecture,
    options: TextOptions,
    locations: Callable[[], Sequence[Location]],
    processor: Any = None,
    batches: Sequence[Batch] = (),
) -> Selector:
    """The selector for this model. A vision-language model's `processor` is looked for in `locations` if not given."""
    if not takes_images(architecture.config.model_type):
        return Selector(tokenizer, architecture, options, batches)
    if not is_vision_available():
        cause = "A vision-language model is fitted and checked on images, which needs pillow."
        raise InputError(cause, 'Install it with pip install "qkconvert[vision]".')
    from .processor import find_processor
    from .selection import ImageSelector

    processor = processor or find_processor(locations(), architecture.config, tokenizer)
    return ImageSelector(tokenizer, architecture, options, processor, batches)
