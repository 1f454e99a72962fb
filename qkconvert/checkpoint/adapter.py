"""A PEFT adapter given as the model: its base, and the config of the model that the two make."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from huggingface_hub.errors import RevisionNotFoundError

from ..errors import InputError, MachineError
from ..families.architecture import Architecture
from ..families.family import RawConfig
from ..families.refusals import UNQUANTIZED
from ..families.tasks import SCORE_HEAD
from ..files import RESTORE, read_json
from ..formats.parts import TRAINER_STATE, has_optimizer_files, is_trainers_file, step_in_name
from ..formats.pretrained import ADAPTER_FILES, ENTRY_FILES
from ..location import Location, locate
from ..results.record import RECORD_FILE
from .config import MAX_CONFIG_BYTES, resolve
from .inventory import Inventory
from .lora import SETTINGS_FILE, AdapterParts, LoraSettings, parts_by_tensor, read_settings
from .weights import Weights, exported_weights

_TENSOR_FILE = re.compile(r"[^/]+\.(safetensors|bin|pt|pth|ckpt)")
_ACCOUNTED_FOR = re.compile(
    r"""
    adapter_model\.\w+
    | value_head\.\w+  # it is copied
    | pytorch_model_fsdp\.bin  # FSDP's second copy of the adapter
    """,
    re.VERBOSE,
)
_REFERENCE_ADAPTERS = ("ref", "reference")  # preference training keeps a frozen copy of the adapter under these names


@dataclass(frozen=True)
class Adapter:
    inventory: Inventory
    settings: LoraSettings
    weights: Weights  # under peft's names
    base: Location

    @property
    def location(self) -> Location:
        return self.inventory.location

    @property
    def class_ending(self) -> str | None:
        """The ending of the class that it was trained on, unless that is a language model."""
        settings, keys = self.settings, self.weights.tensors
        mapped = str(settings.auto_mapping.get("base_model_class"))
        if settings.task_type == "TOKEN_CLS" or mapped.endswith("ForTokenClassification"):
            return "ForTokenClassification"
        if settings.task_type == "SEQ_CLS" or any(key.endswith(f".{SCORE_HEAD}") for key in keys):
            return "ForSequenceClassification"
        is_pipeline = "modules.json" in self.location.sizes  # sentence-transformers'
        if settings.task_type == "FEATURE_EXTRACTION" or mapped.endswith("Model") or is_pipeline:
            return "Model"
        return None

    def parts(self, architecture: Architecture) -> dict[str, AdapterParts]:
        return parts_by_tensor(self.location.name, self.weights.tensors, self.settings, architecture)

    def config_over(self, raw: RawConfig) -> RawConfig:
        """The base's config, with the class, the labels and the vocabulary that the adapter was trained with."""
        base, raw = resolve(raw, self.base.name), copy.deepcopy(raw)
        whole = {name: parts.whole.shape for name, parts in self.parts(base).items() if parts.whole}
        if self.class_ending:
            raw["architectures"] = [base.class_ending_in(self.class_ending)]
        if (labels := whole.get(SCORE_HEAD)) and labels[0] != base.config.num_labels:
            raw = {key: value for key, value in raw.items() if key not in ("num_labels", "label2id")}
            raw["id2label"] = {str(label): f"LABEL_{label}" for label in range(labels[0])}
        if rows := whole.get(base.embedding) or whole.get(base.head or ""):
            raw.get("text_config", raw)["vocab_size"] = rows[0]
        return raw

    def warnings(self) -> list[str]:
        warnings = list(self.weights.warnings)
        if has_optimizer_files(self.location):
            warnings.append(
                "This checkpoint's optimizer state belongs to the adapter, and is not carried: the output is a whole "
                "model. Start a new run from it, with a new adapter and a new warm-up."
            )
        return warnings

    @contextmanager
    def blaming_base(self) -> Iterator[None]:
        """A fault of the base, with a remedy for someone who named only the adapter."""
        try:
            yield
        except InputError as error:
            remedy = error.remedy
            if remedy.startswith(UNQUANTIZED):
                remedy = _name_the_base(self.location, "the unquantized model")
            raise type(error)(
                f"The base of the adapter {self.location.name} can't be used. {error.cause}", remedy
            ) from error


def open_adapter(location: Location, must_be_whole: bool) -> Adapter | None:
    """The adapter that a location holds, or None."""
    if SETTINGS_FILE not in location.sizes:
        return None
    _refuse_whole_weights(location)
    if must_be_whole:
        cause = f"{location.name} is a PEFT adapter, not a converted model."
        raise InputError(cause, "Pass the model that it was trained on, or merge the two with merge_and_unload.")
    file = next((file for file in ADAPTER_FILES if file in location.sizes), None)
    if file is None:
        raise InputError(f"{location.name} holds a PEFT adapter's {SETTINGS_FILE}, but no {ADAPTER_FILES[0]}.", RESTORE)
    settings = read_settings(location)
    refuse_other_trained_tensors(location)
    weights = exported_weights(location, file, str, looks_beside=True)
    return Adapter(Inventory(location), settings, weights, _find_base(location, settings))


