"""An opened checkpoint, whose config, tensors and tokenizer are known to agree."""

import math
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError
from ..families.architecture import Architecture
from ..families.family import RawConfig
from ..families.refusals import refuse_unconvertible, text_type, without_quantization
from ..families.table import TARGETS
from ..results.record import RECORD_FILE, Report, Source, read_record
from .adapter import Adapter, open_adapter
from .config import read_config, resolve
from .duplicates import check_duplicate_weights
from .identity import describe
from .location import Location, locate
from .lora import SETTINGS_FILE
from .merged import Merged
from .shapes import check_saved_whole, check_tensors, expected_shapes
from .tokenizer import load_tokenizer, tokenizer_files
from .weights import Entry, Weights, weight_files

# What a verb can take: a model without QK-norm, one that a conversion gives, either of those, or any decoder.
Role = Literal["source", "converted", "either", "any"]
Name = str | os.PathLike[str]
_LEFTOVER = "The weights are floats, so the config's quantization_config is a leftover. It is left out."


@dataclass
class Checkpoint:
    location: Location  # of the whole model's weights: for an adapter, its base
    raw_config: RawConfig
    architecture: Architecture
    tokenizer: PreTrainedTokenizerBase
    tokenizer_location: Location
    config_location: Location
    trust_remote_code: bool
    adapter: Adapter | None = None
    notes: list[str] = field(default_factory=list)  # what opening it found that the user should know

    @property
    def given(self) -> Location:
        """What the user named."""
        return self.adapter.location if self.adapter else self.location

    @property
    def name(self) -> str:
        return self.given.name

    @property
    def config(self) -> PreTrainedConfig:
        return self.architecture.config

    @property
    def locations(self) -> list[Location]:
        """All that it is read from."""
        return [self.given, self.location, self.tokenizer_location, self.config_location]

    @property
    def folders(self) -> list[Path]:
        return [location.folder for location in self.locations]

    @cached_property
    def weights(self) -> Weights:
        """The stored tensors, checked against the config."""
        architecture = self.architecture
        with self.adapter.blaming_base() if self.adapter else nullcontext():
            weights = Weights(self.location, architecture.name_of, self._entry_file)
            self.notes += check_duplicate_weights(weights) if weights.entry_file and not self._entry_file else []
            check_saved_whole(self.location.name, weights.entries)
        if self._is_tied and architecture.embedding not in weights and architecture.head in weights.entries:
            weights.entries[architecture.embedding] = weights.entries.pop(architecture.head)
        if not self.adapter:  # which may bring a head or a larger embedding, so the merge is checked instead
            check_tensors(self.name, architecture, weights.entries)
        return weights

    @cached_property
    def tensors(self) -> Weights | Merged:
        """What the model computes with."""
        return Merged(self.weights, self.adapter, self.architecture) if self.adapter else self.weights

    @property
    def dtype(self) -> torch.dtype:
        """That of most weights. The config's own word is often wrong."""
        nbytes: Counter[torch.dtype] = Counter()
        for entry in self.weights.entries.values():
            nbytes[entry.dtype] += entry.nbytes
        return nbytes.most_common(1)[0][0]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def stated_dtype(self) -> str:
        return str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")).removeprefix("torch.")

    @property
    def stores_output_bias(self) -> bool:
        return f"{self.architecture.attention_path(0)}o_proj.bias" in self.weights

    def record(self) -> Report | None:
        return read_record(self.given.fetch(RECORD_FILE)) if RECORD_FILE in self.given.sizes else None

    def describe(self) -> Source:
        fallbacks = {"tokenizer": self.tokenizer_location, "config": self.config_location}
        own = {"tokenizer": _tokenizer_location(self.given, self.location), "config": self.location}
        borrowed = {part: fallback.name for part, fallback in fallbacks.items() if fallback.name != own[part].name}
        base = {"base": self.location.name, "base_revision": self.location.revision} if self.adapter else {}
        source = describe(self.name, self.given.revision, self.architecture, self.tensors)
        return source.model_copy(update=borrowed | base)

    def with_weights_in(self, folder: Path) -> "Checkpoint":
        return replace(self, location=locate(folder))

    def fetch(self) -> None:
        """Download the weights, and settle what their headers can't tell."""
        self.tensors  # noqa: B018 - their headers are checked first
        for location, file in self.weight_files():
            location.fetch(file)
        if self._is_tied:
            self._settle_head(self.weights)
            if self.adapter:  # only now is it known what the base shares
                self.tensors = Merged(self.weights, self.adapter, self.architecture)
                self._settle_head(self.tensors)

    def weight_files(self) -> list[tuple[Location, str]]:
        parts = [self.weights, *([self.adapter.weights] if self.adapter else [])]
        return [(part.location, file) for part in parts for file in part.files]

    def check_unchanged(self) -> None:
        """Call after the last read."""
        for location in self.locations:
            location.check_unchanged()

    def file_stamps(self) -> dict[str, list[int]]:
        """Changes whenever the weights do, at no cost."""
        files = self.weight_files() + [(self.given, SETTINGS_FILE)] * bool(self.adapter)  # it holds the scale
        stats = {file: location.fetch(file).stat() for location, file in files}
        return {file: [stat.st_size, stat.st_mtime_ns] for file, stat in stats.items()}

    def assume_unseen_weights(self) -> bool:
        """For a dry run. Pickled files have no headers, so if they are still on the hub, take the config's word."""
        files, _ = weight_files(self.location, self._entry_file)
        if all(file.endswith(".safetensors") or self.location.is_fetched(file) for file in files):
            return False
        shapes = expected_shapes(self.architecture)
        is_wide = sum(self.location.sizes[file] for file in files) > 3 * sum(map(math.prod, shapes.values()))
        narrow = torch.bfloat16 if self.stated_dtype == "bfloat16" else torch.float16
        dtype = torch.float32 if is_wide else narrow
        entries = {name: Entry(shape, dtype, files[0], name) for name, shape in shapes.items()}
        self.weights = Weights.assumed(self.location, files, entries)
        return True

    def _settle_head(self, tensors: Weights | Merged) -> None:
        """transformers ties a stored head only if it equals the embedding."""
        head, embedding = self.architecture.head, self.architecture.embedding
        if self._is_tied and head in tensors.entries:
            if all(map(torch.equal, tensors.row_blocks(head), tensors.row_blocks(embedding))):
                del tensors.entries[head]
            else:
                self.config.tie_word_embeddings = self.architecture.text.tie_word_embeddings = False

    @property
    def _is_tied(self) -> bool:
        return bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def _entry_file(self) -> str | None:
        named = self.raw_config.get("transformers_weights")
        return named if isinstance(named, str) else None


