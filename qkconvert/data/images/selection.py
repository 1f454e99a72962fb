"""Add windows with images to the text that a job on a vision-language model runs on."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ...families.architecture import Architecture
from ...options import TextOptions
from ...progress import warn
from ..reading.columns import NoTextError
from ..rows import Batch
from ..selection import Corpus, Selector
from ..windows import Packer, Window, count_tokens
from .drawing import CaptionedImage, drawn_images
from .processor import expand, usual_processor
from .reading import has_rows, read_images

_SHORTEST_SIDE = 16  # pixels
_TEXT_TOKENS = 96
Chosen = TypeVar("Chosen")

_TEXT_PER_IMAGE_TOKEN = 8
_TEXT_PER_IMAGE = 640  # a cap on the tower's work, where an image gives few tokens
_FEWEST, _MOST = 6, 96  # images in a fit
_HELD_OUT = 6  # one of each kind that is drawn
_OWN_HELD_OUT = 3
_SHOWINGS = 6  # healing sees each image about this often
_UNSEEN = "so no images were seen, and the result may be less faithful after one."


class Illustrator:
    def __init__(self, processor: Any, packer: Packer, config: PreTrainedConfig) -> None:
        self._processor, self._packer, self._config = processor, packer, config
        self._context = config.get_text_config().max_position_embeddings
        self._opening = _special_token(config, "vision_start_token_id")
        self._closing = _special_token(config, "vision_end_token_id")

    def windows(self, own: Sequence[Any], text: Sequence[Window], seed: str | None) -> Iterator[Window]:
        """The user's `own` images in turn with those drawn from `seed`, until one can't be made to fit the context."""
        text = [window for window in text if not window.answers]
        legible = [" ".join(self._decode(window).split()) for window in text if window.kind == "prose"]
        drawn = drawn_images(seed, legible or [self._decode(text[0])]) if seed else iter(())
        pairs = itertools.zip_longest(map(CaptionedImage, own), drawn)
        images = filter(None, itertools.chain.from_iterable(pairs))
        for captioned, sequel in zip(images, itertools.cycle(text), strict=False):
            if (window := self._window(captioned, sequel)) is None:
                return
            yield window

    def _decode(self, window: Window) -> str:
        return self._packer.tokenizer.decode(window.ids, skip_special_tokens=True)

    def _window(self, captioned: CaptionedImage, sequel: Window) -> Window | None:
        before, after = self._chat(captioned)
        room = self._context - len(before) - _TEXT_TOKENS // 2
        image = captioned.image
        while len((inputs := expand(self._processor, self._config, image)).ids) > room:
            if min(image.size) < 2 * _SHORTEST_SIDE:
                return None
            image = image.reduce(2)

        text_start = len(before) + len(inputs.ids)
        after += self._plain(sequel.ids[len(self._packer.start) :].tolist())
        after = after[: min(_TEXT_TOKENS, self._context - text_start)]
        if (types := inputs.arguments.get("mm_token_type_ids")) is not None:
            inputs.arguments["mm_token_type_ids"] = torch.nn.functional.pad(types, (len(before), len(after)))
        ids = torch.tensor(before + inputs.ids.tolist() + after)
        return Window(ids, "pictures", images=inputs.arguments, text_start=text_start)

    def _chat(self, captioned: CaptionedImage) -> tuple[list[int], list[int]]:
        """The tokens on each side of the image."""
        question = {"role": "user", "content": self._processor.image_token + captioned.question}
        answer = {"role": "assistant", "content": captioned.answer or "Here it is."}
        ids = list(self._packer.tokens([[question, answer]]))
        at = ids.index(self._config.image_token_id) if self._config.image_token_id in ids else 0
        head = ids[:at] if at <= self._context // 4 else []  # a template may bring a long system prompt
        return self._plain(self._packer.start + head) + self._opening, self._closing + self._plain(ids[at:])

    def _plain(self, ids: Iterable[int]) -> list[int]:
        """The ids less any image token, which the model would take for a place to fill."""
        return [i for i in ids if i != self._config.image_token_id]


def _special_token(config: PreTrainedConfig, key: str) -> list[int]:
    token = getattr(config, key, None)
    return [] if token is None else [token]


class ImageSelector(Selector):
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        architecture: Architecture,
        options: TextOptions,
        processor: Any,
        batches: Sequence[Batch],
    ) -> None:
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
        if not (data := self._options.data):
            return []
        images, absent = read_images(data, _OWN_HELD_OUT + _MOST // 2)
        if absent:
            self._notes.append(f"{data} names images that are not files beside it, such as {absent[0]:.80}.")
        return images

    @property
    def _own_held_out(self) -> int:
        return min(_OWN_HELD_OUT, len(self._own) // 2)
