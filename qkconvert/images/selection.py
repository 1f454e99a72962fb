"""Add windows with images to the text that a job on a vision-language model runs on."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase
from transformers.utils import is_vision_available

from ..checkpoint.checkpoint import Checkpoint
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.vision_language import takes_images
from ..location import Location
from ..options import TextOptions
from ..progress import warn
from ..text.data import Batch
from ..text.reading.columns import NoTextError
from ..text.selection import Corpus, Selector
from ..text.windows import Window, count_tokens

Chosen = TypeVar("Chosen")

_TEXT_PER_IMAGE_TOKEN = 8
_TEXT_PER_IMAGE = 640  # a cap on the tower's work, where an image gives few tokens
_FEWEST, _MOST = 6, 96  # images in a fit
_HELD_OUT = 6  # one of each kind that is drawn
_OWN_HELD_OUT = 3
_SHOWINGS = 6  # healing sees each image about this often
_UNSEEN = "so no images were seen, and the result may be less faithful after one."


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

    processor = processor or find_processor(locations(), architecture.config, tokenizer)
    return ImageSelector(tokenizer, architecture, options, processor, batches)


class ImageSelector(Selector):
    """A selector that adds windows with images. It imports what needs pillow only when it is used."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        architecture: Architecture,
        options: TextOptions,
        processor: Any,
        batches: Sequence[Batch],
    ) -> None:
        from .processor import usual_processor
        from .windows import Illustrator

        super().__init__(tokenizer, architecture, options, batches)
        self._built_in = Selector(tokenizer, architecture, options.model_copy(update={"data": None}))
        self._notes: list[str] = []
        if processor is None:
            processor = usual_processor(architecture.config, tokenizer)
            outcome = "so images were prepared as is usual for its tower." if processor else _UNSEEN
            remedy = "Give --tokenizer a model that has them, or give patch the processor."
            self._notes.append(f"The model has no processor files, {outcome} {remedy}")
        self._illustrator = processor and Illustrator(processor, self.packer, architecture.config)

    def for_fit(self) -> Corpus:
        corpus = self._with_held_out(self._text(Selector.for_fit))
        images = self._to_learn_from(corpus.windows, count_tokens(corpus.windows), "fit")
        return replace(corpus, windows=corpus.windows + images, warnings=corpus.warnings + self._notes)

    def for_healing(self, tokens: int, length: int, seed: int) -> Corpus:
        corpus = self._with_held_out(self._text(lambda selector: Selector.for_healing(selector, tokens, length, seed)))
        images = self._to_learn_from(corpus.windows, tokens // _SHOWINGS, f"healing {seed}")
        return replace(corpus, images=images, warnings=corpus.warnings + self._notes)

    def for_caps(self) -> list[Window]:
        return self._text(Selector.for_caps)

    def for_evaluation(self) -> list[Window]:
        """Text, then images. With --data, those are only the images that it has."""
        text = self._text(Selector.for_evaluation)
        seed, count = (None, 2 * _HELD_OUT) if self._options.data else ("held out", _HELD_OUT)
        images = list(itertools.islice(self._windows(self._own, text, seed), count))
        for note in self._notes:
            warn(note)
        return text + images

    def _to_learn_from(self, text: list[Window], tokens: int, seed: str) -> list[Window]:
        """As many windows with images as suit `tokens` of text."""
        chosen: list[Window] = []
        most = min(max(_FEWEST, tokens // _TEXT_PER_IMAGE), _MOST)
        for window in itertools.islice(self._windows(self._own[self._own_held_out :], text, seed), most):
            chosen.append(window)
            image_tokens = sum(window.text_start for window in chosen)
            if len(chosen) >= _FEWEST and image_tokens * _TEXT_PER_IMAGE_TOKEN >= tokens:
                break
        if self._illustrator and not chosen:
            self._notes.append(f"An image takes more tokens than the model's context has, {_UNSEEN}")
        return chosen

    def _with_held_out(self, corpus: Corpus) -> Corpus:
        own = self._own[: self._own_held_out]
        images = itertools.islice(self._windows(own, corpus.held_out, "held out"), _HELD_OUT + len(own))
        return replace(corpus, held_out=[*corpus.held_out, *images])

    def _windows(self, own: Sequence[Any], text: Sequence[Window], seed: str | None) -> Iterator[Window]:
        return self._illustrator.windows(own, text, seed) if self._illustrator else iter(())

    def _text(self, choose: Callable[[Selector], Chosen]) -> Chosen:
        """What `choose` takes from the data's text, or from the built-in text if the data has only images."""
        from .reading import has_rows

        data = self._options.data
        if data and not has_rows(data) and self._own:
            return choose(self._built_in)
        try:
            return choose(self)
        except NoTextError as error:
            if not self._own:
                raise
            self._notes.append(f"Only the images of {data} are used, with the built-in text. {error}")
            return choose(self._built_in)

    @cached_property
    def _own(self) -> list[Any]:
        from .reading import read_images

        if not (data := self._options.data):
            return []
        images, absent = read_images(data, _OWN_HELD_OUT + _MOST // 2)
        if absent:
            self._notes.append(f"{data} names images that are not files beside it, such as {absent[0]:.80}.")
        return images

    @property
    def _own_held_out(self) -> int:
        return min(_OWN_HELD_OUT, len(self._own) // 2)
