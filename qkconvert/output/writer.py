"""Write a model's files: a shard per decoder layer, so that each can go to disk as soon as it is ready."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from .. import modeling
from ..checkpoint.folder import Checkpoint
from ..files import flush, write_json
from ..names import HEAD, layer_prefix

_COMPANIONS = re.compile(r"(licen[cs]e|use_policy|notice)[^/]*|generation_config\.json", re.IGNORECASE)


def companion_files(checkpoint: Checkpoint) -> list[str]:
    """Licences and generation settings, which are copied as they are."""
    return [file for file in checkpoint.location.sizes if _COMPANIONS.fullmatch(file)]


class ModelWriter:
    """Writes the tensors of `origin`, bit for bit unless replaced."""

    def __init__(self, origin: Checkpoint, folder: Path) -> None:
        self.origin, self.folder = origin, folder
        names = list(origin.weights.entries)
        prefixes = map(layer_prefix, range(origin.config.num_hidden_layers))
        layers = [[name for name in names if name.startswith(prefix)] for prefix in prefixes]
        rest = [name for name in names if not name.startswith("model.layers.") and name != HEAD]
        self._shards = [*layers, rest, [HEAD]] if HEAD in names else [*layers, rest]

    def write_layer(self, layer: int, changes: Mapping[str, Tensor]) -> None:
        self._write_shard(layer, changes)

    def write_rest(self) -> None:
        """The tensors outside the layers, the index and the companion files."""
        for shard in range(self.origin.config.num_hidden_layers, len(self._shards)):
            self._write_shard(shard, {})
        weight_map, total_size = dict[str, str](), 0
        for path in map(self._path, range(len(self._shards))):
            with safe_open(path, "pt", backend="pread") as file, path.open("rb") as raw:
                weight_map |= dict.fromkeys(file.keys(), path.name)
                total_size += path.stat().st_size - 8 - int.from_bytes(raw.read(8), "little")  # less the header
        index = {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(weight_map.items()))}
        write_json(self.folder / "model.safetensors.index.json", index)
        for name in companion_files(self.origin):
            shutil.copyfile(self.origin.location.fetch(name), self.folder / name)

    def write_config(self, fields: dict[str, Any]) -> None:
        """Call this last: without config.json, the folder can't be loaded."""
        if "qk_norm_style" in fields:
            shutil.copyfile(modeling.SOURCE_FILE, self.folder / modeling.SOURCE_FILE.name)
        dtype = str(self.origin.dtype).removeprefix("torch.")
        fields = fields | {"dtype": dtype, "torch_dtype": dtype}  # the second is for transformers 4
        write_json(self.folder / "config.json", dict(sorted(fields.items())))

    def _path(self, shard: int) -> Path:
        return self.folder / f"model-{shard + 1:05d}-of-{len(self._shards):05d}.safetensors"

    def _write_shard(self, shard: int, changes: Mapping[str, Tensor]) -> None:
        kept = {name: self.origin.weights.read(name) for name in self._shards[shard] if name not in changes}
        # safetensors writes through a scratch file of its own, which a kill must not leave in the output.
        scratch = self.folder.parent / "shard" / "next.safetensors"
        scratch.parent.mkdir(exist_ok=True)
        save_file(kept | {name: t.cpu().contiguous() for name, t in changes.items()}, scratch, {"format": "pt"})
        scratch.chmod(self.folder.stat().st_mode & 0o666)  # as the umask says; safetensors makes it private
        flush(scratch)
        scratch.replace(self._path(shard))
