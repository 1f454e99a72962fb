"""An opened checkpoint, whose config, tensors and tokenizer are known to agree."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError
from ..families.architecture import Architecture
from ..families.family import Fields
from ..families.refusals import UNQUANTISED, refuse_quantised, refuse_unconvertible, text_type
from ..families.table import TARGETS
from ..files import read_json
from ..results.record import RECORD_FILE, Report, Source, read_record
from .config import MAX_CONFIG_BYTES, resolve
from .identity import describe
from .location import Location, locate
from .shapes import check_tensors, expected_shapes
from .tensors import Tensors
from .tokenizer import load_tokenizer
from .weights import Entry, Weights, weight_files

# What a verb can take: a model without QK-norm, one that a conversion gives, either of those, or any decoder.
Role = Literal["source", "converted", "either", "any"]
Name = str | os.PathLike[str]


@dataclass
class Checkpoint:
    location: Location
    raw_config: Fields
    architecture: Architecture
    tokenizer: PreTrainedTokenizerBase
    tokenizer_location: Location
    config_location: Location
    trust_remote_code: bool

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def config(self) -> PreTrainedConfig:
        return self.architecture.config

    @property
    def folders(self) -> list[Path]:
        """All that it is read from."""
        return [location.folder for location in (self.location, self.tokenizer_location, self.config_location)]

    @cached_property
    def weights(self) -> Weights:
        """The stored tensors, checked against the config."""
        architecture = self.architecture
        weights = Weights(self.location, architecture.name_of, self._entry_file)
        if self._is_tied and architecture.embedding not in weights and architecture.head in weights.entries:
            weights.entries[architecture.embedding] = weights.entries.pop(architecture.head)
        check_tensors(self.name, architecture, weights.entries)
        return weights

    @property
    def tensors(self) -> Tensors:
        """What the model computes with."""
        return self.weights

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
    def stores_output_bias(self) -> bool:
        return f"{self.architecture.attention_path(0)}o_proj.bias" in self.weights

    def record(self) -> Report | None:
        return read_record(self.location.fetch(RECORD_FILE)) if RECORD_FILE in self.location.sizes else None

    def describe(self) -> Source:
        lenders = {"tokenizer": self.tokenizer_location, "config": self.config_location}
        borrowed = {part: lender.name for part, lender in lenders.items() if lender.name != self.name}
        return describe(self.name, self.location.revision, self.architecture, self.tensors).model_copy(update=borrowed)

    def with_weights_in(self, folder: Path) -> "Checkpoint":
        return replace(self, location=locate(folder))

    def fetch(self) -> None:
        """Download the weights, and settle what their headers can't tell."""
        weights, head = self.weights, self.architecture.head
        for file in weights.files:
            self.location.fetch(file)
        if self._is_tied and head in weights.entries:
            # transformers ties a stored head only if it equals the embedding.
            if all(map(torch.equal, weights.row_blocks(head), weights.row_blocks(self.architecture.embedding))):
                del weights.entries[head]
            else:
                self.config.tie_word_embeddings = self.architecture.text.tie_word_embeddings = False

    def check_unchanged(self) -> None:
        """Call after the last read."""
        for location in (self.location, self.tokenizer_location, self.config_location):
            location.check_unchanged()

    def file_stamps(self) -> dict[str, list[int]]:
        """Changes whenever the weights do, at no cost."""
        stats = {file: self.location.fetch(file).stat() for file in self.weights.files}
        return {file: [stat.st_size, stat.st_mtime_ns] for file, stat in stats.items()}

    def assume_unseen_weights(self) -> bool:
        """For a dry run. Pickled files have no headers, so if they are still on the hub, take the config's word."""
        files, _ = weight_files(self.location, self._entry_file)
        if all(file.endswith(".safetensors") or self.location.is_fetched(file) for file in files):
            return False
        shapes = expected_shapes(self.architecture)
        is_wide = sum(self.location.sizes[file] for file in files) > 3 * sum(map(math.prod, shapes.values()))
        dtype = torch.float32 if is_wide else torch.float16
        entries = {name: Entry(shape, dtype, files[0], name) for name, shape in shapes.items()}
        self.weights = Weights.assumed(self.location, files, entries)
        return True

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
    location = locate(model, revision)
    config_location = location if config is None else _lender(config)
    raw = _read_config(config_location)
    refuse_quantised(raw, location.name)
    _check_role(raw, location.name, role, trust_remote_code)
    architecture = resolve(raw, location.name)
    if not architecture.is_plain_decoder:
        cause = f"{location.name} has the unsupported model_type '{raw['model_type']}'."
        raise InputError(cause, "Pass a decoder whose layers all have ordinary attention.")
    if role != "any" and not (architecture.family.target or architecture.is_target):
        raise InputError(f"{location.name} has its class's QK-norm turned off.", "Pass a model that has it on.")
    architecture.config.name_or_path = location.name  # transformers picks some models' tokenizer class by name
    tokenizer_location = location if tokenizer is None else _lender(tokenizer)
    loaded = load_tokenizer(tokenizer_location, architecture.config, trust_remote_code)
    check_vocabulary(loaded, architecture.text)
    return Checkpoint(location, raw, architecture, loaded, tokenizer_location, config_location, trust_remote_code)


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Added tokens past the embedding are common and harmless, until a text uses one."""
    added, start = tokenizer.added_tokens_decoder, tokenizer("").input_ids
    needed = max((i for i in tokenizer.get_vocab().values() if i not in added or i in start), default=-1) + 1
    if not 0 < needed <= config.vocab_size:
        cause = f"The tokenizer has {needed:,} ids, but the model's embedding has {config.vocab_size:,} rows."
        raise InputError(cause, "Use the tokenizer that the model was trained with.")


def _lender(model: Name) -> Location:
    """A model, or its folder by way of the very file that is wanted from it."""
    path = Path(model)
    return locate(path.parent if path.name in ("config.json", "tokenizer.json") and path.is_file() else model)


def _check_role(raw: Fields, name: str, role: Role, trust_remote_code: bool) -> None:
    is_target = text_type(raw, name) in TARGETS
    if role == "converted" and not is_target:
        raise InputError(f"{name} is not a converted model.", "Pass a folder that qkconvert wrote.")
    if role == "source" or (not is_target and (role == "either" or raw["model_type"] not in CONFIG_MAPPING)):
        refuse_unconvertible(raw, name)
    if trust_remote_code and raw.get("auto_map") and not is_target and role != "any":
        cause = f"{name} has its own model code (auto_map), which a converted model can't keep."
        raise InputError(cause, "Leave out --trust-remote-code to treat it as a stock model.")


def _read_config(location: Location) -> Fields:
    if "adapter_config.json" in location.sizes:
        cause = f"{location.name} holds a PEFT adapter (adapter_config.json)."
        raise InputError(cause, "Merge it into its base model with merge_and_unload, save that, and pass it.")
    if "config.json" in location.sizes:
        return read_json(location.fetch("config.json"), MAX_CONFIG_BYTES)
    if any(file.lower().endswith(".gguf") for file in location.sizes):
        raise InputError(f"{location.name} holds only GGUF weights.", UNQUANTISED)
    remedy = "Give --config the model that the run began from, or pass a folder written by save_pretrained."
    raise InputError(f"{location.name} has no config.json.", remedy)
