"""Compare two checkpoints on disk, a source and its converted model."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from transformers import PreTrainedConfig

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import resolve
from ..checkpoint.translation import translated
from ..data.builtin import long_held_out_window
from ..data.selection import LONG_RANGE_TOKENS
from ..data.windows import Packer, Window
from ..errors import InputError
from ..families.architecture import fused_name
from ..families.names import is_gain, is_qk_projection
from ..families.translation import bias_key, converted_fields, translate
from ..lazy import Lazy
from ..options import TextOptions
from ..results.base import Result
from ..results.record import MEASURES, Ballast, Checked, LayerCooling
from .model import Layer, Model
from .readout import Scores
from .selfcheck import LayerCheck, SelfCheck
from .walk import Walk

_SHAPE = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "num_experts", "attention_bias"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
# What a trainer may change without changing any logit, and what other keys imply.
_INCIDENTAL = {
    *("architectures", "model_type", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "attention_dropout"),
    *("tie_word_embeddings", "max_window_layers", "initializer_range", "output_router_logits", "router_aux_loss_coef"),
    *("qk_norm_ballast", "qk_norm_cooling", "transformers_version", "dtype"),
}


class RecordedCooling(Result):
    max_logit: float
    layers: dict[int, LayerCooling]


def recorded_cooling(converted: Checkpoint) -> RecordedCooling | None:
    """From the config, which even a patched model keeps."""
    try:
        recorded = converted.raw_config.get("qk_norm_cooling")
        return None if recorded is None else RecordedCooling.model_validate(recorded)
    except ValidationError:
        cause = f"qk_norm_cooling in the config of {converted.name} is damaged."
        raise InputError(cause, "Restore config.json, or convert again.") from None


def changed_settings(source: Checkpoint, converted: Checkpoint) -> list[str]:
    """The config keys that the conversion should have set otherwise. Raises if the two aren't even of one shape."""
    found, translated = converted.architecture, translate(source.architecture)
    bias = found.has_qk_bias and bool(bias_key(translated)) and not source.architecture.is_target
    expected = resolve(converted_fields(source.architecture, source.raw_config, "qwen3", bias))
    keys = [key for key in translated if key not in _INCIDENTAL]
    changed = [key for key in keys if _setting(expected.text, key) != _setting(found.text, key)]
    if expected.is_vision_language and found.is_vision_language:
        changed += _changed_around_the_text(expected.config, found.config)
    unlike = [key for key in changed if key in _SHAPE] + ["their kind"] * (expected.task != found.task)
    if unlike or _layer_tensors(expected) != _layer_tensors(found):
        cause = f"{converted.name} was not converted from {source.name}: they differ in {[*unlike, 'their layers'][0]}."
        raise InputError(cause, "Name the model that it was converted from.")
    return changed


def changed_token_ids(source: Checkpoint, converted: Checkpoint) -> list[str]:
    """The ids that start and stop generation, if they differ. No logit shows that."""
    expected, found = _token_ids(source), _token_ids(converted)
    return [key for key in expected if expected[key] != found[key]]


def _token_ids(checkpoint: Checkpoint) -> dict[str, set[Any]]:
    generation = checkpoint.generation_config() or {}
    ids = {}
    for key in ("bos_token_id", "eos_token_id"):
        in_config = getattr(checkpoint.architecture.text, key, None)
        ids[key] = in_config
        ids[f"{key} for generation"] = generation.get(key, in_config)
    return {key: set(value) if isinstance(value, list) else {value} for key, value in ids.items()}


def _changed_around_the_text(expected: PreTrainedConfig, found: PreTrainedConfig, path: str = "") -> Iterator[str]:
    """The settings of a vision-language model and of its tower."""
    skipped = {"text_config", *_INCIDENTAL, *(field.name for field in fields(PreTrainedConfig))}
    for key in (field.name for field in fields(expected) if field.name not in skipped):
        one, other = _setting(expected, key), _setting(found, key)
        if isinstance(one, PreTrainedConfig):
            yield from _changed_around_the_text(one, other, f"{key}.")
        elif json.dumps(one, sort_keys=True) != json.dumps(other, sort_keys=True):  # a saved tuple comes back a list
            yield path + key


def _setting(config: Any, key: str) -> Any:
    value = getattr(config, key, None)
    return {k: v for k, v in value.items() if k != "type"} if key == "rope_parameters" and value else value


def _layer_tensors(architecture: Any) -> set[str]:
    return {name for name in architecture.layers_of(architecture.skeleton)[0].state_dict() if not _may_change(name)}


def _may_change(name: str) -> bool:
    return is_qk_projection(name) or is_gain(name)


def changed_tensors(source: Checkpoint, converted: Checkpoint) -> Iterator[str]:
    """Among those that neither converting nor healing changes."""
    architecture, cpu = converted.architecture, torch.device("cpu")
    expected = translated(source.tensors, source.architecture, architecture)
    sides = [Model(architecture, tensors, cpu) for tensors in (expected, converted.tensors)]
    shapes = architecture.skeleton.state_dict()
    other: Lazy | None
    for name in dict.fromkeys([*shapes, *map(fused_name, expected)]):
        if name.startswith(architecture.decoder_path) and _may_change(name):
            continue
        if name in (architecture.embedding, architecture.head):
            one, other = (side.tensors.get(name) or side.tensors[architecture.embedding] for side in sides)
        elif name in shapes:
            one, other = (Lazy.of(side.read(name, shapes[name].shape)) for side in sides)
        else:  # such as a value head
            one, other = expected[name], converted.tensors.get(name)
        if other is None or not one.equals(other):
            yield name


def compare(
    source: Checkpoint,
    converted: Checkpoint,
    windows: Sequence[Window],
    options: TextOptions,
    scratch: Path,
    device: torch.device,
) -> tuple[Checked, list[Scores]]:
    before, after = (Model(checkpoint.architecture, checkpoint.tensors, device) for checkpoint in (source, converted))
    walk, recorded = Walk("Checking layers", before, scratch), recorded_cooling(converted)
    long_text = long_held_out_window(Packer(source.tokenizer, source.architecture.text.vocab_size), LONG_RANGE_TOKENS)
    check = SelfCheck(walk, windows, long_text, after, may_cool=recorded is not None)

    def visit(layer: Layer) -> LayerCheck:
        cooling = (recorded and recorded.layers.get(layer.index)) or LayerCooling()
        return check.step(layer, after.layer(layer.index), cooling, Ballast.recorded(converted.config, layer.index))

    layers = walk.run(visit)
    findings = check.finish(recorded.max_logit if recorded else None, layers)
    checked = Checked(
        fidelity=findings.fidelity,
        layers=[layer.report for layer in layers],
        max_kl=options.limit(MEASURES[source.architecture.task.readout].limit),
        cooling=findings.cooling,
    )
    return checked, findings.scores