def open_checkpoint(
    model: Name,
    role: Role = "source",
    *,
    revision: str | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """`tokenizer` and `config` name other models to take those from. No weights are downloaded yet."""
    given = locate(model, revision)
    adapter = open_adapter(given, must_be_whole=role == "converted")
    location = adapter.base if adapter else given
    config_location = location if config is None else _fallback(config)
    with adapter.blaming_base() if adapter else nullcontext():
        stated = read_config(config_location)
        raw = without_quantization(stated, location.name)
        _check_role(raw, location.name, role, trust_remote_code)
    notes = [_LEFTOVER] * (raw is not stated)
    if adapter:
        raw = adapter.config_over(raw)
        notes += adapter.warnings(raw)
    architecture = _usable_architecture(raw, location, role)
    tokenizer_location = _tokenizer_location(given, location) if tokenizer is None else _fallback(tokenizer)
    loaded = load_tokenizer(tokenizer_location, architecture.config, trust_remote_code)
    check_vocabulary(loaded, architecture.text)
    return Checkpoint(
        location, raw, architecture, loaded, tokenizer_location, config_location, trust_remote_code, adapter, notes
    )


def _usable_architecture(raw: RawConfig, location: Location, role: Role) -> Architecture:
    architecture = resolve(raw, location.name)
    if not architecture.is_plain_decoder:
        cause = f"{location.name} has the unsupported model_type '{raw['model_type']}'."
        raise InputError(cause, "Pass a decoder whose layers all have ordinary attention.")
    if role != "any" and not (architecture.family.target or architecture.is_target):
        raise InputError(f"{location.name} has its class's QK-norm turned off.", "Pass a model that has it on.")
    architecture.config.name_or_path = location.name  # transformers picks some models' tokenizer class by name
    return architecture


def _tokenizer_location(given: Location, base: Location) -> Location:
    return given if tokenizer_files(given, trust_remote_code=False) else base


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Added tokens past the embedding are common and harmless, until a text uses one."""
    added, start = tokenizer.added_tokens_decoder, tokenizer("").input_ids
    needed = max((i for i in tokenizer.get_vocab().values() if i not in added or i in start), default=-1) + 1
    if not 0 < needed <= config.vocab_size:
        cause = f"The tokenizer has {needed:,} ids, but the model's embedding has {config.vocab_size:,} rows."
        raise InputError(cause, "Use the tokenizer that the model was trained with.")


def _fallback(model: Name) -> Location:
    """A model, or its folder by way of the very file that is wanted from it."""
    path = Path(model)
    return locate(path.parent if path.name in ("config.json", "tokenizer.json") and path.is_file() else model)


def _check_role(raw: RawConfig, name: str, role: Role, trust_remote_code: bool) -> None:
    is_target = text_type(raw, name) in TARGETS
    if role == "converted" and not is_target:
        raise InputError(f"{name} is not a converted model.", "Pass a folder that qkconvert wrote.")
    if role == "source" or (not is_target and (role == "either" or raw["model_type"] not in CONFIG_MAPPING)):
        refuse_unconvertible(raw, name)
    if trust_remote_code and raw.get("auto_map") and not is_target and role != "any":
        cause = f"{name} has its own model code (auto_map), which a converted model can't keep."
        raise InputError(cause, "Leave out --trust-remote-code to treat it as a stock model.")
