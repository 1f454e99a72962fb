"""Each layer's new tensors and row maps, which wait in the scratch folder until the model is written."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ..compat import open_safetensors, read_tensor
from ..families.architecture import Architecture
from ..fit.maps import RowMap
from ..formats.pretrained import DTYPES
from ..lazy import Lazy


class ConvertedLayers:
    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._folder, self._architecture = folder, architecture
        self._layer_by_attention = {architecture.attention_path(layer): layer for layer in range(architecture.depth)}

    def add(self, layer: int, tensors: Mapping[str, Tensor], maps: Mapping[str, RowMap]) -> None:
        parts = {f"{name} {field}": tensor for name, row_map in maps.items() for field, tensor in vars(row_map).items()}
        for kind, content in (("tensors", tensors), ("maps", parts)):
            save_file({name: tensor.cpu().contiguous() for name, tensor in content.items()}, self._path(kind, layer))

    def add_unrounded(self, layer: int, tensors: Mapping[str, Tensor]) -> None:
        """The same tensors in fp32, for a run's master weights."""
        save_file({name: t.float().cpu().contiguous() for name, t in tensors.items()}, self._path("unrounded", layer))

    def tensors(self, kind: str = "tensors", only: int | None = None) -> dict[str, Lazy]:
        """The new ones of every layer, or of `only` one."""
        made, layers = {}, range(self._architecture.depth) if only is None else [only]
        for path in (self._path(kind, layer) for layer in layers):
            with open_safetensors(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    stored = file.get_slice(name)
                    made[name] = Lazy(tuple(stored.get_shape()), DTYPES[stored.get_dtype()], partial(_read, path, name))
        return made

    def row_map(self, projection: str) -> RowMap | None:
        """By the projection's path, such as "model.layers.0.self_attn.q_proj". None if the fit left its rows alone."""
        name = projection.rpartition(".")[2]
        layer = self._layer_by_attention.get(projection.removesuffix(name))
        if layer is None:
            return None
        with open_safetensors(self._path("maps", layer)) as file:
            if f"{name} matrix_Hdd" not in file.keys():  # noqa: SIM118 - not a dict
                return None
            return RowMap(file.get_tensor(f"{name} matrix_Hdd"), file.get_tensor(f"{name} fresh_Hd"))

    def files(self) -> list[Path]:
        return [self._path(kind, layer) for layer in range(self._architecture.depth) for kind in ("tensors", "maps")]

    def _path(self, kind: str, layer: int) -> Path:
        return self._folder / f"{kind}-{layer}.safetensors"


def _read(path: Path, name: str) -> Tensor:
    with open_safetensors(path) as file:
        return read_tensor(file, name)
