"""What was trained beside a model's weights, and would be left out of its conversion."""

import os
import re

from ..errors import InputError
from ..files import read_json
from ..results.record import RECORD_FILE
from .config import MAX_CONFIG_BYTES
from .location import Location
from .lora import SETTINGS_FILE

_TENSOR_FILE = re.compile(r"[^/]+\.(safetensors|bin|pt|pth|ckpt)")
_ACCOUNTED_FOR = re.compile(
    r"""
    adapter_model\.\w+
    | value_head\.\w+  # it is copied
    | pytorch_model_fsdp\.bin  # FSDP's second copy of the adapter
    | (optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler|dl_state_dict|custom_checkpoint).*
    """,  # "rng_state_3.pth"
    re.VERBOSE,
)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|step|epoch)[-_]?\d+|last-checkpoint")
_REFERENCE_ADAPTERS = ("ref", "reference")  # preference training keeps a frozen copy of the adapter under these names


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
        if _TENSOR_FILE.fullmatch(file) and not _ACCOUNTED_FOR.fullmatch(file):
            cause = f"{adapter.name} holds {file} beside its adapter, and those tensors would be left out."
            remedy = "If they were trained, merge the model with the trainer's own script, and pass the result."
            raise InputError(cause, f"{remedy} If not, move that file elsewhere.")


def _is_accounted_for(location: Location, subfolder: str) -> bool:
    """Whether the adapter in a subfolder is an earlier state of the model that was given, or already part of it."""
    if subfolder == "adapter" and RECORD_FILE in location.sizes:  # healing keeps the adapter that it merged
        return True
    is_checkpoint = _CHECKPOINT_FOLDER.fullmatch(subfolder) or f"{subfolder}/trainer_state.json" in location.sizes
    if SETTINGS_FILE in location.sizes:
        return bool(is_checkpoint) or subfolder in _REFERENCE_ADAPTERS
    if not is_checkpoint:
        return False
    # A run's folder ends with its merged model, unless the run was saved into its own base.
    base = read_json(location.fetch(f"{subfolder}/{SETTINGS_FILE}"), MAX_CONFIG_BYTES).get("base_model_name_or_path")
    return bool(base) and os.path.realpath(str(base)) != str(location.folder)
