"""Healing from start to end, for `heal` and for `convert --heal`: train, merge, check, write."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from accelerate import Accelerator

from ..checkpoint.checkpoint import Checkpoint
from ..data.windows import Packer, digest
from ..engine.comparison import compare
from ..options import TextOptions
from ..output.manifest import MODEL_ALONE
from ..output.staging import Stage
from ..output.tokenizer import copy_tokenizer
from ..output.writer import copy_model, write_description, write_weights
from ..progress import warn
from ..results.record import Checked, Healing, Report
from ..results.resumption import Resumption
from ..resume.run import copy_state
from .inherited import check_inherited, inherited_plan
from .launch import tracking
from .loop import History, Trainer
from .merge import adapter_tensors, with_adapter, write_adapter
from .plan import HealingPlan
from .student import Head, load_decoder
from .teacher import Teacher

_LONG_RANGE_NOISE = 2  # that figure rests on few tokens


@dataclass
class Healer:
    student: Checkpoint
    teacher: Checkpoint
    healing_plan: HealingPlan
    stage: Stage
    resumption: Resumption | None  # of any training state that lies beside the student's weights

    def train(self, accelerator: Accelerator) -> History:
        """Train, or carry on from the stage's saved state. All processes call this."""
        stage, device = self.stage, accelerator.device
        is_inherited = stage.is_inherited
        if is_inherited:
            self.healing_plan = inherited_plan(self.healing_plan, self.teacher, stage)
        else:
            self.healing_plan = self.healing_plan.as_saved(stage.state)
        plan = self.healing_plan

        decoder = load_decoder(self.student, plan.recipe, device)
        teacher = Teacher(self.teacher, self.student, device, plan.corpus.images)
        trainer = Trainer(accelerator, decoder, Head(self.student, device), teacher, plan.recipe, stage.state)
        if is_inherited:
            check_inherited(trainer, teacher, plan, stage)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            plan.save(stage.state)
            stage.claim()

        start = Packer(self.student.tokenizer, self.student.architecture.text.vocab_size).start
        prompts = plan.windows[: plan.generated_windows]
        generated = trainer.teacher_cache.generate(trainer.decoder, trainer.head, prompts, start, plan.recipe.seed)
        windows = generated + plan.windows[plan.generated_windows :]
        with tracking(accelerator, plan.recipe), torch.enable_grad():
            history = trainer.train(windows, plan.evaluated)
        del trainer, decoder
        accelerator.free_memory()
        gc.collect()
        return history

    def write(self, history: History, options: TextOptions, device: torch.device, base: str | None) -> Report:
        """Write the healed model, in one process. `base` names the model that the adapter applies to, if it is kept."""
        adapter = adapter_tensors(history.best, self.student.architecture)
        kept_step = history.best_step
        before = self._measure(self.student, options, device)
        after = self._measure(self._write_model(adapter), options, device) if kept_step else before
        warnings = []
        if not _is_better(after, before):  # judged from the saved files, since rounding can undo a small gain
            warnings.append(
                "Healing didn't lower the held-out KL, or raised it at long range, so the weights are unchanged."
            )
            adapter, kept_step, after = self._neutral(adapter), 0, before
            self._write_model({})
        for warning in warnings:
            warn(warning)

        recipe = self.healing_plan.recipe
        healing = Healing(
            recipe=recipe,
            data=self.healing_plan.text.data,
            digest=digest(self.healing_plan.windows),
            tokens=history.step * recipe.batch_windows * recipe.seq_len,
            kl_by_step=history.kl_by_step,
            kept_step=kept_step,
            kl_before=before.fidelity.error,
        )
        earlier = self.student.record()
        still_true = earlier.lasting_warnings() if earlier else []
        report = Report(
            **dict(after),
            fit_version=earlier.fit_version if earlier else None,
            source=self.teacher.describe(),
            options=earlier.options if earlier else None,
            calibration=earlier.calibration if earlier else None,
            choices=earlier.choices if earlier else [],
            added_bias=earlier.added_bias if earlier else None,
            healing=[*(earlier.healing if earlier else []), healing],
            resume=self.resumption,
            warnings=list(dict.fromkeys(still_true + warnings)),
        )
        write_adapter(self.stage.files, self.student, recipe, adapter, base)
        self.teacher.check_unchanged()
        write_description(self.stage.files, self.student, self.student.raw_config, report)
        if self.resumption and self.resumption.resumes:
            copy_model(self.stage.files, self.stage.files / MODEL_ALONE)
            copy_state(self.student, self.stage.files)
        self.student.check_unchanged()
        return report

    def _write_model(self, adapter: Mapping[str, torch.Tensor]) -> Checkpoint:
        """Write the weights and the tokenizer, and return them as a checkpoint."""
        student, files = self.student, self.stage.files
        write_weights(files, student, with_adapter(student.tensors, adapter))
        copy_tokenizer(student.location, student.tokenizer, files, student.config, student.trust_remote_code)
        return student.with_weights_in(files)

    def _measure(self, model: Checkpoint, options: TextOptions, device: torch.device) -> Checked:
        return compare(self.teacher, model, self.healing_plan.corpus.held_out, options, self.stage.state, device)[0]

    def _neutral(self, adapter: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """An adapter that changes nothing: the input's own gains, and LoRA of zeros."""
        weights = self.student.weights
        return {name: weights[name].load().float() if name in weights else 0 * t for name, t in adapter.items()}


def _is_better(after: Checked, before: Checked) -> bool:
    """Whether KL fell, with no part of the check broken for it, and at no great cost over the whole context."""
    newly_fails = bool(after.failures()) and not before.failures()
    is_spoiled = after.fidelity.worst_error > _LONG_RANGE_NOISE * before.fidelity.worst_error
    return after.fidelity.error < before.fidelity.error and not (newly_fails or is_spoiled)
