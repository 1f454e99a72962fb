"""The recipe as it applies to one model, and the text. Saved, it lets a run end as it began under any later release."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..checkpoint.checkpoint import Checkpoint, Name
from ..compat import open_safetensors
from ..data.images import selector_for
from ..data.selection import Corpus
from ..data.windows import Window, count_tokens
from ..errors import InputError
from ..families.architecture import Architecture
from ..files import replacing
from ..lazy import total_bytes
from ..options import Recipe, TextOptions
from ..output.job_record import RECIPE_KEYS
from ..results.plan import PlannedHealing
from .schedule import step_count
from .student import training_dtype
from .teacher_cache import TOKENS_PER_PASS

# The learning rate of a recipe that states none. Like every default of format 1, these never move.
_RATE_TIMES_WIDTH = {"muon": 2.4, "adam": 1.2}
_MAX_RATE = {"muon": 0.04, "adam": 0.01}
_MOST_STEPS = 10**6
_FILE = "course.safetensors"


@dataclass(frozen=True)
class HealingPlan:
    recipe: Recipe
    stated: dict[str, Any]  # the keys of it that the user set
    asked: dict[str, Any]  # for the staged job
    text: TextOptions
    corpus: Corpus  # this release's, whose held-out text judges the result
    windows: list[Window]
    generated_windows: int  # this many of the first windows are only prompts, for the model to continue
    evaluated: list[Window]  # held out, to choose the best step by

    @classmethod
    def plan(
        cls, source: Checkpoint, recipe: Recipe, name: Name | None, options: TextOptions, tokens: int | None = None
    ) -> "HealingPlan":
        """The plan for one model. `name` and `tokens` are the flags that gave the recipe. `options` has the data."""
        _refuse_unhealable(source)
        stated = recipe.stated()
        recipe = _for_model(recipe, source.architecture)
        if step_count(recipe) > _MOST_STEPS:
            cause = f"{recipe.tokens:,} tokens would take more than the limit of {_MOST_STEPS:,} steps."
            raise InputError(cause, "Lower --tokens, or raise the recipe's batch_windows.")

        text = TextOptions(data=options.data, data_dtype=options.data_dtype)
        corpus = selector_for(source, text).for_healing(recipe.tokens, recipe.seq_len, recipe.seed)
        asked = {
            "recipe": name and Path(name).name,
            RECIPE_KEYS: recipe.model_dump(include=set(stated)),
            "data": text.data,
            "data_dtype": text.data_dtype,
            "tokens": tokens,
        }
        generated = 0 if text.data else round(recipe.generated_share * len(corpus.windows))
        evaluated = [window for window in corpus.held_out if not window.answers and window.origin != "pictures"]
        return cls(recipe, stated, asked, text, corpus, corpus.windows, generated, evaluated)

    @property
    def resolved(self) -> dict[str, Any]:
        return {"recipe": self.recipe.model_dump(), "healing text": self.corpus.used().digest}

    @property
    def training(self) -> PlannedHealing:
        return PlannedHealing(recipe=self.recipe, steps=step_count(self.recipe))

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
        with open_safetensors(folder / _FILE) as file:
            notes = file.metadata()
            evaluated = range(len(file.keys()) - 1)
            return replace(
                self,
                recipe=Recipe.as_run(json.loads(notes["recipe"])),
                windows=[Window(ids, "saved") for ids in file.get_tensor("windows")],
                generated_windows=int(notes["generated_windows"]),
                evaluated=[Window(file.get_tensor(f"evaluated {number}"), "saved") for number in evaluated],
            )

    def scratch_bytes(self, model: Checkpoint, processes: int = 1) -> int:
        """The disk for the teacher cache in fp16, and for each process's pass of the teacher in fp32."""
        tokens = int((1 - self.recipe.attention_share) * self.recipe.tokens) + count_tokens(self.evaluated)
        return model.architecture.text.hidden_size * (2 * tokens + 4 * min(tokens, processes * TOKENS_PER_PASS))

    @staticmethod
    def memory_bytes(model: Checkpoint, device: torch.device) -> int:
        """The least memory that healing needs, which is that of the weights alone."""
        return total_bytes(model.weights) // model.dtype.itemsize * training_dtype(device).itemsize


def _refuse_unhealable(source: Checkpoint) -> None:
    architecture = source.architecture
    if architecture.task.readout != "tokens":
        cause = f"Healing matches next-token predictions, which a {architecture.class_name} doesn't make."
        raise InputError(cause, "Use the converted model as it is, or fine-tune it on its own task.")
    if architecture.has_qk_norm:
        cause = f"{source.name} had its norms already, and cooling leaves no error to heal."
        raise InputError(cause, "Use the cooled model as it is.")


def _for_model(recipe: Recipe, architecture: Architecture) -> Recipe:
    """The recipe with a learning rate, and with windows that fit the model's context."""
    config, optimizer = architecture.text, recipe.optimizer
    by_width = min(_MAX_RATE[optimizer], _RATE_TIMES_WIDTH[optimizer] / config.hidden_size)
    length = min(recipe.seq_len, config.max_position_embeddings)
    return recipe.model_copy(update={"seq_len": length, "learning_rate": recipe.learning_rate or by_width})
