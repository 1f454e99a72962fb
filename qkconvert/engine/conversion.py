"""One pass over the layers: fit a layer, check it as it will be saved, keep its new tensors, move on."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ..checkpoint.config import resolve
from ..checkpoint.translation import Added, Derived, transform_of, translated
from ..data.selection import Corpus
from ..devices import fast_matmuls
from ..errors import InputError
from ..families.architecture import fused_name
from ..families.family import RawConfig, TensorTransform
from ..families.names import is_gain
from ..fit import FIT_VERSION
from ..fit.layer import HEADROOM_SHARES, Fitted
from ..lazy import Tensors
from ..logits import EXPLODED_CEILING
from ..options import FitOptions
from ..results.record import MEASURES, AddedBias, Ballast, LayerChoices, LayerCooling, Report, Source
from .activations import Activations
from .capping import Ceiling, cool_heads, lower_gains
from .converted_layers import ConvertedLayers
from .fitting import LayerFit, token_weights
from .look_ahead import early_layers, estimate_error, is_time_to_look
from .model import Layer, Model
from .overlap import Overlap, Writer
from .selfcheck import LayerCheck, SelfCheck
from .template import OtherConversion
from .walk import Walk

_OWN_ERROR_WEIGHT = 4  # cooling is asked for, while a new fit's own error is not


class _Note(LayerCheck):
    choices: LayerChoices | None


class Exploded(Exception):
    """A layer's ceiling would be too high to protect a run."""

    def __init__(self, layer: int) -> None:
        self.layer = layer


class NeedsBias(Exception):
    """The result would fail its check, and biases might save it."""

    def __init__(self, error: float, is_estimate: bool) -> None:
        self.reason = AddedBias(error_without=error, is_estimate=is_estimate)


@dataclass(frozen=True)
class PassSettings:
    """What engine/decisions.py has settled for this pass."""

    fields: RawConfig  # the converted model's config
    cap: float | None  # on every layer's ceiling
    stops_if_exploded: bool  # raise `Exploded`, rather than cool just the exploded heads
    stops_for_bias: bool  # raise `NeedsBias`, rather than fail the check
    like: OtherConversion | None
    write: Writer | None  # is given the converted tensors before they are made, and runs beside the pass


@dataclass(frozen=True)
class Converted:
    report: Report
    fields: RawConfig  # its config. The notes on ballast and cooling lie there, where they outlive `save_pretrained`
    source: Tensors
    translated: Tensors
    layers: ConvertedLayers

    @cached_property
    def fitted(self) -> Tensors:
        return self.layers.tensors()

    @cached_property
    def tensors(self) -> Tensors:
        """All of the converted model's, read from the source and the scratch folder when asked for."""
        return {**self.translated, **self.fitted}

    def changes(self) -> dict[str, Tensor]:
        """The tensors that are not the source's as they were."""
        return {name: tensor.load() for name, tensor in self.tensors.items() if tensor is not self.source.get(name)}

    def unrounded(self, name: str) -> Tensor:
        """One of `tensors` as it was before it was rounded to be saved."""
        tensor = self._fitted_in_fp32.get(name) or self.tensors[name]
        return tensor.how(self.source[tensor.how.source].load()) if isinstance(tensor, Derived) else tensor.load()

    def is_changed(self, name: str) -> bool:
        """Whether a tensor is more than the source's, rounded."""
        is_new = name in self.fitted or isinstance(self.translated.get(name), Added)
        return is_new or transform_of(self.translated, name) != TensorTransform(name)

    @cached_property
    def _fitted_in_fp32(self) -> Tensors:
        return self.layers.tensors("unrounded") if _has_unrounded(self.source) else {}


def _has_unrounded(tensors: Tensors) -> bool:
    return any(tensor.is_unrounded for tensor in tensors.values())


