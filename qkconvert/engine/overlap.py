"""Write the converted model in a thread, while its layers are still being converted.

The writer stops at each layer's q and k until those are fitted. It then copies on into the next layer, which the walk
will therefore find in the system's file cache. So neither reading ahead nor writing holds a second layer in memory.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from torch import Tensor

from ..families.architecture import Architecture
from ..families.names import is_gain, is_qk_projection
from ..lazy import Lazy, Tensors
from .converted_layers import ConvertedLayers

Writer = Callable[[Tensors], None]


class Overlap:
    """Enter it around a pass. Leaving it before `finish` stops the writer."""

    def __init__(self, write: Writer | None, base: Tensors, layers: ConvertedLayers, target: Architecture) -> None:
        self._write, self._base, self._layers = write or (lambda tensors: None), base, layers
        self._converted = [Future[None]() for _ in range(target.depth)]
        self._pool = ThreadPoolExecutor(1, "qkconvert-writer")
        awaited = {}
        for index, layer in enumerate(target.layers_of(target.skeleton)):
            path = target.attention_path(index)
            for part, parameter in layer.self_attn.named_parameters():
                if is_gain(part) or is_qk_projection(part):
                    dtype = base.get(path + part, base[f"{path}q_proj.weight"]).dtype
                    awaited[path + part] = Lazy(tuple(parameter.shape), dtype, partial(self._await, index, path + part))
        self._tensors = {**base, **awaited}

    def __enter__(self) -> "Overlap":
        self._writing = self._pool.submit(self._write, self._tensors)
        return self

    def __exit__(self, *exception: object) -> None:
        for layer in self._converted:
            layer.cancel()  # this raises in a writer that waits for it
        self._pool.shutdown()

    def release(self, depth: int) -> None:
        """Say that the first `depth` layers are converted. If the writer has failed, this raises its error."""
        for layer in self._converted[:depth]:
            if not layer.done():
                layer.set_result(None)
        if self._writing.done():
            self._writing.result()

    def finish(self, converted: Tensors) -> None:
        """Wait for the writer, whose list of tensors was drawn up before any was made."""
        self.release(len(self._converted))
        self._writing.result()
        if _specs(self._tensors) != _specs(converted):
            raise RuntimeError("The converted tensors are not those that were planned for.")

    def _await(self, layer: int, name: str) -> Tensor:
        self._converted[layer].result()
        return (self._layers.tensors(only=layer).get(name) or self._base[name]).load()


def _specs(tensors: Tensors) -> dict[str, object]:
    return {name: (tuple(entry.shape), entry.dtype) for name, entry in tensors.items()}
