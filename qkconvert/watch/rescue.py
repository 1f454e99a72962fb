"""Cool and convert a run's model between two steps, in memory."""

from functools import partial
from typing import Any

from torch import nn

from ..errors import InputError
from ..families.vision_language import takes_images
from ..live.checks import Preprocessors, check_patchable, refuse_adapted
from ..live.internals import rebuild_reducer
from ..live.optimizers import LiveOptimizer
from ..live.replicas import Processes, ddp_wrappers
from ..live.swapping import UNUSED_OUTPUT_BIAS
from ..logits import RESCUE_CEILING
from ..options import FitOptions
from ..results.record import Report, short
from ..verbs.patch import convert_live
from .batches import RecentBatches
from .bias import biases_of
from .parts import decoder, setting, unwrapped

OPTIONS = FitOptions(max_logit="auto")


class LiveRescue:
    """For one process, or for replicas that each hold the whole model. Building one checks that it can be done."""

    def __init__(self, model: nn.Module, optimizer: Any, preprocessors: Preprocessors | None) -> None:
        refuse_adapted(model)
        self._model = unwrapped(model)
        self._optimizer = optimizer
        self._preprocessors = preprocessors

        architecture = check_patchable(self._model, may_have_norms=True)
        if takes_images(architecture.config.model_type) and preprocessors is None:
            raise InputError("A vision-language model is fitted on images too.", "Give the run its processor.")
        LiveOptimizer(optimizer, self._model)
        self._wrappers = ddp_wrappers(self._model)

    def run(self, batches: RecentBatches, processes: Processes, step: int) -> Report:
        """Every process must call this together. The model has changed only if the report has no failures."""
        model = self._model
        with processes.together():
            architecture = check_patchable(model, may_have_norms=True)
        choose_text = partial(batches.corpus, architecture, OPTIONS, self._preprocessors)
        lacked_biases = not biases_of(model, "o_proj")
        tokenizer = self._preprocessors and self._preprocessors.tokenizer
        report = convert_live(model, architecture, OPTIONS, choose_text, tokenizer, self._optimizer, processes)
        if report.failures():
            return report

        with processes.together():
            if lacked_biases and setting(model, UNUSED_OUTPUT_BIAS):
                self._unfreeze_output_biases()
        for wrapper in self._wrappers:
            rebuild_reducer(wrapper)
        return report

    def _unfreeze_output_biases(self) -> None:
        """As they will be after a restart, so that the run is the same with one or without. They are held at zero."""
        for layer in decoder(self._model).layers:
            projection = layer.self_attn.o_proj
            projection.bias.requires_grad_(projection.weight.requires_grad)


def rescue_figures(report: Report) -> dict[str, float]:
    """What a rescue logs."""
    figures = {
        RESCUE_CEILING: report.ceiling,
        "rescue/max_logit_before": max(layer.source_peak for layer in report.layers),
        "rescue/loss_before": report.fidelity.loss_before,
        "rescue/loss_after": report.fidelity.loss_after,
        "rescue/kl": report.kl,
    }
    if report.cooling:  # then the layers' own figures are the cooled source's
        figures["rescue/max_logit_before"] = report.cooling.peak_before
    return {name: value for name, value in figures.items() if value is not None}


def rescue_in_words(step: int, figures: dict[str, float]) -> str:
    before, ceiling = short(figures["rescue/max_logit_before"]), short(figures[RESCUE_CEILING])
    words = f"Rescued at step {step}: QK-norm now holds attention logits under {ceiling}, down from {before}"
    if "rescue/loss_before" in figures:
        words += f". Held-out loss went from {figures['rescue/loss_before']:.3f} to {figures['rescue/loss_after']:.3f}"
    return f"{words}."
