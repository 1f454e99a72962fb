"""Model code that a config names in `auto_map`. It is never run, so only a known copy of a stock class is accepted."""

import re
from typing import NamedTuple

from ..modeling import AUTO_MAPS
from .family import RawConfig

_PHI3_CLASS = re.compile(
    r"""
    (microsoft/[\w.-]+--)?  # the repository that holds the code, if it isn't beside the weights
    (?P<module>configuration_phi3|modeling_phi3)
    \.Phi3(Config|Model|ForCausalLM|ForSequenceClassification|ForTokenClassification)
    """,  # "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"
    re.VERBOSE,
)
_PHI3_NOTICE = re.compile(r"^# Copyright \d+ Microsoft", re.MULTILINE)
_FUNCTION = re.compile(r"\b(def|lambda)\b")


class NamedCode(NamedTuple):
    reference: str  # as `auto_map` spells it
    stock_copy: str | None  # if it is named as a copy of a stock class is, the file that would hold it


def named_code(raw: RawConfig) -> list[NamedCode]:
    """The config and model classes that are neither transformers' nor ours."""
    found = []
    for part in (raw, raw.get("text_config")):
        if not isinstance(part, dict) or not isinstance(part.get("auto_map"), dict):
            continue
        model_type = str(part.get("model_type"))
        for auto_class, reference in part["auto_map"].items():
            if _is_ours(str(reference), model_type) or not auto_class.startswith(("AutoConfig", "AutoModel")):
                continue
            phi3 = _PHI3_CLASS.fullmatch(str(reference)) if model_type == "phi3" else None
            found.append(NamedCode(str(reference), f"{phi3['module']}.py" if phi3 else None))
    return found


def _is_ours(reference: str, model_type: str) -> bool:
    """Whichever of our files held the class when the config was written."""
    file, _, name = reference.rpartition("--")[2].partition(".")
    classes = [ours.partition(".")[2] for ours in AUTO_MAPS.get(model_type, {}).values()]
    return file.startswith("modeling_qknorm") and name in classes


def is_makers_repository(repo: str | None) -> bool:
    return bool(repo and repo.startswith("microsoft/"))


def is_rewritten(code: str) -> bool:
    """Whether a file that is named as a copy of a stock class holds functions by someone other than its maker."""
    return bool(_FUNCTION.search(code)) and not _PHI3_NOTICE.search(code)