class Conversion:
    """It carries on from whatever `scratch` has on record."""

    def __init__(
        self, source: Model, corpus: Corpus, options: FitOptions, settings: PassSettings, scratch: Path
    ) -> None:
        if source.architecture.has_qk_norm:  # it keeps the norms that it has
            options = options.model_copy(update={"style": source.architecture.style, "init": "ballast"})
        self._source, self._corpus, self._options = source, corpus, options
        self._settings, self._scratch = settings, scratch
        self._limit = options.limit(MEASURES[source.architecture.task.readout].limit)
        self._guards = options.max_logit is None and settings.cap is None  # against exploded logits
        self._cap = EXPLODED_CEILING if self._guards else settings.cap

        target = resolve(settings.fields)
        self._translated = translated(source.tensors, source.architecture, target)
        self._target = Model(target, self._translated, source.device)
        self._layers = ConvertedLayers(scratch, target)
        self._overlap = Overlap(settings.write, self._translated, self._layers, target)
        self._walk = Walk("Converting layers", source, scratch)
        self._calibration = self._walk.add_activations("calibration", corpus.windows)
        special_ids = torch.tensor(corpus.special_ids, dtype=torch.long)
        self._weights = [token_weights(window, special_ids).to(source.device) for window in corpus.windows]
        self._check = SelfCheck(
            self._walk, corpus.held_out, corpus.long_text, self._target, may_cool=self._cap is not None
        )

    def run(self, origin: Source, added_bias: AddedBias | None) -> Converted:
        with self._overlap:
            checks = self._walk.run(self._convert_layer, journal=TypeAdapter(list[_Note]))
            findings = self._check.finish(self._recorded_cap(checks), checks)
            self._stop_for_bias(findings.fidelity.worst_error, is_estimate=False)
            self._overlap.finish({**self._translated, **self._layers.tensors()})
        report = Report(
            fidelity=findings.fidelity,
            layers=[check.report for check in checks],
            max_kl=self._limit,
            cooling=findings.cooling,
            added_bias=added_bias,
            choices=[check.choices for check in checks if check.choices],
            fit_version=FIT_VERSION,
            source=origin,
            options=self._options,
            calibration=self._corpus.used(),
        )
        fields = self._settings.fields | _config_notes(report)
        return Converted(report, fields, self._source.tensors, self._translated, self._layers)

    def _convert_layer(self, layer: Layer) -> _Note:
        fitted, cooling = self._fit(layer)
        saved = self._as_saved(layer, fitted)
        self._layers.add(layer.index, saved, fitted.maps)
        self._overlap.release(layer.index + 1)
        if _has_unrounded(self._source.tensors):
            self._layers.add_unrounded(layer.index, self._in_target_form(layer, fitted))
        check = self._check.step(layer, self._converted(layer, saved), cooling, self._ballast(layer, fitted))

        if self._settings.stops_for_bias and self._limit and is_time_to_look(layer, self._check, self._limit):
            error = estimate_error(layer, self._check, self._options, self._cap, self._scratch)
            self._stop_for_bias(error, is_estimate=True)

        is_last = layer.index + 1 == self._source.architecture.depth
        if not is_last and self._options.init != "ones":  # or no later fit needs the calibration text
            with fast_matmuls(self._source.device):
                self._text_for(layer.index + 1)[0].advance(layer.cooled(cooling))
        return _Note(**dict(check), choices=LayerChoices(**fitted.choices._asdict()) if fitted.choices else None)

    def _text_for(self, layer: int) -> tuple[Activations, list[Tensor]]:
        """The calibration text that a layer is fitted on, and its tokens' weights."""
        left_behind = 0 if layer < early_layers(self._source.architecture.depth) else self._corpus.early_only
        return self._calibration.without_first(left_behind), self._weights[left_behind:]

    def _stop_for_bias(self, error: float, is_estimate: bool) -> None:
        if self._settings.stops_for_bias and self._limit is not None and error > self._limit:
            raise NeedsBias(error, is_estimate)

    def _recorded_cap(self, checks: list[_Note]) -> float | None:
        if not self._guards:
            return self._cap
        if not any(check.cooling for check in checks):
            return None
        return max(EXPLODED_CEILING, *(check.report.ceiling for check in checks))  # see `_spare_healthy_heads`

    def _ballast(self, layer: Layer, fitted: Fitted) -> Ballast:
        if not fitted.maps:  # the rows are as they were
            return Ballast.recorded(self._source.architecture.config, layer.index)
        q_channels, k_channels = (channels[:1] if len(set(channels)) == 1 else channels for channels in fitted.channels)
        return Ballast(q_channels=q_channels, k_channels=k_channels)

    def _fit(self, layer: Layer) -> tuple[Fitted, LayerCooling]:
        text, weights = self._text_for(layer.index)
        fit = LayerFit(layer, self._translated, text, self._options, weights, self._settings.like)
        if self._cap is None:
            return fit.fit(), LayerCooling()
        if self._source.architecture.has_qk_norm:
            return self._cool_again(layer, fit, self._cap)
        if self._options.init == "ones":
            fitted = fit.fit()
            if not self._guards and (fresh := self._ceiling(layer, fitted)) > self._cap:
                raise InputError(
                    f"Fresh norms have a ceiling of {fresh:.3g}.", "Raise --max-logit, or leave out --init."
                )
            return fitted, LayerCooling()
        if self._guards:
            return self._spare_healthy_heads(layer, fit)
        return cool_heads(fit, partial(self._ceiling, layer), self._cap)

    def _spare_healthy_heads(self, layer: Layer, fit: LayerFit) -> tuple[Fitted, LayerCooling]:
        """The faithful fit, unless the layer's logits have exploded."""
        ceiling: Ceiling = partial(self._ceiling, layer)
        if self._options.style == "full-width":
            # One head may take the length of all, so even a healthy layer's ceiling is high. Go by each head's own.
            is_exploded = fit.estimated_ceilings().max().item() * HEADROOM_SHARES[0] > EXPLODED_CEILING
            faithful, ceiling = None, lambda fitted: 0
        else:
            faithful = fit.fit()
            is_exploded = ceiling(faithful) > EXPLODED_CEILING
        if not is_exploded:
            return faithful or fit.fit(), LayerCooling()
        if self._settings.stops_if_exploded:
            raise Exploded(layer.index)
        return cool_heads(fit, ceiling, EXPLODED_CEILING)

    def _cool_again(self, layer: Layer, fit: LayerFit, cap: float) -> tuple[Fitted, LayerCooling]:
        """Lower gains are exact, but shared ones flatten the calm heads too. So a new fit is tried beside them."""
        architecture, ceiling = self._source.architecture, partial(self._ceiling, layer)
        text, _ = self._text_for(layer.index)
        hidden, call = text.read(0)[None], text.call(0, layer)
        lowered = lower_gains(layer, call, ceiling, cap)
        if not lowered[1].channels or architecture.family.gain_offset:
            return lowered
        before = layer(hidden, call)

        def harm(way: tuple[Fitted, LayerCooling]) -> float:
            after = self._converted(layer, self._as_saved(layer, way[0]))(hidden, call)
            own_error = after - layer.cooled(way[1])(hidden, call)
            return ((after - before).square().sum() + _OWN_ERROR_WEIGHT * own_error.square().sum()).item()

        return min(lowered, cool_heads(fit, ceiling, cap), key=harm)

    def _ceiling(self, layer: Layer, fitted: Fitted) -> float:
        return self._check.ceiling(self._converted(layer, self._as_saved(layer, fitted)))

    def _in_target_form(self, layer: Layer, fitted: Fitted) -> dict[str, Tensor]:
        target, tensors = self._target.architecture, {}
        for part, tensor in fitted.tensors.items():
            name = target.attention_path(layer.index) + part
            tensor = tensor - target.family.gain_offset if is_gain(part) else tensor
            tensors[name] = transform_of(self._translated, name).with_gates(tensor)
        return tensors

    def _as_saved(self, layer: Layer, fitted: Fitted) -> dict[str, Tensor]:
        """In the target's form, and rounded to the dtype of the tensor that each replaces, or else of q_proj."""
        target, saved = self._target.architecture, {}
        path, entries = target.attention_path(layer.index), self._translated
        for name, tensor in self._in_target_form(layer, fitted).items():
            dtype = entries[name if name in entries else f"{path}q_proj.weight"].dtype
            saved[name] = tensor.to(dtype).contiguous()
        if not torch.stack([tensor.isfinite().all() for tensor in saved.values()]).all():
            name = next(name for name, tensor in saved.items() if not tensor.isfinite().all())
            cause = f"The new {name} is not finite in {saved[name].dtype}."
            raise InputError(cause, "Check that layer for NaN or huge values, or save the source in bfloat16.")
        return saved

    def _converted(self, layer: Layer, saved: dict[str, Tensor]) -> Layer:
        """It shares the tensors that the target takes as they are."""
        path = self._source.architecture.layer_path(layer.index)
        changed = {
            fused_name(name)
            for name, tensor in self._translated.items()
            if isinstance(tensor, Derived) and name.startswith(path)
        }
        shared = {name: tensor for name, tensor in layer.module.state_dict().items() if path + name not in changed}
        return self._target.layer(layer.index, shared | {name.removeprefix(path): t for name, t in saved.items()})


def _config_notes(report: Report) -> RawConfig:
    notes: RawConfig = {"qk_norm_ballast": [layer.ballast.model_dump() for layer in report.layers]}
    if report.cooling:
        notes["qk_norm_cooling"] = report.cooling.model_dump(mode="json", include={"max_logit", "layers"})
    return notes
