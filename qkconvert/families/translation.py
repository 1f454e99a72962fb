"""From a source's config to its converted model's config.json."""

from transformers import CONFIG_MAPPING

from .. import modeling
from .architecture import Architecture
from .family import NoTargetError, RawConfig
from .refusals import refuse_absent
from .source_note import rope_for_transformers_4, source_note
from .stops import wrong_class_stop
from .table import TARGETS
from .targets import FULL, SLIDING
from .tasks import LANGUAGE_MODEL, Task
from .vision_language import OURS

# Keys that the translation replaces, that describe the old files, or that nothing reads any more.
_SUPERSEDED = {
    *("auto_map", "transformers_weights", "transformers_version", "torch_dtype", "dtype", "tokenizer_class"),
    *("rope_theta", "rope_scaling", "partial_rotary_factor", "layer_types", "max_window_layers", "architectures"),
    *("pretraining_tp", "is_llama_config", "rope_interleaved", "use_mrope", "attn_implementation"),
    *("sliding_window", "use_sliding_window", "attention_bias", "mlp_bias"),
}
_LABELS = ("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout")


def translate(source: Architecture) -> RawConfig:
    """The settings of the converted language model. A model that has its norms already keeps its own."""
    return source.family.target(source.text) if source.family.target else source.text.to_diff_dict()


def allows_partial_rope(fields: RawConfig) -> bool:
    """Whether the class of a translated config can leave some channels of a head unrotated."""
    return TARGETS[fields["model_type"]].allows_partial_rope


def bias_key(fields: RawConfig) -> str | None:
    """The key of a translated config that gives q, k and v biases, if its class has one."""
    return next((key for key in ("attention_bias", "qkv_bias") if key in fields), None)


def needs_our_class(source: Architecture) -> bool:
    """Whether no stock class with QK-norm is exact for this source."""
    return not source.is_target and translate(source)["model_type"].startswith(OURS)


def foreign_keys(source: Architecture, raw: RawConfig) -> RawConfig:
    """What neither the translation nor the source's class knows, and a server or a trainer may read.

    A vision-language model stays the class that it was, so its keys mean what they did.
    """
    return {} if source.is_vision_language else _untranslated(source, raw)


def converted_fields(source: Architecture, raw: RawConfig, style: str, bias: bool = False) -> RawConfig:
    """The converted model's config, from the source's as stored. `bias` adds biases to q, k and v if they lack any."""
    bias &= not source.has_qk_bias
    if source.is_target:
        if bias:
            raise NoTargetError("it has its norms already, and keeps its config. Leave out --bias")
        return raw
    if source.is_vision_language:
        fields = _vision_language_fields(source, raw, style, bias)
    else:
        labels = {key: raw[key] for key in _LABELS if key in raw}
        fields = _text_fields(source, raw, style, bias) | labels
    fields = _with_classes(fields, source.task)
    if "tie_word_embeddings" in raw:  # the tensors may have overruled it
        raw = raw | {"tie_word_embeddings": source.config.tie_word_embeddings}
    if fields["model_type"] != raw["model_type"]:
        fields |= wrong_class_stop(raw["model_type"], source.task.auto_class, source.is_vision_language)
    return fields | source_note(raw, fields)


def _untranslated(source: Architecture, raw: RawConfig) -> RawConfig:
    known = _SUPERSEDED | translate(source).keys() | type(source.text).__annotations__.keys() | {*_LABELS}
    return {key: value for key, value in raw.items() if key not in known and not key.startswith("_")}


def _text_fields(source: Architecture, raw: RawConfig, style: str, bias: bool) -> RawConfig:
    fields = translate(source) | _untranslated(source, raw)
    model_type = fields["model_type"]
    if noise := " or ".join(source.training_noise):
        cause = f"no class with QK-norm has {noise}, so training would continue without it"
        raise NoTargetError(f"{cause}. To accept that, give --config a copy of config.json in which it is 0")
    if bias:
        key = bias_key(fields)
        if key is None:
            raise NoTargetError(f"its one exact target, {model_type}, has no biases. Leave out --bias")
        fields[key] = True
    if style == "qwen3":
        return fields if model_type.startswith(OURS) else _window_stated_once(rope_for_transformers_4(fields))
    if model_type == "qknorm_granite":
        return fields | {"qk_norm_style": style}
    if source.is_vision_language or model_type not in ("qwen3", "qwen3_moe"):
        raise NoTargetError(f"the style {style} is built on Qwen3, which can't express it. Leave out --style")
    return _window_stated_once(fields | modeling.config_fields(style, has_experts="num_experts" in fields))


def _vision_language_fields(source: Architecture, raw: RawConfig, style: str, bias: bool) -> RawConfig:
    """The same model around the converted language model. If the inner class is ours, so is the outer."""
    tied = {"tie_word_embeddings": source.config.tie_word_embeddings}  # only the outer one counts
    text = _text_fields(source, raw.get("text_config") or {}, style, bias) | tied
    kind = source.config.model_type
    if not text["model_type"].startswith(OURS):
        text = _with_classes(text, LANGUAGE_MODEL)  # which vLLM builds it by
    elif (kind := OURS + kind) not in modeling.AUTO_MAPS:
        raise NoTargetError(f"no class with QK-norm has {source.family.title} inside {source.config.model_type}")
    outer = {key: value for key, value in raw.items() if key != "auto_map" and not key.startswith("_")}
    if kind.startswith(OURS):  # Qwen's configs have the language model's keys out here, alone or as copies
        outer = _untranslated(source, outer)
    return outer | tied | {"model_type": kind, "text_config": text}


def _with_classes(fields: RawConfig, task: Task) -> RawConfig:
    kind, classes = fields["model_type"], task.classes()
    refuse_absent(kind)
    if CONFIG_MAPPING[kind] not in classes:
        raise NoTargetError(f"its one exact target, {kind}, has no {task.auto_class}")
    return modeling.with_auto_map(fields) | {"architectures": [classes[CONFIG_MAPPING[kind]].__name__]}


def _window_stated_once(fields: RawConfig) -> RawConfig:
    """The config with `layer_types` only where Qwen3's other keys can't say the same, since it overrides them."""
    if "use_sliding_window" not in fields or "layer_types" not in fields:
        return fields
    layers = fields["layer_types"]
    first = [*layers, SLIDING].index(SLIDING)
    if FULL in layers[first:]:
        return fields
    return {key: value for key, value in fields.items() if key != "layer_types"} | {"max_window_layers": first}
