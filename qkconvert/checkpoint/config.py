"""From the keys of a config.json to a checked architecture."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..compat import config_for_any_version
from ..errors import InputError, first_line
from ..families.architecture import Architecture
from ..families.family import NoTargetError, RawConfig
from ..families.loading import load_config
from ..families.own_code import is_makers_repository, is_rewritten, named_code
from ..families.refusals import SUPPORTED, refuse_absent
from ..families.translation import allows_partial_rope, translate
from ..files import read_json
from ..formats.foreign import refuse_other_layouts
from ..location import Location
from .inventory import Inventory
from .shapes import check_saved_whole
from .weights import stored_weights

MAX_CONFIG_BYTES = 4 * 2**20
_FIX = "Correct config.json, or download the model again."
_SIZE_LIMITS = {
    "num_hidden_layers": 1024,
    "num_local_experts": 1024,
    "num_experts": 1024,
    "num_attention_heads": 4096,
    "num_key_value_heads": 4096,
    "head_dim": 4096,
    "hidden_size": 2**18,
    "intermediate_size": 2**20,
    "vocab_size": 2**23,
    "max_position_embeddings": 2**32,
}


def read_config(inventory: Inventory) -> RawConfig:
    location = inventory.location
    if "config.json" in location.sizes:
        return config_for_any_version(read_json(location.fetch("config.json"), MAX_CONFIG_BYTES))
    try:
        check_saved_whole(location.name, stored_weights(inventory, str).tensors)
    except InputError:  # then a config would not be enough
        refuse_other_layouts(location)
    remedy = "Give --config the model that the run began from, or pass a folder written by save_pretrained."
    raise InputError(f"{location.name} has no config.json.", remedy)


def check_model_code(raw: RawConfig, location: Location) -> list[str]:
    """Warnings about the code that a config names. Raises unless that is a known copy of a stock class."""
    copies = set()
    for reference, file in named_code(raw):
        if file is None:
            raise _own_code(location, reference)
        if file not in location.sizes or is_makers_repository(location.repo):
            continue
        if is_rewritten(location.fetch(file).read_text(encoding="utf-8", errors="replace")):
            raise _own_code(location, reference)
        copies.add(file)
    if not copies:
        return []
    return [f"The code in {' and '.join(sorted(copies))} is not run. It is taken for an unedited stock class."]


def _own_code(location: Location, reference: str) -> InputError:
    return InputError(
        f"{location.name} runs by its own model code ({reference:.80}, in auto_map), which a conversion can't keep.",
        "If that code computes just what the stock class does, give --config a copy of config.json without auto_map.",
    )


def resolve(raw: RawConfig, name: str = "the model") -> Architecture:
    """What transformers makes of these keys, without running any code that they name."""
    for part in (raw, raw.get("text_config")):
        if isinstance(part, dict):
            _check_sizes(part, name)
            refuse_absent(str(part.get("model_type")))
    with without_target(name):
        try:
            architecture = Architecture(load_config(raw))
            _check_geometry(architecture)
        except NoTargetError:
            raise
        except Exception as error:  # transformers meets a bad value wherever it first uses it
            raise InputError(f"The config of {name} is not valid: {first_line(error)}.", _FIX) from error
    return architecture


@contextmanager
def without_target(name: str) -> Iterator[None]:
    try:
        yield
    except NoTargetError as error:
        raise InputError(f"{name} can't be converted: {error}.", SUPPORTED) from None


def _check_sizes(raw: RawConfig, name: str) -> None:
    for key, limit in _SIZE_LIMITS.items():
        value = raw.get(key)
        if value is not None and not (type(value) is int and 1 <= value <= limit):
            raise InputError(f"{key} of {name} is {value!r:.40}, not a whole number from 1 to {limit:,}.", _FIX)


def _check_geometry(architecture: Architecture) -> None:
    config, decoder = architecture.text, architecture.skeleton.get_decoder()
    is_converted = architecture.is_plain_decoder and architecture.is_target
    if not (architecture.family.target or is_converted):  # it is only measured, by its own code
        return
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if architecture.head_dim % 2 or architecture.head_dim < 4:
        raise ValueError("head_dim must be even and at least 4")
    if not 0 <= config.rms_norm_eps < 1:
        raise ValueError("rms_norm_eps must be a small positive number")
    if not config.initializer_range >= 0:
        raise ValueError("initializer_range must be a positive number")
    if config.max_position_embeddings < 16:
        raise ValueError("max_position_embeddings must be at least 16")
    fields = translate(architecture)
    if "num_experts" in fields and not 1 <= config.num_experts_per_tok <= fields["num_experts"]:
        raise ValueError("num_experts_per_tok must be between 1 and the number of experts")
    axes = (3,) if "mrope_section" in config.rope_parameters else ()  # time, height and width
    cos, _ = type(decoder.rotary_emb)(config)(torch.zeros(1), torch.arange(2).expand(*axes, 1, 2))
    rotates_whole_head = cos.shape[-1] == architecture.head_dim
    if not cos.isfinite().all() or not (rotates_whole_head or allows_partial_rope(fields)):
        raise ValueError("its RoPE settings don't rotate every channel of a head by a finite angle")
