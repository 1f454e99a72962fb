"""Check a checkpoint's tensors against its config, from the files' headers alone."""

import math
import re
from collections.abc import Collection, Container, Mapping

from ..errors import InputError
from ..families.architecture import Architecture, expert_parts
from ..families.names import is_foreign_attention, is_gain, is_output_bias, is_projection_weight
from ..families.refusals import UNQUANTIZED, dropped_norms
from ..families.tasks import SCORE_HEAD
from ..files import RESTORE
from ..formats.foreign import EXPORT
from ..formats.pretrained import FLOATS
from ..lazy import Stored

_MISMATCH = "Use the config.json that was saved with these weights."
_QUANTIZERS = re.compile(r"\.(qweight|qzeros|weight_(packed|scale(_inv)?)|scales|absmax|SCB)$")
_PEFT = re.compile(r"\.(lora_\w+|base_layer|modules_to_save|original_module)\.")
_GATHER_FSDP = "Save it again with FSDP's FULL_STATE_DICT, which gathers the shards, and pass that."


def expected_shapes(architecture: Architecture, stored: Container[str] = ()) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tensor in architecture.skeleton.state_dict().items():
        experts = [] if name in stored or tensor.ndim != 3 else expert_parts(name, len(tensor))
        for parts in experts:
            shapes |= dict.fromkeys(parts, (tensor.shape[1] // len(parts), tensor.shape[2]))
        if not experts:
            shapes[name] = tuple(tensor.shape)
    return shapes


def check_saved_whole(name: str, stored: Mapping[str, Stored]) -> None:
    """The faults of a save that would look like a wrong config."""
    for entry in stored.values():
        if _QUANTIZERS.search(entry.key):
            raise InputError(f"{name} is quantized ({entry.key}).", UNQUANTIZED)
        if _PEFT.search(entry.key):
            cause = f"{name} is the whole state dict of a PeftModel, with its LoRA weights unmerged ({entry.key})."
            remedy = "Load it into that PeftModel, merge with merge_and_unload, and save that with save_pretrained."
            raise InputError(cause, f"{remedy} Or pass the adapter that the PeftModel's own save_pretrained writes.")
        if is_foreign_attention(entry.key):
            raise _foreign_names(name, entry.key)
        if "flat_param" in entry.key:
            raise InputError(f"{name} holds FSDP's flattened shards ({entry.key}).", _GATHER_FSDP)
    check_gathered(name, [entry for key, entry in stored.items() if is_projection_weight(key)], stored.values())


def check_gathered(name: str, matrices: Collection[Stored], everything: Collection[Stored]) -> None:
    if flat := next((entry for entry in matrices if len(entry.shape) == 1 and entry.shape[0] > 1), None):
        raise InputError(f"{name} holds FSDP's flattened shards ({flat.key} is not a matrix).", _GATHER_FSDP)
    hollow = [entry for entry in everything if not entry.nbytes]
    hollow += [entry for entry in matrices if entry.shape in ((), (1,))]
    if hollow:
        cause = f"Tensors of {name} are empty ({hollow[0].key}): they were saved under ZeRO-3 without being gathered."
        again = "or save again with stage3_gather_16bit_weights_on_model_save."
        raise InputError(cause, f"Pass a checkpoint that holds DeepSpeed's own files, such as global_step900, {again}")


def check_tensors(name: str, architecture: Architecture, stored: Mapping[str, Stored]) -> None:
    expected = expected_shapes(architecture, stored)
    for key, entry in stored.items():
        if key in expected and entry.dtype not in FLOATS.values():
            raise InputError(f"{name} is quantized ({entry.key}).", UNQUANTIZED)
        if key not in expected and re.search(r"\.(q|k)_(layer)?norm\.", key):
            raise InputError(f"{name} already has QK-norm ({entry.key}).", "Train it as it is.")
    if hasattr(architecture.config, "qk_norm_ballast") and not any(map(is_gain, stored)):
        raise dropped_norms(name)
    _check_head(name, architecture, stored)
    for key, shape in expected.items():
        if key not in stored:
            _check_absent(name, architecture, key, stored)
        elif stored[key].shape != shape:
            cause = f"{key} of {name} has shape {list(stored[key].shape)}, but the config gives {list(shape)}."
            raise InputError(cause, _remedy_for_shape(architecture, key, stored, expected))
    for key in sorted(stored.keys() - expected.keys()):
        if architecture.owns(key):
            cause = f"{name} holds {stored[key].key}, for which its config has no place."
            raise InputError(cause, f"{_MISMATCH} If the tensor is unused, save the weights again without it.")


def _check_head(name: str, architecture: Architecture, stored: Mapping[str, Stored]) -> None:
    """A tied embedding would let a reward model pass for a language model."""
    if SCORE_HEAD in stored and architecture.head and architecture.head not in stored:
        cause = f"{name} holds a classifier's {SCORE_HEAD}, but its config says that it is a causal language model."
        classifier = architecture.class_ending_in("ForSequenceClassification")
        keys = f'"architectures": ["{classifier}"] and "num_labels": {math.prod(stored[SCORE_HEAD].shape[:-1])}'
        raise InputError(cause, f"Set {keys} in config.json, or save the weights again without that tensor.")


def _check_absent(name: str, architecture: Architecture, key: str, stored: Mapping[str, Stored]) -> None:
    if key == architecture.head and architecture.config.tie_word_embeddings:
        return
    if architecture.is_target and is_output_bias(key):
        return
    if key == architecture.head:
        tied = 'Set "tie_word_embeddings": true in config.json if they were tied in training'
        embedder = f'"architectures": ["{architecture.class_ending_in("Model")}"] if it is an embedder'
        raise InputError(f"{name} has no {key}, and its embeddings are not tied.", f"{tied}, or {embedder}.")
    ending = "." + key.removeprefix(architecture.decoder_path)
    prefixed = [entry.key for entry in stored.values() if entry.key.endswith(ending)]
    if key == architecture.embedding and prefixed:
        cause = f"The tensors of {name} have an unknown prefix: {key} is stored as {prefixed[0]}."
        raise InputError(cause, "Save the weights again without that prefix.")
    if stored and not any(map(architecture.is_in_layers, stored)):
        raise _foreign_names(name, next(iter(stored.values())).key)
    raise InputError(f"{name} lacks the tensor {key}.", f"{_MISMATCH} Or else: {RESTORE.lower()}")


def _foreign_names(name: str, key: str) -> InputError:
    cause = f"{name} has another library's tensor names ({key}), as torchtitan's, Megatron's and Meta's checkpoints do."
    return InputError(cause, f"{EXPORT} In torchtitan that is convert_to_hf.py. The run then needs a new warm-up.")


def _remedy_for_shape(
    architecture: Architecture, key: str, stored: Mapping[str, Stored], expected: Mapping[str, tuple[int, ...]]
) -> str:
    found = stored[key].shape
    if not found or found[1:] != expected[key][1:]:
        return _MISMATCH
    if all(stored[other].shape < shape for other, shape in expected.items() if other in stored):
        return f"Every tensor is cut short, so this is one rank's shard of the model. {_GATHER_FSDP}"
    setting = {architecture.embedding: "vocab_size", SCORE_HEAD: "num_labels"}.get(key)
    return f'{_MISMATCH} If it was only resized, set "{setting}": {found[0]}.' if setting else _MISMATCH
