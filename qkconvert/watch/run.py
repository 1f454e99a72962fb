"""One watched run, whichever loop drives it. Once it has started, no fault of ours stops its training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..errors import InputError, first_line
from ..launcher.journal import tell_launcher
from ..live.checks import Preprocessors
from ..live.replicas import Processes, all_processes
from ..logits import INITIAL_LOGIT, LARGE_LOGIT, MAX_CENTERED_LOGIT, MAX_LOGIT
from ..progress import say, warn
from . import traps
from .batches import RecentBatches
from .bias import HeldBiases
from .gains import gain_warnings
from .parts import is_first_process, is_sharded, setting, unwrapped
from .replay import ModelCall, Peak, measure
from .rescue import LiveRescue, rescue_figures, rescue_in_words
from .sharded import CheckpointRescue
from .trigger import Trigger

Figures = dict[str, float]


class WatchedRun:
    def __init__(self, model: nn.Module, optimizer: Any, every: int, history: Sequence[Mapping] = ()) -> None:
        traps.refuse_dropped_norms(model)
        self.model = model
        self._optimizer = optimizer
        self._every = every
        self._trigger = Trigger(every, history)
        self._warned: set[str] = set()
        self._held = HeldBiases(model)
        self._rescue: LiveRescue | CheckpointRescue | None = None
        self._processes, self._open = Processes(), ExitStack()
        self._unlogged: Figures = {}
        self._batches = RecentBatches(setting(model, "hidden_size") or 0)
        self._check_setup()

    def arm(self, preprocessors: Preprocessors | None, trainer_args: Any = None) -> None:
        """Every process must call this together. Get all ready to rescue the run, or say now why they can't."""
        try:
            self._processes = self._open.enter_context(all_processes())
            with self._processes.together():
                rescue = self._rescuer(preprocessors, trainer_args)
        except Exception as fault:
            self._warn_once(f"LogitWatch can't rescue this run, and will only watch it. {first_line(fault)}.")
            tell_launcher("not armed", first_line(fault))
        else:
            self._rescue = rescue

    def _rescuer(self, preprocessors: Preprocessors | None, trainer_args: Any) -> LiveRescue | CheckpointRescue:
        _refuse_mirrored(trainer_args)
        if not is_sharded(self.model):
            return LiveRescue(self.model, self._optimizer, preprocessors)
        if trainer_args:
            return CheckpointRescue(self.model, trainer_args, preprocessors)
        raise InputError("The model is sharded.", "If it diverges, run `qkconvert rescue` on its checkpoint.")

    def close(self) -> None:
        self._held.release()
        self._open.close()

    @contextmanager
    def surviving(self, task: str) -> Iterator[None]:
        """For a block with no collectives in it."""
        try:
            yield
        except Exception as fault:
            self._warn_of_fault(task, fault)

    # Watching.

    def wants_batch(self, step: int) -> bool:
        return self._rescue is not None or step % self._every == 0

    def remember(self, call: ModelCall | None) -> None:
        if call and self._rescue:
            with self.surviving("keep a batch"):
                self._batches.add(call)

    def note_start(self, call: ModelCall | None) -> None:
        """Every process must call this together, in a run's first step. A rescue needs growth over what it finds."""
        if not self._rescue or self._trigger.initial_peak is not None:
            return
        if peaks := self._measure(call):
            self._trigger.initial_peak = self._unlogged[INITIAL_LOGIT] = max(peak.centered for peak in peaks.values())
            if self._trigger.initial_peak > LARGE_LOGIT:
                self._warn_once(
                    f"The model comes with attention logits of {self._trigger.initial_peak:,.0f}, so the run is "
                    "rescued only if they double. To cap them now, convert it with --max-logit auto."
                )

    def after_step(self, step: int, call: ModelCall | None) -> Figures:
        """Every process must call this together."""
        self._held.reset()
        self.remember(call)
        if step <= 1:
            self.note_start(call)
        if step % self._every:
            return {}

        peaks = self._measure(call)
        if not peaks:
            return {}
        if not self._rescue:
            self._warn_if_exploded(step, peaks)

        figures = {
            MAX_LOGIT: max(peak.raw for peak in peaks.values()),
            MAX_CENTERED_LOGIT: max(peak.centered for peak in peaks.values()),
        }
        figures |= {f"{MAX_LOGIT}_layer_{layer}": peak.raw for layer, peak in peaks.items()}
        figures, self._unlogged = figures | self._unlogged, {}
        return figures

    def _measure(self, call: ModelCall | None) -> dict[int, Peak]:
        peaks, fault = measure(self.model, call)
        unseen = f"LogitWatch saw no attention in {type(unwrapped(self.model)).__name__}"
        if fault:
            self._warn_of_fault("measure the attention logits", fault)
        elif not peaks:
            self._warn_once(f"{unseen}, so logs nothing.")
        if peaks:
            tell_launcher("measured")
        else:
            tell_launcher("not measured", f"measuring failed ({first_line(fault)})" if fault else unseen)
        return peaks

    def optimizer_names(self) -> list[str] | None:
        """Of its parameters in order, for a later `rescue`: its saved state only numbers them. Shards have names."""
        names = {parameter: name for name, parameter in unwrapped(self.model).named_parameters()}
        held = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        return [names[parameter] for parameter in held] if names.keys() >= set(held) else None

    def _warn_if_exploded(self, step: int, peaks: dict[int, Peak]) -> None:
        layer = max(peaks, key=lambda layer: peaks[layer].centered)
        if peaks[layer].centered > LARGE_LOGIT:
            self._warn_once(
                f"Attention logits have exploded: at step {step}, layer {layer} reaches {peaks[layer].raw:,.0f}. "
                "To carry on with them capped, rescue the run: qkconvert rescue RUN --out NEW_RUN",
                topic="exploded",
            )

    def _check_setup(self) -> None:
        optimizers = self._optimizer if isinstance(self._optimizer, list | tuple) else [self._optimizer]
        with self.surviving("check the set-up"):
            for warning in gain_warnings(self.model, optimizers) + traps.unwrapped_layers_warning(self.model):
                self._warn_once(warning)

    # Rescuing.

    @property
    def rescues_through_checkpoint(self) -> bool:
        return isinstance(self._rescue, CheckpointRescue)

    def needs_rescue(self, step: int, figures: Figures) -> bool:
        return bool(self._rescue and figures) and self._trigger.is_due(step, figures, self.model)

    def rescue(self, step: int) -> Figures:
        """Every process must call this together. Return what to log, which is nothing if the run is unchanged."""
        assert self._rescue is not None
        config = unwrapped(self.model).config
        if is_first_process():
            say(f"Attention logits have exploded at step {step}. Rescuing the run.")
        try:
            report = self._rescue.run(self._batches, self._processes, step)
        except Exception as fault:
            if unwrapped(self.model).config is not config:  # it was installed, so the run is not as it was
                raise
            return self._give_up(step, f"{first_line(fault)}.")
        if report.failures():
            return self._give_up(step, " ".join(report.failures()))

        self._trigger.note_success()
        self._held.release()
        self._held = HeldBiases(self.model)
        figures = rescue_figures(report)
        if is_first_process():
            say(rescue_in_words(step, figures))
        return figures

    def _give_up(self, step: int, cause: str) -> Figures:
        self._trigger.note_failure(step)
        later = f"It will be tried again from step {self._trigger.next_try}."
        self._warn_once(f"The rescue at step {step} failed, so the run goes on unchanged. {cause} {later}")
        return {}

    # Warnings.

    def _warn_of_fault(self, task: str, fault: Exception) -> None:
        """In whichever process met it."""
        if task not in self._warned:
            warn(f"LogitWatch failed to {task}, and training goes on. {type(fault).__name__}: {first_line(fault)}.")
        self._warned.add(task)

    def _warn_once(self, text: str, topic: str | None = None) -> None:
        topic = topic or text
        if topic not in self._warned and is_first_process():
            warn(text)
        self._warned.add(topic)


def _refuse_mirrored(trainer_args: Any) -> None:
    """TRL can copy the weights into a second model as it trains, which would have no place for the norms."""
    for option in ("use_vllm", "sync_ref_model"):
        if getattr(trainer_args, option, False):
            raise InputError(f"With {option}, the weights are copied to another model.", "Convert before training.")
