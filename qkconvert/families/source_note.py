"""What a converted config says of its source, for `revert`. It lies in the config, which is all that a trainer saves.

A setting that the config itself states is only named there, so that whoever edits it finds it once.
"""

import copy
from typing import Any

from .family import RawConfig
from .loading import load_config

SOURCE_KEY = "qk_norm_source"
_OF_THE_FILES = {
    *("auto_map", "attn_implementation", "transformers_weights", "transformers_version", "dtype", "torch_dtype"),
}
_THETA = "rope_theta"  # never noted, in either of its places


def portable(raw: RawConfig) -> RawConfig:
    """A copy of a config without what describes its own files and their place, such as `_name_or_path`."""
    kept = {key: value for key, value in raw.items() if key not in _OF_THE_FILES and not key.startswith("_")}
    return {key: portable(value) if _is_part(key, value) else copy.deepcopy(value) for key, value in kept.items()}


def source_note(source: RawConfig, converted: RawConfig) -> RawConfig:
    # One level down, or the source's class would take the note for its own config.
    return {SOURCE_KEY: _note(portable(source), _stated(converted))}


def noted_source(converted: RawConfig) -> RawConfig | None:
    """The source's config, if the conversion left a note in this one."""
    note: Any = converted.get(SOURCE_KEY) or (converted.get("text_config") or {}).get(SOURCE_KEY)
    config = note.get("config") if isinstance(note, dict) else None
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
        return None
    return _restored(note, _stated(converted)) if "shares" in note else config  # release 0.4 noted every key


def rope_for_transformers_4(fields: RawConfig) -> RawConfig:
    """The config with RoPE in transformers 4's keys.

    Version 5 reads those too, unless `rope_parameters` is there. Under a custom type they crash tokenizers.
    """
    fields = dict(fields)
    scaling = dict(fields.pop("rope_parameters"))
    fields |= {key: scaling.pop(key) for key in (_THETA, "partial_rotary_factor") if key in scaling}
    return fields | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _is_part(key: str, value: object) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _stated(converted: RawConfig) -> RawConfig:
    """Its settings however a trainer has saved them since, with RoPE in both forms."""
    text = load_config(converted).get_text_config()
    settings = portable(text.to_dict() | converted.get("text_config", converted))
    settings |= rope_for_transformers_4({"rope_parameters": text.rope_parameters})
    settings["rope_parameters"] = _without_theta(text.rope_parameters)
    return settings | portable(converted) | {"text_config": settings} if "text_config" in converted else settings


def _note(source: RawConfig, stated: RawConfig) -> RawConfig:
    note: RawConfig = {"config": {}, "shares": []}
    for key, value in _without_theta(source).items():
        value = _without_theta(value) if key == "rope_parameters" and value else value
        if key == "text_config" and isinstance(value, dict):
            note["text"] = _note(value, stated[key])
        elif key != "model_type" and key in stated and stated[key] == value:
            note["shares"].append(key)
        else:
            note["config"][key] = value
    return note


def _restored(note: RawConfig, stated: RawConfig) -> RawConfig:
    config = {key: stated[key] for key in note["shares"] if key in stated} | note["config"]
    if "text" in note:
        return config | {"text_config": _restored(note["text"], stated["text_config"])}
    if config.get("rope_parameters"):
        return config | {"rope_parameters": config["rope_parameters"] | {_THETA: stated[_THETA]}}
    return config | {_THETA: stated[_THETA]}


def _without_theta(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != _THETA}
