"""Windows that hold an image, a few words about it, and then plain text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..text.windows import Packer, Window
from .drawing import CaptionedImage, drawn_images
from .processor import expand

_SHORTEST_SIDE = 16  # pixels
_TEXT_TOKENS = 96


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
