"""An opened checkpoint, whose config, tensors and tokenizer are known to agree."""

import copy
import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError
from ..families.architecture import Architecture
from ..families.family import RawConfig
from ..families.loading import has_stock_config
from ..families.names import is_output_bias
from ..families.refusals import (
    refuse_absent,
    refuse_dropped_norms,
    refuse_unconvertible,
    text_type,
    without_quantization,
)
from ..families.table import TARGETS
from ..files import read_json
from ..formats.pretrained import entry_file, weight_files
from ..lazy import Stored
from ..location import Location, locate
from ..results.record import RECORD_FILE, Report, Source, read_record
from .adapter import Adapter, open_adapter, refuse_adapter_in_subfolder
from .config import MAX_CONFIG_BYTES, check_model_code, read_config, resolve
from .identity import describe
from .inventory import Inventory
from .lora import SETTINGS_FILE
from .merged import check_trained, merged
from .shapes import check_saved_whole, check_tensors, expected_shapes
from .tokenizer import GENERATION_FILE, load_tokenizer, token_changes, tokenizer_files
from .weights import Weights, stored_weights

# What a verb can take: a model without QK-norm, one that a conversion gives, either of those, or any decoder.
Role = Literal["source", "converted", "either", "any"]
Name = str | os.PathLike[str]
_UNSEEN = "The weights are pickled, so their names, shapes and dtype can't be checked until they are downloaded."


class Listing(NamedTuple):
    """A checkpoint's tensors, checked against its config."""

    weights: Weights  # as they are stored: for an adapter, its base's
    tensors: dict[str, Stored]  # what the model computes with


