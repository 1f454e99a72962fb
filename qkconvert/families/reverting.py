"""From a converted model's config back to its source's, with whatever training has changed since."""

import copy
import re
from dataclasses import fields

from transformers import CONFIG_MAPPING, PreTrainedConfig

from .architecture import Architecture
from .family import NoTargetError, RawConfig
from .folded import FOLDED
from .loading import load_config
from .source_note import portable, rope_for_transformers_4
from .stops import GGUF_KEY, VLLM_KEY
from .table import SOURCES
from .translation import converted_fields, translate
from .vision_language import OURS

_ROPE_KEYS = ("rope_parameters", "rope_theta", "rope_scaling", "partial_rotary_factor")
# What names the converted class or its files, or follows from other keys.
_NOT_CARRIED = {"model_type", "architectures", "auto_map", "dtype", "transformers_version", GGUF_KEY, VLLM_KEY}
_NOTE_PREFIXES = ("_", "qk_norm_")
_MIXTRAL_EXPERT = re.compile(r"(?<=\.experts\.)(?P<expert>\d+)\.(?P<matrix>\w+)_proj\.")  # "mlp.experts.3.up_proj."
_MIXTRAL_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}


def implied_source(model: Architecture, model_type: str) -> RawConfig | None:
    """A config of this type with the converted model's settings. None if the conversion kept too little for that."""
    was_folded = model_type in FOLDED and not type(model.text).model_type.startswith(OURS)
    if model_type not in SOURCES or was_folded:
        return None
    unstated = PreTrainedConfig().to_dict().keys() - model.text.to_diff_dict().keys()
    settings = _text_settings(model.text, CONFIG_MAPPING[model_type])
    settings = {key: value for key, value in settings.items() if key not in unstated}
    if "attention_bias" in settings:  # any that the source had are not zeros, so they will be kept as trained ones
        settings["attention_bias"] = False
    return rope_for_transformers_4(settings) | {"model_type": model_type}


def can_have_biases(source: Architecture) -> bool:
    """Whether its class has a switch for biases on all of attention's projections."""
    return "attention_bias" in _field_names(type(source.text))


def reverted_fields(model: Architecture, source_raw: RawConfig, adds_biases: bool) -> RawConfig:
    """The source's config, with each setting that `model` has changed since, such as a larger vocabulary.

    Raises `NoTargetError` if the source's class can't compute what `model` does without its norms.
    """
    raw = portable(source_raw)
    source = Architecture(load_config(raw))
    as_converted = _converted(source, raw, model)
    if type(as_converted.config) is not type(model.config) or type(as_converted.text) is not type(model.text):
        raise NoTargetError(f"a {source.family.title} like that doesn't convert to {model.class_name}")

    text = raw.get("text_config") or raw
    kind = type(source.text)
    changes = _changes(_text_settings(as_converted.text, kind), _text_settings(model.text, kind))
    if "rope_parameters" in changes:
        for key in _ROPE_KEYS:
            text.pop(key, None)
        changes = rope_for_transformers_4(changes)
    text |= changes
    if adds_biases:
        text["attention_bias"] = True
    if model.is_vision_language:
        raw |= _changes(_outer_settings(as_converted.config), _outer_settings(model.config))
    if type(source.config) not in model.task.classes():
        raise NoTargetError(f"transformers has no {model.task.auto_class} for {source.family.title}")
    raw["architectures"] = [model.task.classes()[type(source.config)].__name__]

    _check_round_trip(raw, model)
    return raw


def stored_name(architecture: Architecture, name: str) -> str:
    """What the family's published checkpoints call a tensor, since other runtimes know no other name."""
    if type(architecture.text).model_type != "mixtral":
        return name
    name = _MIXTRAL_EXPERT.sub(lambda found: f"{found['expert']}.{_MIXTRAL_MATRICES[found['matrix']]}.", name)
    return name.replace(".mlp.", ".block_sparse_moe.")


def _converted(source: Architecture, raw: RawConfig, model: Architecture) -> Architecture:
    """What converting the source gives, by the rules that made `model`."""
    source = source.as_source_of(model)
    if source.family.target is None:
        raise NoTargetError(f"{source.family.title} is not a family that converts")
    return Architecture(load_config(converted_fields(source, raw, model.style, model.has_qk_bias)))


def _check_round_trip(raw: RawConfig, model: Architecture) -> None:
    source = Architecture(load_config(raw))
    again = _converted(source, raw, model)
    for key in translate(source.as_source_of(model)).keys() - {"max_window_layers", "tie_word_embeddings"}:
        if _setting(again.text, key) != _setting(model.text, key):
            raise NoTargetError(f"{source.family.title} has no form of its {key}")


def _text_settings(text: PreTrainedConfig, source_class: type[PreTrainedConfig]) -> RawConfig:
    """The converted language model's settings that the source's class has too, and any that neither class knows."""
    target_only = _field_names(type(text)) - _field_names(source_class) - {"head_dim"}
    keys = [*text.to_dict(), *(key for key in _field_names(source_class) if hasattr(text, key))]
    return {key: _setting(text, key) for key in keys if _is_carried(key) and key not in target_only}


def _outer_settings(config: PreTrainedConfig) -> RawConfig:
    """The settings of a vision-language model and of its tower."""
    settings = portable(config.to_dict())
    return {key: value for key, value in settings.items() if _is_carried(key) and key != "text_config"}


def _changes(before: RawConfig, after: RawConfig) -> RawConfig:
    return {key: value for key, value in after.items() if value != before.get(key)}


def _setting(config: PreTrainedConfig, key: str) -> object:
    if key != "rope_parameters":
        return copy.deepcopy(getattr(config, key, None))
    config = copy.deepcopy(config)
    config.standardize_rope_params()  # as building the model would
    return {name: value for name, value in config.rope_parameters.items() if name != "type"}  # rope_type's old name


def _is_carried(key: str) -> bool:
    return key not in _NOT_CARRIED and not key.startswith(_NOTE_PREFIXES)


def _field_names(config_class: type[PreTrainedConfig]) -> set[str]:
    return {field.name for field in fields(config_class)}
