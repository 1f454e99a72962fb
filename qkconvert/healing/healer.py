"""Healing from start to end, for `heal` and for `convert --heal`: train, merge, check, write."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator

from ..checkpoint.folder import Checkpoint
from ..engine.comparison import compare
from ..engine.decoder import Decoder
from ..options import Recipe, TextOptions
from ..output.card import write_card
from ..output.staging import Stage
from ..output.tokenizer import copy_tokenizer
from ..output.writer import ModelWriter
from ..progress import warn
from ..results.record import Checked, Healing, Report, write_record
from ..text.selection import Corpus, Selector
from ..text.windows import Packer, count_tokens
from .lessons import TOKENS_PER_PASS
from .loop import History, Trainer
from .merge import adapter_tensors, merged_layer, write_adapter
from .student import Head, load_trunk, training_dtype

_RATE_TIMES_WIDTH, _MAX_RATE = 1.2, 1e-2


@dataclass(frozen=True)
class Course:
    """The recipe as it applies to one model, and the text."""

    recipe: Recipe
    data: str | None
    corpus: Corpus
    generated_windows: int  # this many of the first windows are only prompts, for the model to continue

    @classmethod
    def plan(cls, model: Checkpoint, recipe: Recipe, data: str | None) -> "Course":
        config = model.config
        rate = recipe.learning_rate or min(_MAX_RATE, _RATE_TIMES_WIDTH / config.hidden_size)
        length = min(recipe.seq_len, config.max_position_embeddings)
        recipe = recipe.model_copy(update={"seq_len": length, "learning_rate": rate})
        selector = Selector(model.tokenizer, config, TextOptions(data=data, seq_len=length))
        corpus = selector.for_healing(recipe.tokens, recipe.seed)
        return cls(recipe, data, corpus, 0 if data else round(recipe.generated_share * len(corpus.windows)))

    def identity(self) -> list[Any]:
        return [self.recipe.model_dump(), self.corpus.used().digest]

    def scratch_bytes(self, model: Checkpoint) -> int:
        tokens = int((1 - self.recipe.attention_share) * self.recipe.tokens) + count_tokens(self.corpus.held_out)
        return model.config.hidden_size * (2 * tokens + 2 * 4 * min(tokens, TOKENS_PER_PASS))

    @staticmethod
    def memory_bytes(model: Checkpoint, device: torch.device) -> int:
        """The weights alone, so a floor."""
        parameters = sum(entry.nbytes // model.dtype.itemsize for entry in model.weights.entries.values())
        return parameters * training_dtype(device).itemsize


@dataclass(frozen=True)
class Healer:
    student: Checkpoint
    teacher: Checkpoint
    course: Course
    stage: Stage

    def train(self, accelerator: Accelerator) -> History:
        """All processes call this."""
        recipe, corpus, device = self.course.recipe, self.course.corpus, accelerator.device
        with torch.random.fork_rng(devices=[]):
            trunk = load_trunk(self.student, recipe, device)
        teacher = Decoder(self.teacher.config, self.teacher.weights, device)
        trainer = Trainer(accelerator, trunk, Head(self.student, device), teacher, recipe, self.stage.state)
        start = Packer(self.student.tokenizer, self.student.config.vocab_size).start
        prompts, kept = corpus.windows[: self.course.generated_windows], corpus.windows[self.course.generated_windows :]
        windows = trainer.lessons.generate(trainer.trunk, trainer.head, prompts, start, recipe.seed) + kept
        held_out = [window for window in corpus.held_out if not window.answers]
        with torch.enable_grad():
            history = trainer.train(windows, held_out)
        del trainer, trunk
        accelerator.free_memory()
        gc.collect()
        return history

    def write(
        self, history: History, earlier: Report | None, max_kl: float | None, device: torch.device, base: str | None
    ) -> Report:
        """One process calls this. `base` names the model that the adapter applies to, if that is kept."""
        adapter, kept_step = adapter_tensors(history.best), history.best_step
        before = self._measure(self.student, max_kl, device)
        after = self._measure(self._write_model(adapter), max_kl, device) if kept_step else before
        warnings = []
        if not after.kl < before.kl:  # judged from the saved files, since rounding can undo a small gain
            warnings.append("Healing didn't lower the held-out KL, so the weights are unchanged.")
            adapter, kept_step, after = self._neutral(adapter), 0, before
            self._write_model({})
        warnings += after.doubts()
        for warning in warnings:
            warn(warning)

        recipe = self.course.recipe
        healing = Healing(
            recipe=recipe,
            data=self.course.data,
            tokens=history.step * recipe.batch_windows * recipe.seq_len,
            kl_by_step=history.kl_by_step,
            kept_step=kept_step,
            kl_before=before.kl,
        )
        still_true = [w for w in earlier.warnings if w not in earlier.doubts()] if earlier else []
        report = Report(
            **dict(after),
            source=self.teacher.describe(),
            options=earlier.options if earlier else None,
            calibration=earlier.calibration if earlier else None,
            healing=[*(earlier.healing if earlier else []), healing],
            warnings=list(dict.fromkeys(still_true + warnings)),
        )
        write_adapter(self.stage.files, self.student, recipe, adapter, base)
        write_card(self.stage.files, report, self.student, self.student.raw_config)
        write_record(self.stage.files, report)
        ModelWriter(self.student, self.stage.files).write_config(self.student.raw_config)
        return report

    def _write_model(self, adapter: Mapping[str, torch.Tensor]) -> Checkpoint:
        """All but config.json, which makes the folder loadable and so comes last."""
        student, files = self.student, self.stage.files
        writer = ModelWriter(student, files)
        for layer in range(student.config.num_hidden_layers):
            writer.write_layer(layer, merged_layer(student, adapter, layer))
        writer.write_rest()
        copy_tokenizer(student.location, student.tokenizer, files, student.config, student.trust_remote_code)
        return student.with_weights_in(files)

    def _measure(self, model: Checkpoint, max_kl: float | None, device: torch.device) -> Checked:
        fidelity, layers, _ = compare(self.teacher, model, self.course.corpus.held_out, self.stage.state, device)
        return Checked(fidelity=fidelity, layers=layers, max_kl=max_kl)

    def _neutral(self, adapter: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        weights = self.student.weights
        return {name: weights.read(name).float() if name in weights else 0 * t for name, t in adapter.items()}
