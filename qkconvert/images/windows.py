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
        special_ids = (getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end"))
        self._opening, self._closing = ([mark] if mark is not None else [] for mark in special_ids)

    def windows(self, own: Sequence[Any], text: Sequence[Window], seed: str | None) -> Iterator[Window]:
        """The user's `own` images in turn with those drawn from `seed`, until one can't be made to fit the context."""
        text = [window for window in text if not window.answers]
        legible = [" ".join(self._decode(window).split()) for window in text if window.kind == "prose"]
        drawn = drawn_images(seed, legible or [self._decode(text[0])]) if seed else iter(())
        pairs = itertools.zip_longest(map(CaptionedImage, own), drawn)
        images = (captioned for pair in pairs for captioned in pair if captioned is not None)
        for captioned, sequel in zip(images, itertools.cycle(text), strict=False):
            if (window := self._window(captioned, sequel)) is None:
                return
            yield window

    def _decode(self, window: Window) -> str:
        return self._packer.tokenizer.decode(window.ids, skip_special_tokens=True)

    def _window(self, captioned: CaptionedImage, sequel: Window) -> Window | None:
        before, after = self._chat(captioned)
        image, room = captioned.image, self._context - len(before) - _TEXT_TOKENS // 2
        while len((expanded := expand(self._processor, self._config, image))[0]) > room:
            if min(image.size) < 2 * _SHORTEST_SIDE:
                return None
            image = image.reduce(2)
        ids, inputs = expanded
        after = (after + self._plain(sequel.ids[len(self._packer.start) :].tolist()))[:_TEXT_TOKENS]
        after = after[: self._context - len(before) - len(ids)]
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(
                inputs["mm_token_type_ids"], (len(before), len(after))
            )
        whole = torch.tensor(before + ids.tolist() + after)
        return Window(whole, "pictures", images=inputs, text_start=len(before) + len(ids))

    def _chat(self, captioned: CaptionedImage) -> tuple[list[int], list[int]]:
        """The tokens on each side of the image."""
        question = {"role": "user", "content": self._processor.image_token + captioned.question}
        ids = list(
            self._packer.tokens([[question, {"role": "assistant", "content": captioned.answer or "Here it is."}]])
        )
        at = ids.index(self._config.image_token_id) if self._config.image_token_id in ids else 0
        head = ids[:at] if at <= self._context // 4 else []  # a template may bring a long system prompt
        return self._plain(self._packer.start + head) + self._opening, self._closing + self._plain(ids[at:])

    def _plain(self, ids: Iterable[int]) -> list[int]:
        """The model takes every image token for a place to fill."""
        return [i for i in ids if i != self._config.image_token_id]