def _refuse_whole_weights(location: Location) -> None:
    if file := next((file for file in ENTRY_FILES if file in location.sizes), None):
        raise InputError(
            f"{location.name} holds both {file} and a PEFT adapter, so merging might apply the adapter twice.",
            f"Move {SETTINGS_FILE} and adapter_model.* to a folder of their own. If the weights are merged already, "
            "run this again. If they are not, pass that new folder.",
        )


def _find_base(adapter: Location, settings: LoraSettings) -> Location:
    name, remedy = settings.base_model_name_or_path, _name_the_base(adapter, "the model that it was trained on")
    if not name:
        raise InputError(f"The adapter {adapter.name} names no base model.", remedy)
    lost = f"The base of the adapter {adapter.name}, {name}, can't be opened."
    is_folder = os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 - pathlib's raise on an odd name
    if not is_folder and "/" not in name:  # to peft it was a folder, never one of our aliases
        raise InputError(f"{lost} There is no such folder here.", remedy)
    try:
        base = locate(name, None if is_folder else settings.revision)
    except InputError as error:
        if isinstance(error.__cause__, RevisionNotFoundError):
            raise InputError(f"{lost} It has no revision {settings.revision}.", remedy) from error
        raise type(error)(f"{lost} {error if isinstance(error, MachineError) else error.cause}", remedy) from error
    if SETTINGS_FILE in base.sizes:
        cause = f"The base of the adapter {adapter.name}, {base.name}, holds an adapter too."
        raise InputError(cause, _name_the_base(adapter, "a whole model, with any earlier adapter merged into it"))
    return base


def _name_the_base(adapter: Location, wanted: str) -> str:
    keys = f"base_model_name_or_path in {SETTINGS_FILE} to the folder or hub id of {wanted}, and revision to null"
    return (
        f"Pass a copy from `hf download {adapter.repo} --local-dir DIR`, setting {keys}."
        if adapter.repo
        else f"Set {keys}."
    )


def refuse_adapter_in_subfolder(location: Location) -> None:
    """Some trainers save the untouched base, with all of the training in a folder inside it."""
    for file in location.sizes:
        subfolder, _, name = file.partition("/")
        if name != SETTINGS_FILE or _is_accounted_for(location, subfolder):
            continue
        cause = f"{location.name} has a LoRA adapter in {subfolder}/, whose training would be left out."
        folder = "DIR" if location.repo else location.name
        remedy = f"To convert that adapter, pass {folder}/{subfolder}"
        if SETTINGS_FILE not in location.sizes:
            remedy += f", with base_model_name_or_path in its {SETTINGS_FILE} set to {folder}"
        remedy += f". If it is merged already, or not wanted, move {subfolder}/ elsewhere."
        if location.repo:
            remedy = f"Make a copy with `hf download {location.repo} --local-dir DIR`. {remedy}"
        raise InputError(cause, remedy)


def refuse_other_trained_tensors(adapter: Location) -> None:
    """Some trainers save what peft doesn't in a file of their own, such as LLaVA's non_lora_trainables.bin."""
    for file in adapter.sizes:
        if _TENSOR_FILE.fullmatch(file) and not (_ACCOUNTED_FOR.fullmatch(file) or is_trainers_file(file)):
            cause = f"{adapter.name} holds {file} beside its adapter, and those tensors would be left out."
            remedy = "If they were trained, merge the model with the trainer's own script, and pass the result."
            raise InputError(cause, f"{remedy} If not, move that file elsewhere.")


def _is_accounted_for(location: Location, subfolder: str) -> bool:
    """Whether the adapter in a subfolder is an earlier state of the model that was given, or already part of it."""
    if subfolder == "adapter" and RECORD_FILE in location.sizes:  # healing keeps the adapter that it merged
        return True
    is_checkpoint = (
        step_in_name(subfolder) is not None
        or subfolder == "last-checkpoint"
        or f"{subfolder}/{TRAINER_STATE}" in location.sizes
    )
    if SETTINGS_FILE in location.sizes:
        return bool(is_checkpoint) or subfolder in _REFERENCE_ADAPTERS
    if not is_checkpoint:
        return False
    # A run's folder ends with its merged model, unless the run was saved into its own base.
    base = read_json(location.fetch(f"{subfolder}/{SETTINGS_FILE}"), MAX_CONFIG_BYTES).get("base_model_name_or_path")
    return bool(base) and os.path.realpath(str(base)) != str(location.folder)
