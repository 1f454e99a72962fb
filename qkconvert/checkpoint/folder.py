"""An opened checkpoint, whose config, tensors and tokenizer are known to agree."""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError
from ..families.table import CONVERTED_TYPES, UNQUANTISED, expert_parts, refuse_quantised, refuse_unconvertible
from ..files import RESTORE, read_json
from ..names import EMBEDDING, HEAD, attention_name
from ..results.record import Source
from .config import MAX_CONFIG_BYTES, resolve, skeleton
from .location import Location, locate
from .tensors import Tensors
from .tokenizer import load_tokenizer
from .weights import Entry, Weights, weight_files

_MISMATCH = "Use the config.json that was saved with these weights."


@dataclass
class Checkpoint:
    location: Location
    raw_config: dict[str, Any]
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    trust_remote_code: bool

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def has_qk_norm(self) -> bool:
        return self.config.model_type in CONVERTED_TYPES

    @cached_property
    def weights(self) -> Weights:
        """The tensors, checked against the config from the files' headers alone."""
        weights = Weights(self.location, self._entry_file)
        if self.config.tie_word_embeddings and EMBEDDING not in weights and HEAD in weights:
            weights.entries[EMBEDDING] = weights.entries.pop(HEAD)
        _check_tensors(self, weights)
        return weights

    @property
    def _entry_file(self) -> str | None:
        named = self.raw_config.get("transformers_weights")
        return named if isinstance(named, str) else None

    def assume_unseen_weights(self) -> bool:
        """For a dry run. Pickled files have no headers, so if they are still on the hub, take the config's word."""
        files, _ = weight_files(self.location, self._entry_file)
        if all(file.endswith(".safetensors") or self.location.is_fetched(file) for file in files):
            return False
        shapes = _expected_shapes(self.config, stored=())
        is_wide = sum(self.location.sizes[file] for file in files) > 3 * sum(map(math.prod, shapes.values()))
        dtype = torch.float32 if is_wide else torch.float16
        self.weights = Weights.assumed(
            self.location, files, {n: Entry(files[0], n, s, dtype) for n, s in shapes.items()}
        )
        return True

    @property
    def dtype(self) -> torch.dtype:
        """That of most weights. The config's own word is often wrong."""
        nbytes: Counter[torch.dtype] = Counter()
        for name, entry in self.weights.entries.items():
            nbytes[self.weights.dtype(name)] += entry.nbytes
        return nbytes.most_common(1)[0][0]

    def fetch(self) -> None:
        """Download the weights, and settle what their headers can't tell."""
        weights = self.weights
        for file in weights.files:
            self.location.fetch(file)
        if self.config.tie_word_embeddings and HEAD in weights:
            # transformers ties a stored head only if it equals the embedding.
            if all(map(torch.equal, weights.row_blocks(HEAD), weights.row_blocks(EMBEDDING))):
                del weights.entries[HEAD]
            else:
                self.config.tie_word_embeddings = False

    def with_weights_in(self, folder: Path) -> "Checkpoint":
        return replace(self, location=locate(folder))

    def describe(self) -> Source:
        return describe(self.name, self.location.revision, self.config, self.weights)

    def file_stamps(self) -> dict[str, Any]:
        """Changes whenever the weights do, at no cost."""
        stats = {file: self.location.fetch(file).stat() for file in self.weights.files}
        return {"config": self.raw_config, "files": {f: (s.st_size, s.st_mtime_ns) for f, s in stats.items()}}


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    converted: bool | None = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Open a source, a converted model or, with `converted=None`, either. No weights are downloaded yet."""
    location = locate(model, revision)
    raw = _read_config(location)
    refuse_quantised(raw, location.name)
    has_qk_norm = raw.get("model_type") in CONVERTED_TYPES
    if converted and not has_qk_norm:
        raise InputError(f"{location.name} is not a converted model.", "Pass a folder that qkconvert wrote.")
    if converted is False or not has_qk_norm:
        refuse_unconvertible(raw, location.name)
        if trust_remote_code and raw.get("auto_map"):
            cause = f"{location.name} has its own model code (auto_map), which a converted model can't keep."
            raise InputError(cause, "Leave out --trust-remote-code to treat it as a stock model.")
    config = resolve(raw, location.name)
    config.name_or_path = location.name  # transformers picks some models' tokenizer class by name
    tokenizer = load_tokenizer(location, config, trust_remote_code)
    check_vocabulary(tokenizer, config)
    return Checkpoint(location, raw, config, tokenizer, trust_remote_code)


def describe(name: str, revision: str | None, config: PreTrainedConfig, tensors: Tensors) -> Source:
    """Identify a model by its q and k weights, in whatever files they are saved, and prove those finite."""
    digest = hashlib.sha256()
    for layer in range(config.num_hidden_layers):
        for part in ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias"):
            if (key := attention_name(layer, part)) in tensors:
                tensor = tensors.read(key)
                if not tensor.isfinite().all():
                    raise InputError(f"{key} holds NaN or infinity.", "Use a checkpoint from before it diverged.")
                digest.update(tensor[::8].float().cpu().contiguous().numpy().data)
    return Source(name=name, revision=revision, model_type=config.model_type, digest=digest.hexdigest()[:16])


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Added tokens past the embedding are common and harmless, until a text uses one."""
    added, start = tokenizer.added_tokens_decoder, tokenizer("").input_ids
    needed = max((i for i in tokenizer.get_vocab().values() if i not in added or i in start), default=-1) + 1
    if not 0 < needed <= config.vocab_size:
        cause = f"The tokenizer has {needed:,} ids, but the model's embedding has {config.vocab_size:,} rows."
        raise InputError(cause, "Use the tokenizer that the model was trained with.")