@dataclass(frozen=True)
class Checkpoint:
    """It never changes. A method that learns something new returns another checkpoint."""

    inventory: Inventory  # of the whole model's weights: for an adapter, its base
    raw_config: RawConfig
    architecture: Architecture
    tokenizer: PreTrainedTokenizerBase
    tokenizer_location: Location
    config_location: Location
    trust_remote_code: bool
    adapter: Adapter | None = None
    config_warnings: tuple[str, ...] = ()
    prefers_masters: bool = True  # DeepSpeed's fp32 weights, over the files that from_pretrained loads
    settled: Listing | None = None  # takes the place of what the files' headers list

    @property
    def location(self) -> Location:
        return self.inventory.location

    @property
    def given(self) -> Location:
        """The location that the user named."""
        return self.adapter.location if self.adapter else self.location

    @property
    def name(self) -> str:
        return self.given.name

    @property
    def config(self) -> PreTrainedConfig:
        return self.architecture.config

    @property
    def locations(self) -> list[Location]:
        """Every location that it is read from."""
        return [self.given, self.location, self.tokenizer_location, self.config_location]

    @property
    def folders(self) -> list[Path]:
        return [location.folder for location in self.locations]

    @property
    def weights(self) -> Mapping[str, Stored]:
        return self._listing.weights.tensors

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return self._listing.tensors

    @property
    def warnings(self) -> list[str]:
        """What the user should know about its files."""
        return [*self.config_warnings, *self._listing.weights.warnings]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of most weights. The config's own is often wrong."""
        nbytes: Counter[torch.dtype] = Counter()
        for entry in self.weights.values():
            nbytes[entry.dtype] += entry.nbytes
        return nbytes.most_common(1)[0][0]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def stated_dtype(self) -> str:
        return str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")).removeprefix("torch.")

    @property
    def default_dtype_name(self) -> str:
        """The dtype that its output should load in: the stored one, unless this loads in a wider one."""
        return "float32" if self.stated_dtype == "float32" and self.dtype.itemsize < 4 else self.dtype_name

    @property
    def saved_with(self) -> str | None:
        """The version of transformers that saved it. A config that was borrowed from outside its run doesn't tell."""
        is_own = self.config_location.folder.is_relative_to(self.location.folder.parent)
        return self.raw_config.get("transformers_version") if is_own else None

    @property
    def stores_output_bias(self) -> bool:
        return any(map(is_output_bias, filter(self.architecture.is_in_layers, self.weights)))

    def generation_config(self) -> RawConfig | None:
        """The settings for `generate`, with any special tokens that an adapter's tokenizer brought."""
        location = self.given if GENERATION_FILE in self.given.sizes else self.location
        if GENERATION_FILE not in location.sizes:
            return None
        settings = read_json(location.fetch(GENERATION_FILE), MAX_CONFIG_BYTES)
        if self.adapter and self.tokenizer_location is not self.location:
            settings |= token_changes(settings, self.tokenizer, self.architecture.text.vocab_size)
        return settings

    def record(self) -> Report | None:
        """Its conversion's record, if it has one. A reverted model's is of another kind."""
        has_record = RECORD_FILE in self.given.sizes and self.architecture.has_qk_norm
        return read_record(self.given.fetch(RECORD_FILE)) if has_record else None

    def describe(self) -> Source:
        """The source for the record, naming any other model that a part of it came from."""
        others: dict[str, str | None] = {}
        if self.tokenizer_location.name != _tokenizer_location(self.given, self.location).name:
            others["tokenizer"] = self.tokenizer_location.name
        if self.config_location.name != _config_location(self.given, self.location).name:
            others["config"] = self.config_location.name
        if self.adapter:
            others |= {"base": self.location.name, "base_revision": self.location.revision}
        return describe(self.name, self.given.revision, self.architecture, self.tensors).model_copy(update=others)

    def with_weights_in(self, folder: Path) -> "Checkpoint":
        return replace(self, inventory=Inventory(locate(folder)), settled=None)

    def as_exported(self) -> "Checkpoint":
        """With the weights that from_pretrained would load, if there are any. They take least reading."""
        return replace(self, prefers_masters=False, settled=None)

    def as_source_of(self, converted: "Checkpoint") -> "Checkpoint":
        return replace(self, architecture=self.architecture.as_source_of(converted.architecture))

    def downloaded(self) -> "Checkpoint":
        """With its weights at hand, and so with its head known to be tied or not."""
        for location, file in self.weight_files():
            location.fetch(file)
        return self._with_tie_settled()

    def weight_files(self) -> list[tuple[Location, str]]:
        adapters = [(self.given, file) for file in self.adapter.weights.files] if self.adapter else []
        return [(self.location, file) for file in self._listing.weights.files] + adapters

    def check_unchanged(self) -> None:
        """Raises if a file has changed since it was first read. Call it after the last read."""
        for location in self.locations:
            location.check_unchanged()

    def file_stamps(self) -> dict[str, list[int]]:
        """Each weight file's size and time of writing, which another machine sees alike."""
        files = self.weight_files()
        if self.adapter:
            files.append((self.given, SETTINGS_FILE))  # it holds the scale
        stamps = {file: location.stamp(file) for location, file in files}
        return {file: [stamp.size, stamp.written_ns] for file, stamp in stamps.items()}

    def for_dry_run(self) -> "Checkpoint":
        """The checkpoint as far as it is known with no download.

        Pickled files have no headers, so if they are still on the hub, the config's word is taken for their tensors.
        """
        entry = entry_file(self.location, self._entry_file)
        files = weight_files(self.location, entry)[0] if entry and self.location.repo else []
        if all(file.endswith(".safetensors") or self.location.is_fetched(file) for file in files):
            return self
        shapes = expected_shapes(self.architecture)
        bytes_per_weight = sum(self.location.sizes[file] for file in files) / sum(map(math.prod, shapes.values()))
        narrow = torch.bfloat16 if self.stated_dtype == "bfloat16" else torch.float16
        dtype = torch.float32 if bytes_per_weight > 3 else narrow
        assumed = {
            name: Stored(shape, dtype, _not_downloaded, file=files[0], key=name) for name, shape in shapes.items()
        }
        return self._with_weights(Weights(assumed, files, (_UNSEEN,)))

    @cached_property
    def _listing(self) -> Listing:
        if self.settled:
            return self.settled
        architecture, adapter = self.architecture, self.adapter
        with adapter.blaming_base() if adapter else nullcontext():
            prefers_masters = self.prefers_masters and not adapter
            weights = stored_weights(self.inventory, architecture.name_of, self._entry_file, prefers_masters)
            check_saved_whole(self.location.name, weights.tensors)
        if self._is_tied and architecture.embedding not in weights.tensors and architecture.head in weights.tensors:
            weights.tensors[architecture.embedding] = weights.tensors.pop(architecture.head)
        listing = self._listed(weights)
        if adapter:  # it may bring a head or a larger embedding, so the merge was checked
            check_trained(weights.tensors, adapter, architecture)
        else:
            check_tensors(self.name, architecture, weights.tensors)
        return listing

    def _listed(self, weights: Weights) -> Listing:
        stored = weights.tensors
        return Listing(weights, merged(stored, self.adapter, self.architecture) if self.adapter else stored)

    def _with_weights(self, weights: Weights) -> "Checkpoint":
        return replace(self, settled=self._listed(weights))

    def _with_tie_settled(self) -> "Checkpoint":
        """transformers ties a stored head only if it equals the embedding, which the headers can't tell."""
        head, embedding = self.architecture.head, self.architecture.embedding
        if not self._is_tied or head is None or head not in self.tensors:
            return self
        weights, tensors = self._listing
        if head in self.weights:
            if not self.weights[head].equals(self.weights[embedding]):
                return self._untied()._with_weights(weights)
            return self._with_weights(weights._replace(tensors=_without(weights.tensors, head)))._with_tie_settled()
        if not tensors[head].equals(tensors[embedding]):  # the adapter gave the head a tensor of its own
            return self._untied()
        return replace(self, settled=Listing(weights, _without(tensors, head)))

    def _untied(self) -> "Checkpoint":
        return replace(self, architecture=self.architecture.untied(), settled=self._listing)

    @property
    def _is_tied(self) -> bool:
        return bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def _entry_file(self) -> str | None:
        named = self.raw_config.get("transformers_weights")
        return named if isinstance(named, str) else None


