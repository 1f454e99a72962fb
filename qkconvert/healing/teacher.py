"""The source as healing sees it: cooled if it was, and in the terms of the converted class."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.translation import translated
from ..data.windows import Window
from ..devices import fast_matmuls
from ..engine.comparison import recorded_cooling
from ..engine.model import Layer, Model
from ..engine.walk import Walk
from ..families.names import is_query_projection
from ..results.record import Ballast, LayerCooling
from .student import training_dtype


class Teacher:
    def __init__(
        self, source: Checkpoint, student: Checkpoint, device: torch.device, images: Sequence[Window] = ()
    ) -> None:
        self._images = images
        self._source = Model(source.architecture, source.tensors, device)
        self._student = Model(student.architecture, student.tensors, device)
        self._translated = translated(source.tensors, source.architecture, student.architecture)
        self._cooling = recorded_cooling(student)
        self.is_cooled = self._cooling is not None
        self.has_ballast = bool(Ballast.recorded(student.config, 0).q_channels)
        self.gain_offset = student.architecture.family.gain_offset
        self.head_dim = student.architecture.head_dim
        self.longest_distance = student.architecture.longest_distance

    def hidden_states(self, windows: Sequence[Window], scratch: Path, visible: bool) -> Iterator[Tensor]:
        """The final hidden states of each window, as the student's head should get them: [tokens, hidden]."""
        walk = Walk("Running the source", self._source, scratch, visible)
        device = self._source.device
        activations = walk.add_activations("teacher", windows)

        def visit(layer: Layer) -> None:
            with fast_matmuls(device, wanted=training_dtype(device) != torch.float32):
                activations.advance(layer.cooled(self._cooling_of(layer.index)))

        walk.run(visit)
        return map(self._student.last_norm, activations.states())

    @torch.no_grad()
    def embedded_images(self) -> list[Tensor]:
        """What the first layer is given, up to the end of each image: [tokens, hidden]."""
        embedded = self._source.embed([[window] for window in self._images]) if self._images else ()
        return [hidden[0, : w.text_start].cpu() for w, (hidden, _) in zip(self._images, embedded, strict=True)]

    def projection(self, layer: int, part: str) -> Tensor:
        """One of the source's tensors in fp32, such as "q_proj.weight", with any cooling applied."""
        architecture = self._student.architecture
        tensor = self._translated[architecture.attention_path(layer) + part].load().to(torch.float32, copy=True)
        if is_query_projection(part):
            for head, factor in self._cooling_of(layer).heads.items():
                tensor.unflatten(0, (architecture.head_counts[0], -1))[head] *= factor
        return tensor

    def _cooling_of(self, layer: int) -> LayerCooling:
        return self._cooling.layers.get(layer, LayerCooling()) if self._cooling else LayerCooling()
