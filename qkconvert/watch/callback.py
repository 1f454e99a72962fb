"""LogitWatch: see a run's attention logits grow before its loss shows it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from ..errors import InputError
from ..progress import warn
from . import traps
from .bias import HeldBiases
from .parts import is_first_process, unwrapped
from .replay import Call, Peak, layer_peaks
from .trainer import NextCall, Training, calling_training, log

EXPLODED_LOGIT = 100  # of the centred peak
MAX_LOGIT = "attention/max_logit"


class LogitWatch(TrainerCallback, ExportableState):
    """Log each layer's peak attention logit every so many optimizer steps, and warn once if they explode.

    On a converted model, it also catches what a script written for the source gets wrong.

        trainer.add_callback(LogitWatch(every=50))

    Or, in a loop of your own:

        watch = LogitWatch(every=50).start(model, optimizer)
        for step, batch in enumerate(batches, start=1):
            ...
            optimizer.step()
            figures = watch.step(step, batch)
    """

    def __init__(self, every: int = 50) -> None:
        if type(every) is not int or every < 1:
            raise InputError(f"every is {every!r}.", "Pass a whole number of optimizer steps, 1 or more.")
        self.every = every
        self._model: nn.Module | None = None
        self._held: HeldBiases | None = None
        self._trainer: Any = None
        self._next: NextCall | None = None
        self._warned: set[str] = set()

    def start(self, model: nn.Module, optimizer: Optimizer) -> "LogitWatch":
        """Check the set-up. Call it on every process, once the model is wrapped and any checkpoint is loaded."""
        self._stop()
        traps.refuse_dropped_norms(model)
        for warning in traps.decayed_gains_warning(model, optimizer) + traps.unwrapped_layers_warning(model):
            self._warn_once(warning, warning)
        self._model, self._held = model, HeldBiases(model)
        return self

    def step(self, step: int, batch: Mapping[str, Any] | Tensor) -> dict[str, float]:
        """Call it on every process after each optimizer step, with the model's inputs. Most steps give no figures."""
        if self._model is None:
            raise InputError("LogitWatch has no model yet.", "Call start(model, optimizer) before the loop.")
        call = Call(self._model, (batch,), {}) if isinstance(batch, Tensor) else Call(self._model, (), batch)
        return self._after_step(step, call)

    def _after_step(self, step: int, call: Call | None) -> dict[str, float]:
        if self._held:
            self._held.reset()
        if step % self.every or self._model is None:
            return {}
        peaks = layer_peaks(call) if call else {}
        if not peaks:
            name = type(unwrapped(self._model)).__name__
            self._warn_once("blind", f"LogitWatch saw no attention in {name} at step {step}, so it logs nothing.")
            return {}
        self._judge(step, peaks)
        return {
            MAX_LOGIT: max(peak.raw for peak in peaks.values()),
            "attention/max_centred_logit": max(peak.centred for peak in peaks.values()),
            **{f"{MAX_LOGIT}_layer_{layer}": peak.raw for layer, peak in peaks.items()},
        }

    def _judge(self, step: int, peaks: dict[int, Peak]) -> None:
        layer = max(peaks, key=lambda layer: peaks[layer].centred)
        if peaks[layer].centred > EXPLODED_LOGIT:
            self._warn_once(
                "runaway",
                f"Attention logits have exploded: at step {step}, layer {layer} reaches {peaks[layer].raw:,.0f}. "
                "To carry on with them capped, rescue your last checkpoint: "
                "qkconvert CHECKPOINT --out DIR --max-logit auto",
            )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned and is_first_process():
            warn(text)
        self._warned.add(topic)

    def _stop(self) -> None:
        self._caught_call()
        if self._held:
            self._held.release()
        self._model = self._held = self._trainer = None

    # The Trainer's events.

    def state(self) -> dict[str, Any]:
        """The Trainer first asks for this before FSDP or the optimizer can fail with a less helpful message."""
        training = calling_training()
        if training and training.trainer is not self._trainer:
            _check(training)
        return {"args": {"every": self.every}, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (training := calling_training()):
            raise InputError("LogitWatch's events are for transformers' Trainer.", "Use start and step instead.")
        _check(training)
        self.start(training.trainer.model_wrapped, training.trainer.optimizer)
        self._trainer = training.trainer
        state.stateful_callbacks.setdefault(type(self).__name__, {})  # or a run that began without us fails to save

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._caught_call()
        if self._model is not None and (state.global_step + 1) % self.every == 0:
            self._next = NextCall(self._model)

    on_substep_end = on_step_begin  # the step's last batch is the one whose repeat leaves dynamic RoPE as it is

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if figures := self._after_step(state.global_step, self._caught_call()):
            log(self._trainer, figures, headline=MAX_LOGIT)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _caught_call(self) -> Call | None:
        catcher, self._next = self._next, None
        if catcher is None:
            return None
        catcher.cancel()
        return catcher.call


def _check(training: Training) -> None:
    model = training.trainer.model
    traps.refuse_dropped_norms(model)
    traps.refuse_stale_fsdp_policy(model, getattr(training.trainer.accelerator.state, "fsdp_plugin", None))
    if training.resumed_from:
        traps.refuse_mismatched_checkpoint(model, training.resumed_from)
