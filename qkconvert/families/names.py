"""Rules about parameter names that hold for every family. No other package parses one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

NORMS = ("q_norm", "k_norm")
QK_PROJECTIONS = ("q_proj", "k_proj", "qkv_proj")  # Phi stores q, k and v as one matrix

# What torch.compile and DDP put before a name: "module._orig_mod.model.norm.weight".
_WRAPPER_PREFIX = re.compile(r"(_orig_mod\.|module\.)+")


def is_gain(name: str) -> bool:
    """Whether a parameter belongs to a QK-norm. It may lie inside any wrapper, such as PEFT's or FSDP's."""
    return _lies_in(name, NORMS)


def is_qk_projection(name: str) -> bool:
    """Whether a parameter belongs to the projection of q or k, as its own or as an adapter's."""
    return _lies_in(name, QK_PROJECTIONS)


def is_foreign_attention(name: str) -> bool:
    """Whether it is q, or q with k and v, as Meta's, Megatron's or GPT-NeoX's code calls them."""
    return _lies_in(name, ("wq", "wqkv", "linear_qkv", "query_key_value"))


def is_projection_weight(name: str) -> bool:
    """Whether it is the matrix of any projection in a layer, such as `up_proj`'s."""
    return name.endswith("_proj.weight")


def is_query_projection(name: str) -> bool:
    return _lies_in(name, ("q_proj",))


def is_key_projection(name: str) -> bool:
    return _lies_in(name, ("k_proj",))


def is_bias(name: str) -> bool:
    return name.endswith(".bias")


def is_bias_of(name: str, projection: str) -> bool:
    """Whether a parameter is the bias of a projection such as "v_proj", with or without LoRA around it."""
    return f".{name}".endswith((f".{projection}.bias", f".{projection}.base_layer.bias"))


def is_output_bias(name: str) -> bool:
    """Whether it is the bias that Qwen3 has on `o_proj` and Qwen2 lacks."""
    return is_bias_of(name, "o_proj")


def parent(name: str) -> str:
    """The weight of a gain's projection, or of a bias's own module. One is taken to train when the other does."""
    for side in "qk":
        attention, norm, _ = name.partition(f".{side}_norm.")
        if norm:
            return f"{attention}.{side}_proj.weight"
    return name.removesuffix("bias") + "weight"


def bias_beside(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def peers(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that a training script would treat like this new gain or bias: its layer's norms, or biases."""
    layer = name.partition("self_attn.")[0]
    word = "norm" if is_gain(name) else "bias"
    return [other for other in names if other.startswith(layer) and word in other.removeprefix(layer)]


def is_temperature(name: str) -> bool:
    return name.endswith(".temperature")


def kind_of(name: str) -> str:
    """A name without its numbers, which is the same in every layer."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def saved_beside(saved: str, relative: str, name: str) -> str:
    """What a run will call `name`, given that its wrappers turned `relative`, in the same layer, into `saved`."""
    old, new = relative.split("."), name.split(".")
    while old and old[0] == new[0]:
        del old[0], new[0]
    return ".".join(saved.split(".")[: -len(old)] + new)


def wrapper_prefix(keys: Mapping[str, str]) -> str:
    """What DDP, torch.compile or a module that holds the model put before its names. `keys` has them as saved."""
    prefixes = Counter(key.removesuffix(name) for name, key in keys.items() if key.endswith(name))
    found = _WRAPPER_PREFIX.match(next(iter(keys.values()), ""))
    return prefixes.most_common(1)[0][0] if prefixes else found[0] if found else ""


def _lies_in(name: str, modules: tuple[str, ...]) -> bool:
    return any(part in modules for part in name.split("."))