def _read_config(location: Location) -> dict[str, Any]:
    if "adapter_config.json" in location.sizes:
        cause = f"{location.name} holds a PEFT adapter (adapter_config.json)."
        raise InputError(cause, "Merge it into its base model with merge_and_unload, save that, and pass it.")
    if "config.json" in location.sizes:
        return read_json(location.fetch("config.json"), MAX_CONFIG_BYTES)
    if any(file.lower().endswith(".gguf") for file in location.sizes):
        raise InputError(f"{location.name} holds only GGUF weights.", UNQUANTISED)
    raise InputError(f"{location.name} has no config.json.", "Pass a model in transformers' format (save_pretrained).")


def _check_tensors(checkpoint: Checkpoint, weights: Weights) -> None:
    name, stored = checkpoint.name, weights.entries
    expected = _expected_shapes(checkpoint.config, stored)
    for key, entry in stored.items():
        if re.search(r"\.(qweight|qzeros|weight_scale(_inv)?|absmax|SCB)$", key) or (
            key in expected and not entry.dtype
        ):
            raise InputError(f"{name} is quantised ({entry.key}).", UNQUANTISED)
        if key not in expected and re.search(r"\.(q|k)_(layer)?norm\.", key):
            raise InputError(f"{name} already has QK-norm ({entry.key}).", "Train it as it is.")
    for key, shape in expected.items():
        if key in stored and stored[key].shape != shape:
            cause = f"{key} of {name} has shape {list(stored[key].shape)}, but the config gives {list(shape)}."
            raise InputError(cause, _MISMATCH)
        if key == HEAD and key not in stored and not checkpoint.config.tie_word_embeddings:
            cause = f"{name} has no {HEAD}, and its embeddings are not tied."
            raise InputError(cause, "Pass a causal language model, not a bare or a classification model.")
        optional = key == HEAD or (checkpoint.has_qk_norm and key.endswith("o_proj.bias"))
        if key not in stored and not optional:
            raise InputError(f"{name} lacks the tensor {key}.", f"{_MISMATCH} Or else: {RESTORE.lower()}")
    for key in sorted(stored.keys() - expected.keys()):
        if key.startswith(("model.", "lm_head.")):
            cause = f"{name} holds {stored[key].key}, for which its config has no place."
            raise InputError(cause, f"{_MISMATCH} If the tensor is unused, load the model and save it again.")


def _expected_shapes(config: PreTrainedConfig, stored: Container[str]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tensor in skeleton(config).state_dict().items():
        experts = [] if name in stored else expert_parts(name, len(tensor))
        for parts in experts:
            shapes |= dict.fromkeys(parts, (tensor.shape[1] // len(parts), tensor.shape[2]))
        if not experts:
            shapes[name] = tuple(tensor.shape)
    return shapes
