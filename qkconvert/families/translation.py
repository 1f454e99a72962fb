"""From a source's config to its converted model's config.json."""

from transformers import CONFIG_MAPPING

from .. import modeling
from .architecture import Architecture
from .family import Fields, NoTargetError
from .targets import FULL, SLIDING

# Keys that the translation replaces, that describe the old files, or that nothing reads any more.
_SUPERSEDED = {
    *("auto_map", "transformers_weights", "transformers_version", "torch_dtype", "dtype", "tokenizer_class"),
    *("rope_theta", "rope_scaling", "partial_rotary_factor", "layer_types", "max_window_layers", "architectures"),
    *("pretraining_tp", "is_llama_config", "rope_interleaved", "use_mrope", "attn_implementation"),
    *("sliding_window", "use_sliding_window", "attention_bias", "mlp_bias"),
}
_LABELS = ("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout")


def translate(source: Architecture) -> Fields:
    """The settings of the converted language model. A model that has its norms already keeps its own."""
    return source.family.target(source.text) if source.family.target else source.text.to_diff_dict()


def foreign_keys(source: Architecture, raw: Fields) -> Fields:
    """What neither the translation nor the source's class knows, and a server or a trainer may read."""
    known = _SUPERSEDED | translate(source).keys() | type(source.text).__annotations__.keys() | {*_LABELS}
    return {key: value for key, value in raw.items() if key not in known and not key.startswith("_")}


def converted_fields(source: Architecture, raw: Fields, style: str) -> Fields:
    """`raw` is the source's config as it is stored."""
    if source.is_target:
        return raw
    fields = translate(source) | foreign_keys(source, raw) | {key: raw[key] for key in _LABELS if key in raw}
    if style == "qwen3":
        fields = _rope_for_transformers_4(fields)
    elif fields["model_type"] in ("qwen3", "qwen3_moe"):
        fields |= modeling.config_fields(style, has_experts="num_experts" in fields)
    else:
        raise NoTargetError(f"the style {style} is built on Qwen3, which can't express it. Leave out --style")
    classes, config_class = source.task.classes(), CONFIG_MAPPING[fields["model_type"]]
    if config_class not in classes:
        raise NoTargetError(f"its one exact target, {fields['model_type']}, has no {source.task.auto_class}")
    return _window_stated_once(fields) | {"architectures": [classes[config_class].__name__]}


def _rope_for_transformers_4(fields: Fields) -> Fields:
    """Version 5 reads these keys too, unless `rope_parameters` is there. Under a custom type they crash tokenizers."""
    fields = dict(fields)
    scaling = dict(fields.pop("rope_parameters"))
    fields |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    return fields | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _window_stated_once(fields: Fields) -> Fields:
    """Qwen3's `layer_types` overrides its other keys, so it is written only where they can't say the same."""
    if "use_sliding_window" not in fields or "layer_types" not in fields:
        return fields
    layers = fields["layer_types"]
    first = [*layers, SLIDING].index(SLIDING)
    if FULL in layers[first:]:
        return fields
    return {key: value for key, value in fields.items() if key != "layer_types"} | {"max_window_layers": first}
