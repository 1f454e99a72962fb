"""What peft saves of a LoRA adapter: its settings, and the part that each of its tensors plays."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, FiniteFloat, PositiveInt, ValidationError

from ..errors import InputError
from ..families.architecture import Architecture
from ..files import RESTORE, read_json
from ..lazy import Stored
from ..location import Location
from .config import MAX_CONFIG_BYTES

SETTINGS_FILE = "adapter_config.json"
MERGE_WITH_PEFT = "Load it with peft, merge it with merge_and_unload, save that with save_pretrained, and pass it."
# These say where the adapter lies, which its tensors show, or how it was trained. Any other setting is refused.
_NO_PART_IN_MERGING = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("modules_to_tie", "target_modules_to_tie", "lora_dropout", "inference_mode", "eva_config", "runtime_config"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "peft_version"),
}
_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA's, also change the base
_KEY = re.compile(
    r"""
    (?P<module>.+?)
    \.(?P<role>lora_(embedding_)?[AB] | lora_magnitude_vector | base_layer | original_module | modules_to_save)
    (\.default)?  # the adapter's name, which some trainers leave in
    (\.(?P<rest>.+))?
    """,  # "model.layers.0.self_attn.q_proj.lora_A.weight"
    re.VERBOSE,
)
_FIELD_BY_ROLE = {
    "lora_A": "down",
    "lora_embedding_A": "down",
    "lora_B": "up",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "base_layer": "frozen",
    "original_module": "frozen",
    "modules_to_save": "copy",
}
_Pattern = Annotated[re.Pattern[str], BeforeValidator(lambda key: rf"(.*\.)?({key})$")]  # the end of a module's path


class LoraSettings(BaseModel):
    """The keys of adapter_config.json that merging reads, with peft's defaults."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"] | None = None
    auto_mapping: dict[str, Any] = {}
    base_model_name_or_path: str = ""
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[_Pattern, PositiveInt] = {}
    alpha_pattern: dict[_Pattern, FiniteFloat] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / self.rank(module) ** (0.5 if self.use_rslora else 1)

    def saves_whole(self, name: str) -> bool:
        return any(f".{module}." in f".{name}" for module in self.modules_to_save)


def _first_match(patterns: dict[re.Pattern[str], Any], module: str, default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if pattern.match(module)), default)


def read_settings(location: Location) -> LoraSettings:
    stored = read_json(location.fetch(SETTINGS_FILE), MAX_CONFIG_BYTES)
    stored = {key: value for key, value in stored.items() if value is not None}
    try:
        settings = LoraSettings.model_validate(stored)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if key in stored and key in ("peft_type", "task_type"):
            raise _unsupported(location, key, stored[key]) from None
        raise InputError(f"{key} in {SETTINGS_FILE} of {location.name} is missing or not valid.", RESTORE) from None
    if settings.init_lora_weights not in _STARTS:
        raise _unsupported(location, "init_lora_weights", settings.init_lora_weights)
    for key in sorted(stored.keys() - LoraSettings.model_fields.keys() - _NO_PART_IN_MERGING):
        if stored[key]:
            raise _unsupported(location, key, stored[key])
    return settings


def _unsupported(location: Location, key: str, value: Any) -> InputError:
    cause = f"The adapter {location.name} sets {key} to {value!s:.80}, which qkconvert doesn't merge."
    is_prompt = key == "peft_type" and re.search("TUNING|PROMPT|CPT|CARTRIDGE", str(value))
    if is_prompt or key == "alora_invocation_tokens":
        return InputError(cause, "No weights can stand for such an adapter. Convert its base, and train it again.")
    if key == "task_type":
        return InputError(cause, "Pass an adapter of a language model, a classifier or an embedder.")
    return InputError(cause, MERGE_WITH_PEFT)


@dataclass
class AdapterParts:
    """What an adapter holds for one of the model's tensors."""

    module: str = ""  # as peft called it, which the patterns match
    frozen: Stored | None = None  # the base's own tensor, saved again: resized, perhaps, or a trained bias
    copy: Stored | None = None  # a trained copy, from modules_to_save. Unlike `frozen`, it is tied to nothing
    down: Stored | None = None
    up: Stored | None = None
    magnitude: Stored | None = None

    @property
    def whole(self) -> Stored | None:
        return self.copy or self.frozen

    @property
    def entries(self) -> list[Stored]:
        return [entry for entry in (self.frozen, self.copy, self.down, self.up, self.magnitude) if entry]


def parts_by_tensor(
    name: str, tensors: Mapping[str, Stored], settings: LoraSettings, architecture: Architecture
) -> dict[str, AdapterParts]:
    found: dict[str, AdapterParts] = {}
    for key, entry in tensors.items():
        module, role, last = _split(key.removeprefix("base_model.model."), settings)
        parts = found.setdefault(architecture.name_of(f"{module}.{last}"), AdapterParts(module))
        twin = getattr(parts, role)
        if twin and not (role == "copy" and ".modules_to_save." in key + twin.key):  # peft saves that under two names
            raise InputError(f"The adapter {name} holds both {twin.key} and {key}.", MERGE_WITH_PEFT)
        setattr(parts, role, entry)
    return found


def _split(key: str, settings: LoraSettings) -> tuple[str, str, str]:
    """A key's module, its field of `AdapterParts`, and the tensor of that module that it bears on."""
    if not (match := _KEY.fullmatch(key)):
        module, _, last = key.rpartition(".")
        return module, "copy" if settings.saves_whole(key) else "frozen", last
    return match["module"], _FIELD_BY_ROLE[match["role"]], match["rest"] or "weight"
