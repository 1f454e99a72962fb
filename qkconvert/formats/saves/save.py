"""One torch.save file or distributed checkpoint, and where the optimizers and the models lie in it."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from ...lazy import Lazy, Tensors
from ...location import Location
from ..distributed import METADATA_FILE, Keys, Layout, read_sharded
from ..pickles.reader import read_pickle

FSDP_FULL = "pytorch_model_fsdp.bin"  # the weights, as accelerate names them
FLAT_STATE, FLAT_GROUPS = "state.", "param_groups."  # how keys start under `flatten_optimizer_state_dict`
_ONE_RANK = re.compile(r"rank[-_]?\d")
OTHER_MODEL = re.compile(r"(pytorch_)?model(_fsdp)?_[1-9]\d*(\.bin|\.safetensors|/.*)")  # as accelerate names them

# Such as optimizer.pt, ckpt.pth.tar, .metadata or optimizer_0/.metadata, but not step-100/.metadata.
_SAVE = re.compile(
    r"""
    (?!pytorch_model[.-]|consolidated|adapter_model|value_head|training_args|.*_(model|optim)_states\.)
    [^/]+\.(pt|pth|pth\.tar|ckpt|bin|pkl)
    | ( (optimizer|pytorch_model_fsdp)_\d+/ | [^/]*[^/\d]/ )? \.metadata
    """,
    re.VERBOSE,
)
# Words in the name of a file or a key, such as "model_ema" or "ref_model". accelerate's EMAs are "custom".
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|average[ds]?|shadow|custom)(?![a-z])", re.IGNORECASE)
_REFERENCE = re.compile(r"(?<![a-z])(ref|reference|teacher|critic|reward)(?![a-z])", re.IGNORECASE)
_MAX_DEPTH = 6


@dataclass(frozen=True)
class Save:
    """One torch.save file or one distributed checkpoint, with its tensors still on disk."""

    file: str  # within the checkpoint; of a distributed one, its .metadata
    content: Any
    files: list[str]  # all that it takes up
    layout: Layout | None = None  # of a distributed checkpoint

    @classmethod
    def read(cls, location: Location, file: str) -> "Save":
        if not is_distributed(file):
            return cls(file, read_pickle(location.fetch(file)), [file])
        sharded = read_sharded(location, file)
        return cls(file, sharded.content, sharded.files, sharded.layout)

    @property
    def name(self) -> str:
        return self.file.removesuffix(f"/{METADATA_FILE}")

    @cached_property
    def optimizers(self) -> list[Keys]:
        """Where each optimizer's state_dict lies."""
        return [keys for keys, node in _dicts(self.content) if _is_optimizer(node)]

    @cached_property
    def state_dicts(self) -> list[Keys]:
        """Where each module's state_dict lies. It may share its dict with other things, as in torchtitan's saves."""
        return [keys for keys, node in _dicts(self.content) if any(name.endswith(".weight") for name in _named(node))]

    @property
    def models(self) -> list[Keys]:
        """The state_dicts that no name marks as an average of the weights or as another model. Likeliest first."""
        plain = [keys for keys in self.state_dicts if not self.is_average(keys) and not self.is_reference(keys)]
        return sorted(plain, key=lambda keys: (is_named_model(keys), self.numel_at(keys)), reverse=True)

    def is_average(self, keys: Keys) -> bool:
        return bool(_AVERAGE.search(self.describe(keys)))

    def is_reference(self, keys: Keys) -> bool:
        return bool(_REFERENCE.search(self.describe(keys)) or OTHER_MODEL.fullmatch(self.file))

    def describe(self, keys: Keys) -> str:
        """Such as "ckpt.pt['model']"."""
        name = "the distributed checkpoint" if self.file == METADATA_FILE else self.name
        return name + "".join(f"[{key!r}]" for key in keys)

    def at(self, keys: Keys) -> Any:
        node = self.content
        for key in keys:
            node = node[key]
        return node

    def tensors_at(self, keys: Keys) -> dict[str, Lazy]:
        return _named(self.at(keys))

    def numel_at(self, keys: Keys) -> int:
        return sum(tensor.numel for tensor in self.tensors_at(keys).values())

    def with_value(self, keys: Keys, value: Any) -> "Save":
        return replace(self, content=_with_value(self.content, keys, value))

    def with_tensors(self, keys: Keys, tensors: Tensors) -> "Save":
        """A copy in which one state_dict is another, and whatever shared its dict stays."""
        node = copy.copy(self.at(keys))
        for name in self.tensors_at(keys):
            del node[name]
        node.update(tensors)
        return self.with_value(keys, node)


def is_one_ranks(location: Location, file: str) -> bool:
    """A checkpoint that is a single file may be named after rank 0, and yet be whole."""
    return len(location.sizes) > 1 and bool(_ONE_RANK.search(file))


def is_distributed(file: str) -> bool:
    return PurePosixPath(file).name == METADATA_FILE


def save_files(location: Location) -> list[str]:
    """The files whose names say that they may be saves. Those on the hub are left there."""
    if location.repo:
        return []
    return sorted(filter(_SAVE.fullmatch, location.sizes), key=_in_number_order)


def is_named_model(keys: Keys) -> bool:
    return bool(keys) and keys[-1] in ("model", "module", "state_dict", "model_state_dict")


def _in_number_order(file: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file)


def _dicts(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    """Every dict, from the outside in, but for those inside an optimizer's state_dict."""
    if isinstance(node, dict):
        yield keys, node
    if len(keys) < _MAX_DEPTH and type(node) in (list, tuple):
        for index, child in enumerate(node):
            yield from _dicts(child, (*keys, index))
    elif len(keys) < _MAX_DEPTH and isinstance(node, dict) and not _is_optimizer(node):
        for key, child in node.items():
            yield from _dicts(child, (*keys, key))


def _is_optimizer(node: dict[Any, Any]) -> bool:
    return "param_groups" in node or any(str(key).startswith(FLAT_GROUPS) for key in node)


def _named(node: dict[Any, Any]) -> dict[str, Lazy]:
    """The tensors whose keys read like a parameter's name."""
    tensors = {}
    for key, value in node.items():
        if isinstance(value, Lazy) and isinstance(key, str) and "." in key and not key.startswith(FLAT_STATE):
            tensors[key] = value
    return tensors


def _with_value(node: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    changed = list(node) if isinstance(node, tuple) else copy.copy(node)
    changed[keys[0]] = _with_value(node[keys[0]], keys[1:], value)
    return tuple(changed) if isinstance(node, tuple) else changed
