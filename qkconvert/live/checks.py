"""Whether a loaded model can be converted in place, and what comes with it."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.config import without_target
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.refusals import UNQUANTIZED, refuse_unconvertible, text_type
from ..families.table import TARGETS
from ..location import Location, locate
from .internals import is_offloaded
from .kernels import is_kernel, stock_classes

PATCH_FIRST = "Patch the plain model first, and wrap it afterwards."


class Preprocessors(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    processor: Any  # a vision-language model's, or None

    @classmethod
    def of(cls, given: Any) -> "Preprocessors":
        """From a tokenizer or a processor."""
        processor = given if hasattr(given, "image_processor") else None
        tokenizer = getattr(processor, "tokenizer", given)
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"patch needs a tokenizer, not {type(tokenizer).__name__}.", "Load it with AutoTokenizer.")
        return cls(tokenizer, processor)


@stock_classes()
def check_patchable(model: Any, may_have_norms: bool, needs_weights: bool = True) -> Architecture:
    """Return the model's architecture, or say why it can't be patched."""
    refuse_adapted(model)
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"patch needs a transformers model, not {type(model).__name__}.", PATCH_FIRST)
    refuse_unsupported(model, may_have_norms)
    if needs_weights:
        _refuse_absent_weights(model)

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    with without_target("The model"):
        architecture = Architecture(config)
    if type(model) is not type(architecture.skeleton):
        cause = f"patch needs a stock class, not {type(model).__name__}."
        raise InputError(cause, f"Load it with {architecture.task.auto_class}.")
    if architecture.head:
        config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    _refuse_replaced_modules(model, architecture.skeleton)
    return architecture


def refuse_adapted(model: Any) -> None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if hasattr(model, "peft_config") or any("peft." in type(module).__module__ for module in modules):
        remedy = "Merge them with merge_and_unload, or patch before adding them."
        raise InputError("The model has PEFT adapters.", remedy)


def refuse_unsupported(model: PreTrainedModel, may_have_norms: bool) -> None:
    if getattr(model, "is_quantized", False) or getattr(model.config, "quantization_config", None):
        raise InputError("The model is quantized.", UNQUANTIZED)
    raw = model.config.to_dict()
    if not (may_have_norms and text_type(raw, "The model") in TARGETS):
        refuse_unconvertible(raw, "The model")


def _refuse_absent_weights(model: nn.Module) -> None:
    if any(parameter.is_meta for parameter in model.parameters()) or any(map(is_offloaded, model.modules())):
        remedy = "Load it without offloading, or use qkconvert.convert, which holds one layer at a time."
        raise InputError("Some of the model's weights are offloaded or not loaded.", remedy)
    for parameter in model.parameters():
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point() or not parameter.numel():
            raise InputError("The model's weights are sharded or quantized.", PATCH_FIRST)


def _refuse_replaced_modules(model: nn.Module, stock: nn.Module) -> None:
    expected, found = _class_names(stock), _class_names(model)
    kernels = tuple(f"{name}." for name, module in model.named_modules() if is_kernel(type(module)))
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name) and not (name in expected and f"{name}.".startswith(kernels)):
            raise InputError(f"The module {name} has been replaced, added or removed.", PATCH_FIRST)


def _class_names(model: nn.Module) -> dict[str, str]:
    return {name: f"{type(module).__module__}.{type(module).__name__}" for name, module in model.named_modules()}


def origins(*loaded: Any) -> list[Location]:
    """Where these were loaded from, as far as it is still there."""
    found = []
    for name in dict.fromkeys(each.name_or_path for each in loaded if each.name_or_path):
        with suppress(InputError):
            found.append(locate(name))
    return found