def open_checkpoint(
    model: Name | Inventory,
    role: Role = "source",
    *,
    revision: str | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """The checkpoint, with no weights downloaded yet. `tokenizer` and `config` name models to take those from."""
    inventory = model if isinstance(model, Inventory) else Inventory(locate(model, revision))
    given = inventory.location
    adapter = open_adapter(given, must_be_whole=role == "converted")
    refuse_adapter_in_subfolder(given)
    inventory = Inventory(adapter.base) if adapter else inventory
    location = inventory.location
    config_location = _config_location(given, location) if config is None else _fallback(config)
    with adapter.blaming_base() if adapter and config_location is not given else nullcontext():
        raw = read_config(inventory if config_location is location else Inventory(config_location))
        raw = without_quantization(raw, location.name)
        _check_role(raw, location.name, role)
        warnings = check_model_code(raw, config_location)
    if adapter:
        raw = adapter.config_over(raw)
        warnings += adapter.warnings()
    architecture = _usable_architecture(raw, location, role)

    tokenizer_location = _tokenizer_location(given, location) if tokenizer is None else _fallback(tokenizer)
    loaded = load_tokenizer(tokenizer_location, architecture.config, trust_remote_code)
    check_vocabulary(loaded, architecture.text)
    if adapter and tokenizer_location is not location:
        raw = _with_tokens_of(loaded, raw, architecture)
        architecture = _usable_architecture(raw, location, role)
    return Checkpoint(
        inventory=inventory,
        raw_config=raw,
        architecture=architecture,
        tokenizer=loaded,
        tokenizer_location=tokenizer_location,
        config_location=config_location,
        trust_remote_code=trust_remote_code,
        adapter=adapter,
        config_warnings=tuple(warnings),
        prefers_masters=role in ("source", "either"),
    )


def _without(tensors: dict[str, Stored], dropped: str) -> dict[str, Stored]:
    return {name: tensor for name, tensor in tensors.items() if name != dropped}


def _not_downloaded() -> NoReturn:
    raise RuntimeError("A dry run reads no weights.")


def _with_tokens_of(tokenizer: PreTrainedTokenizerBase, raw: RawConfig, architecture: Architecture) -> RawConfig:
    raw = copy.deepcopy(raw)
    changes = token_changes(architecture.text.to_dict(), tokenizer, architecture.text.vocab_size)
    raw.get("text_config", raw).update(changes)
    return raw


def _usable_architecture(raw: RawConfig, location: Location, role: Role) -> Architecture:
    architecture = resolve(raw, location.name)
    if not architecture.is_plain_decoder:
        cause = f"{location.name} has the unsupported model_type '{raw['model_type']}'."
        raise InputError(cause, "Pass a decoder whose layers all have ordinary attention.")
    if role != "any" and not (architecture.family.target or architecture.is_target):
        raise InputError(f"{location.name} has its class's QK-norm turned off.", "Pass a model that has it on.")
    architecture.config.name_or_path = location.name  # transformers picks some models' tokenizer class by name
    return architecture


def _config_location(given: Location, base: Location) -> Location:
    """A config beside an adapter is the one that it was trained with."""
    return given if "config.json" in given.sizes else base


def _tokenizer_location(given: Location, base: Location) -> Location:
    return given if tokenizer_files(given, trust_remote_code=False) else base


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Raises if the embedding is too small. Added tokens past it are common and harmless, until a text uses one."""
    optional = tokenizer.added_tokens_decoder.keys() - set(tokenizer("").input_ids)
    needed = max(set(tokenizer.get_vocab().values()) - optional, default=-1) + 1
    if not 0 < needed <= config.vocab_size:
        cause = f"The tokenizer has {needed:,} ids, but the model's embedding has {config.vocab_size:,} rows."
        raise InputError(cause, "Use the tokenizer that the model was trained with.")


def _fallback(model: Name) -> Location:
    """A model, or its folder by way of the very file that is wanted from it."""
    path = Path(model)
    return locate(path.parent if path.name in ("config.json", "tokenizer.json") and path.is_file() else model)


def _check_role(raw: RawConfig, name: str, role: Role) -> None:
    is_target = text_type(raw, name) in TARGETS
    refuse_absent(raw["model_type"])
    refuse_dropped_norms(raw, name)
    if role == "converted" and not is_target:
        raise InputError(f"{name} is not a converted model.", "Pass a folder that qkconvert wrote.")
    if role == "source" or (not is_target and (role == "either" or not has_stock_config(raw))):
        refuse_unconvertible(raw, name)
