"""The recipe as it applies to one model, and the text. Saved, it lets a run end as it began under any later release."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..checkpoint.folder import Checkpoint, Name
from ..errors import InputError
from ..files import replacing
from ..images.selection import selector_for
from ..options import DataDtype, Recipe, TextOptions
from ..output.job import RECIPE_KEYS
from ..text.selection import Corpus
from ..text.windows import Window, count_tokens
from .student import training_dtype
from .teacher_cache import TOKENS_PER_PASS

_RATE_TIMES_WIDTH, _MAX_RATE = {"muon": 2.4, "adam": 1.2}, {"muon": 0.04, "adam": 0.01}
_MOST_STEPS = 10**6
_FILE = "course.safetensors"


@dataclass(frozen=True)
class HealingPlan:
    recipe: Recipe
    stated: dict[str, Any]  # what the user set of it
    asked: dict[str, Any]
    corpus: Corpus  # this release's, whose held-out text judges the result
    windows: list[Window]
    generated_windows: int  # this many of the first windows are only prompts, for the model to continue
    evaluated: list[Window]  # held out, to choose the best step by

    @classmethod
    def plan(
        cls,
        source: Checkpoint,
        recipe: Recipe,
        name: Name | None,
        data: str | None,
        tokens: int | None = None,
        data_dtype: DataDtype | None = None,
    ) -> "HealingPlan":
        """`name` and `tokens` are the flags that gave the recipe."""
        architecture, config = source.architecture, source.architecture.text
        if architecture.task.readout != "tokens":
            cause = f"Healing matches next-token predictions, which a {architecture.class_name} doesn't make."
            raise InputError(cause, "Use the converted model as it is, or fine-tune it on its own task.")
        if architecture.has_qk_norm:
            cause = f"{source.name} had its norms already, and cooling leaves no error to heal."
            raise InputError(cause, "Use the cooled model as it is.")
        if recipe.tokens > _MOST_STEPS * recipe.batch_windows * recipe.seq_len:
            cause = f"{recipe.tokens:,} tokens would take more than the limit of {_MOST_STEPS:,} steps."
            raise InputError(cause, "Lower --tokens, or raise the recipe's batch_windows.")
        kind, stated = recipe.optimizer, recipe.stated()
        rate = recipe.learning_rate or min(_MAX_RATE[kind], _RATE_TIMES_WIDTH[kind] / config.hidden_size)
        length = min(recipe.seq_len, config.max_position_embeddings)
        recipe = recipe.model_copy(update={"seq_len": length, "learning_rate": rate})
        text = TextOptions(data=data, data_dtype=data_dtype)
        corpus = selector_for(source, text).for_healing(recipe.tokens, length, recipe.seed)
        asked = {
            "recipe": name and Path(name).name,
            RECIPE_KEYS: recipe.model_dump(include=set(stated)),
            "data": data,
            "tokens": tokens,
        }
        generated = 0 if data else round(recipe.generated_share * len(corpus.windows))
        evaluated = [window for window in corpus.held_out if not window.answers and window.origin != "pictures"]
        return cls(recipe, stated, asked, corpus, corpus.windows, generated, evaluated)

    @property
    def data(self) -> str | None:
        return self.asked["data"]

    @property
    def resolved(self) -> dict[str, Any]:
        return {"recipe": self.recipe.model_dump(), "healing text": self.corpus.used().digest}

    def save(self, folder: Path) -> None:
        ids = {f"evaluated {number}": window.ids.clone() for number, window in enumerate(self.evaluated)}
        ids["windows"] = torch.stack([window.ids for window in self.windows])
        notes = {"recipe": self.recipe.model_dump_json(), "generated_windows": str(self.generated_windows)}
        with replacing(folder / _FILE) as scratch:
            save_file(ids, scratch, notes)

    def as_saved(self, folder: Path) -> "HealingPlan":
        """The plan that the run in `folder` began with, if it has begun."""
        if not (folder / _FILE).exists():
            return self
        with safe_open(folder / _FILE, "pt", backend="pread") as file:
            notes, evaluated = file.metadata(), range(len(file.offset_keys()) - 1)
            return replace(
                self,
                recipe=Recipe.as_run(json.loads(notes["recipe"])),
                windows=[Window(ids, "saved") for ids in file.get_tensor("windows")],
                generated_windows=int(notes["generated_windows"]),
                evaluated=[Window(file.get_tensor(f"evaluated {number}"), "saved") for number in evaluated],
            )

    def scratch_bytes(self, model: Checkpoint, processes: int = 1) -> int:
        """The teacher cache in fp16, and each process's pass of the teacher in fp32."""
        tokens = int((1 - self.recipe.attention_share) * self.recipe.tokens) + count_tokens(self.evaluated)
        return model.architecture.text.hidden_size * (2 * tokens + 4 * min(tokens, processes * TOKENS_PER_PASS))

    @staticmethod
    def memory_bytes(model: Checkpoint, device: torch.device) -> int:
        """The weights alone, so a floor."""
        return model.weights.nbytes // model.dtype.itemsize * training_dtype(device).itemsize
