"""What a model returns: the ending of its class's name says which."""

from dataclasses import dataclass
from typing import Any, Literal

import transformers

from .family import NoTargetError

Readout = Literal["tokens", "scores", "states"]


@dataclass(frozen=True)
class Task:
    auto_class: str
    readout: Readout
    pipeline: str  # the hub's tag

    def classes(self) -> Any:
        """The model classes for this task, by config class."""
        return getattr(transformers, self.auto_class)._model_mapping


LANGUAGE_MODEL = Task("AutoModelForCausalLM", "tokens", "text-generation")
VISION_LANGUAGE_MODEL = Task("AutoModelForImageTextToText", "tokens", "image-text-to-text")
EMBEDDER = Task("AutoModel", "states", "feature-extraction")
SCORE_HEAD = "score.weight"  # a classifier's
_BY_ENDING = {
    "ForCausalLM": LANGUAGE_MODEL,
    "LMHeadModel": LANGUAGE_MODEL,
    "ForConditionalGeneration": VISION_LANGUAGE_MODEL,
    "ForSequenceClassification": Task("AutoModelForSequenceClassification", "scores", "text-classification"),
    "ForTokenClassification": Task("AutoModelForTokenClassification", "scores", "token-classification"),
}


def task_of(config: transformers.PreTrainedConfig) -> Task:
    if not config.architectures:
        return LANGUAGE_MODEL if config.get_text_config() is config else VISION_LANGUAGE_MODEL
    name = str(config.architectures[0]).removeprefix("FSDP")  # FSDP 2 renames the class that it shards
    for ending, task in _BY_ENDING.items():
        if ending in name:
            return task
    if name.endswith("Model") and "For" not in name and (hasattr(transformers, name) or name.startswith("QKNorm")):
        return EMBEDDER
    raise NoTargetError(f"its class, {name:.80}, is not a stock language model, classifier or embedder")
