"""LogitWatch: see a run's attention logits grow before its loss shows it, and rescue the run when they explode."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from ..errors import InputError
from ..launcher.journal import tell_launcher
from ..live.checks import Preprocessors
from ..options import DEFAULT_EVERY, EXIT_RESTART
from ..progress import say
from ..resume.names_file import RECORDED_NAMES
from . import traps
from .checkpoints import EarlierCheckpoints, forget_best
from .parts import is_converted, is_first_process, is_on_one_node, is_true_anywhere
from .replacement import WORK
from .replay import ModelCall, NextCall
from .restart import follow_rescue, load_skipped_optimizer
from .run import Figures, WatchedRun
from .sharded import config_to_save, finish_stopped_rescue
from .trainer import Training, calling_training, log


class LogitWatch(TrainerCallback, ExportableState):
    """Log each layer's peak attention logit every so many optimizer steps, and warn once if they explode.

    With `rescue=True` it then cools the model and gives it QK-norm, and training goes on. On a converted model, it
    also catches what a script written for the source gets wrong.

        trainer.add_callback(LogitWatch(rescue=True))

    Or, in a loop of your own:

        watch = LogitWatch(rescue=True).start(model, optimizer, tokenizer)
        for step, batch in enumerate(batches, start=1):
            ...
            optimizer.step()
            figures = watch.step(step, batch)
    """

    def __init__(self, every: int = DEFAULT_EVERY, rescue: bool = False) -> None:
        if type(every) is not int or every < 1:
            raise InputError(f"every is {every!r}.", "Pass a whole number of optimizer steps, 1 or more.")
        if type(rescue) is not bool:
            raise InputError(f"rescue is {rescue!r}.", "Pass True or False.")
        self.every = every
        self.rescue = rescue
        self._run: WatchedRun | None = None
        self._trainer: Any = None
        self._next: NextCall | None = None
        self._earlier: EarlierCheckpoints | None = None
        self._rescues_on_save = False

    def start(self, model: nn.Module, optimizer: Any, tokenizer: Any = None) -> "LogitWatch":
        """Check the set-up. Call it on every process, once the model is wrapped and any checkpoint is loaded.

        `optimizer` may be a list of them. With a `tokenizer`, a rescue is also fitted and checked on general text.
        """
        self._stop()
        self._run = WatchedRun(model, optimizer, self.every)
        if self.rescue:
            self._run.arm(None if tokenizer is None else Preprocessors.of(tokenizer))
        return self

    def step(self, step: int, batch: Mapping[str, Any] | Tensor) -> Figures:
        """Call it on every process after each optimizer step, with the model's inputs. Most steps give no figures."""
        if self._run is None:
            raise InputError("LogitWatch has no model yet.", "ModelCall start(model, optimizer) before the loop.")
        model = self._run.model
        call = ModelCall(model, (batch,), {}) if isinstance(batch, Tensor) else ModelCall(model, (), batch)
        figures = self._run.after_step(step, call)
        if self._run.needs_rescue(step, figures):
            figures |= self._run.rescue(step)
        return figures

    def _stop(self) -> None:
        self._caught_call()
        if self._run:
            self._run.close()
        if self._earlier:
            self._earlier.release()
        self._run = self._trainer = self._earlier = None
        self._rescues_on_save = False

    # The Trainer's events.

    def state(self) -> dict[str, Any]:
        """The Trainer first asks for this before it wraps the model or builds the optimizer. No event is as early."""
        training = calling_training()
        if training and training.trainer is not self._trainer:
            if self.rescue and _has_stopped_rescue(training.trainer):
                finish_stopped_rescue(training.trainer.args, training.resumed_from)
            if self.rescue and training.resumed_from:
                follow_rescue(training.trainer, training.resumed_from)
            _refuse_traps(training)
        names = self._run.optimizer_names() if self._run else None
        return {"args": {"every": self.every, "rescue": self.rescue}, "attributes": {}, RECORDED_NAMES: names}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        training = calling_training()
        if training is None:
            raise InputError("LogitWatch's events are for transformers' Trainer.", "Use start and step instead.")
        _refuse_traps(training)  # `state` passes over a Trainer that was interrupted and now trains again
        self._stop()
        self._trainer = training.trainer
        if training.resumed_from:
            load_skipped_optimizer(self._trainer, training.resumed_from)
        self._earlier = EarlierCheckpoints(args)
        self._earlier.spare(state)
        self._run = WatchedRun(self._trainer.model_wrapped, kwargs["optimizer"], self.every, state.log_history)
        if self.rescue:
            self._run.arm(_preprocessors(kwargs["processing_class"], self._trainer.data_collator), args)
        state.stateful_callbacks.setdefault(type(self).__name__, {})  # or a run that began without us fails to save

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._caught_call()
        if self._run and self._run.wants_batch(state.global_step + 1):
            self._next = NextCall(self._run.model)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The step's last batch is the one to repeat, since that leaves dynamic RoPE as it is."""
        if self._run:
            self._run.remember(self._caught_call())
        self.on_step_begin(args, state, control)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The weights are still those that the model came with. A sharded one can't run until the step is over."""
        if self._run and self._next and state.global_step == 0 and not self._run.rescues_through_checkpoint:
            self._run.note_start(self._next.call)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is None or self._earlier is None:
            return
        figures = self._run.after_step(state.global_step, self._caught_call())
        self._log(figures)
        if control.should_training_stop or not self._run.needs_rescue(state.global_step, figures):
            return
        if self._run.rescues_through_checkpoint:
            self._earlier.hold()  # or this save would delete what the rescue is to keep
            control.should_save = self._rescues_on_save = True
        elif rescued := self._run.rescue(state.global_step):
            self._note_rescue(state, rescued)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is None or self._earlier is None:
            return
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if (
            args.should_save
            and is_converted(self._run.model)
            and self._run.rescues_through_checkpoint
            and not (checkpoint / "config.json").exists()
        ):
            config_to_save(self._run.model).save_pretrained(checkpoint)  # a restart needs it, and FSDP saves none
        tell_launcher("saved", str(checkpoint.resolve()))
        is_due, self._rescues_on_save = self._rescues_on_save, False
        if is_due and (rescued := self._run.rescue(state.global_step)):
            self._note_rescue(state, rescued)
            self._stop_for_restart(checkpoint)
        with self._run.surviving("set the earlier checkpoints aside"):
            self._earlier.after_save()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _caught_call(self) -> ModelCall | None:
        catcher, self._next = self._next, None
        return catcher.take() if catcher else None

    def _log(self, figures: Figures) -> None:
        if self._run and figures:
            with self._run.surviving("log its figures"):
                log(self._trainer, figures)

    def _note_rescue(self, state: Any, figures: Figures) -> None:
        self._log(figures)
        if self._earlier:
            self._earlier.spare(state, state.best_model_checkpoint)
        forget_best(state)

    def _stop_for_restart(self, checkpoint: Path) -> NoReturn:
        """If `train` returned, the script would go on to save the exploded model as its result."""
        if is_first_process():
            say(f"Stopping with exit code {EXIT_RESTART}, to be started again from {checkpoint}")
        tell_launcher("stopped on one node" if is_on_one_node() else "stopped on several nodes")
        self._stop()
        raise SystemExit(EXIT_RESTART)


def _has_stopped_rescue(trainer: Any) -> bool:
    """Every process must call this together."""
    return is_true_anywhere(Path(trainer.args.output_dir, WORK).exists(), trainer.args.device)


def _preprocessors(processing_class: Any, collator: Any) -> Preprocessors | None:
    for given in (processing_class, getattr(collator, "tokenizer", None)):
        with suppress(InputError):
            return Preprocessors.of(given)
    return None


def _refuse_traps(training: Training) -> None:
    model = training.trainer.model
    traps.refuse_dropped_norms(model)
    traps.refuse_stale_fsdp_policy(model, getattr(training.trainer.accelerator.state, "fsdp_plugin", None))
    if training.resumed_from:
        traps.refuse_mismatched_checkpoint(model, training.resumed_from)
        traps.refuse_rescued_reference(getattr(training.trainer, "ref_model", None))
