"""What `convert` and `patch` share: fit a layer, check it as it will be saved, keep its new tensors, move on."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ..checkpoint.tensors import Edited, Translated
from ..devices import fast_matmuls
from ..errors import InputError
from ..families.architecture import Architecture, fused_name
from ..families.family import RawConfig, TensorTransform
from ..fit import FIT_VERSION
from ..fit.layer import Fitted
from ..options import FitOptions
from ..results.record import MEASURES, Ballast, LayerCooling, Report, Source
from ..text.selection import Corpus
from .cap_sweep import lowest_free_cap, sweep_caps
from .capping import cool_heads, lower_gains
from .converted_layers import ConvertedLayers
from .fitting import LayerFit, token_weights
from .model import Layer, Model
from .selfcheck import LayerCheck, SelfCheck
from .walk import Walk

_OWN_ERROR_WEIGHT = 4  # cooling is asked for, while a new fit's own error is not


class _Note(LayerCheck):
    removed_offsets: bool


@dataclass(frozen=True)
class Converted:
    report: Report
    tensors: Edited  # all of the converted model's, read from the source and the scratch folder when asked for
    translated: Translated
    layers: ConvertedLayers

    def changes(self) -> dict[str, Tensor]:
        """The tensors that are not the source's as they were."""
        return {name: self.tensors.read(name) for name in {*self.tensors.made, *self.translated.made}}

    def unrounded(self, name: str) -> Tensor:
        """One of `tensors` as it was before it was rounded to be saved."""
        source = self.translated.base
        if source.unrounded and name in self.tensors.made:
            return self._fitted_in_fp32.read(name)
        if name in self.translated.derived and name not in self.tensors.made:
            how = self.translated.how(name)
            return how(source.read(how.source))
        return self.tensors.read(name)

    def is_changed(self, name: str) -> bool:
        """Whether a tensor is more than the source's, rounded."""
        is_new = name in self.tensors.made or name in self.translated.added_biases
        return is_new or self.translated.how(name) != TensorTransform(name)

    @cached_property
    def _fitted_in_fp32(self) -> Edited:
        return self.layers.over(self.translated, "unrounded")

    def config_notes(self) -> RawConfig:
        """For the config, where they outlive `save_pretrained`."""
        notes: RawConfig = {"qk_norm_ballast": [layer.ballast.model_dump() for layer in self.report.layers]}
        if cooling := self.report.cooling:
            notes["qk_norm_cooling"] = cooling.model_dump(mode="json", include={"max_logit", "layers"})
        return notes


class Conversion:
    """It carries on from whatever `scratch` has on record."""

    def __init__(self, source: Model, target: Architecture, corpus: Corpus, options: FitOptions, scratch: Path) -> None:
        if source.architecture.has_qk_norm:  # it keeps the norms that it has
            options = options.model_copy(update={"style": source.architecture.style, "init": "ballast"})
        self._source, self._corpus, self._options = source, corpus, options
        self._translated = Translated(source.tensors, source.architecture, target)
        self._target = Model(target, self._translated, source.device)
        self._cap = self._choose_cap(scratch)
        self._walk, self._layers = Walk("Converting layers", source, scratch), ConvertedLayers(scratch, target)
        self._calibration = self._walk.add_activations("calibration", corpus.windows)
        special_ids = torch.tensor(corpus.special_ids, dtype=torch.long)
        self._weights = [token_weights(window, special_ids).to(source.device) for window in corpus.windows]
        self._check = SelfCheck(self._walk, corpus.held_out, self._target, cools=self._cap is not None)

    def run(self, origin: Source) -> Converted:
        notes = self._walk.run(self._convert_layer, journal=TypeAdapter(list[_Note]))
        report = Report(
            fidelity=self._check.fidelity()[0],
            layers=[note.report for note in notes],
            max_kl=self._options.limit(MEASURES[self._source.architecture.task.readout].limit),
            cooling=self._check.cooling(self._cap, notes),
            fit_version=FIT_VERSION,
            source=origin,
            options=self._options,
            calibration=self._corpus.used(),
            warnings=_offset_warning([index for index, note in enumerate(notes) if note.removed_offsets]),
        )
        return Converted(report, self._layers.over(self._translated), self._translated, self._layers)

    def _choose_cap(self, scratch: Path) -> float | None:
        if self._options.max_logit != "auto":
            return self._options.max_logit
        return lowest_free_cap(sweep_caps(self._source, self._corpus.held_out, self._options, scratch))

    def _convert_layer(self, layer: Layer) -> _Note:
        fitted, cooling = self._fit(layer)
        saved = self._as_saved(layer, fitted)
        self._layers.add(layer.index, saved, fitted.maps)
        if self._source.tensors.unrounded:
            self._layers.add_unrounded(layer.index, self._in_target_form(layer, fitted))
        q_channels, k_channels = (c[:1] if len(set(c)) == 1 else c for c in fitted.channels)
        ballast = Ballast(q_channels=q_channels, k_channels=k_channels)
        if not fitted.maps:  # the rows are as they were
            ballast = Ballast.recorded(self._source.architecture.config, layer.index)
        check = self._check.step(layer, self._converted(layer, saved), cooling, ballast)
        if layer.index + 1 < self._source.architecture.depth and self._options.init != "ones":  # else no fit needs it
            with fast_matmuls(self._source.device):
                self._calibration.advance(layer.cooled(cooling))
        return _Note(**dict(check), removed_offsets=fitted.removed_offsets)

    def _fit(self, layer: Layer) -> tuple[Fitted, LayerCooling]:
        fit = LayerFit(layer, self._translated, self._calibration, self._options, self._weights)
        ceiling = partial(self._ceiling, layer)
        if self._cap is None:
            return fit.fit(), LayerCooling()
        if self._source.architecture.has_qk_norm:
            return self._cool_again(layer, fit, self._cap)
        if self._options.init != "ones":
            return cool_heads(fit, ceiling, self._cap)
        if (fresh := ceiling(fitted := fit.fit())) > self._cap:
            raise InputError(f"Fresh norms have a ceiling of {fresh:.3g}.", "Raise --max-logit, or leave out --init.")
        return fitted, LayerCooling()

    def _cool_again(self, layer: Layer, fit: LayerFit, cap: float) -> tuple[Fitted, LayerCooling]:
        """Lower gains are exact, but shared ones flatten the calm heads too. So a new fit is tried beside them."""
        architecture, ceiling = self._source.architecture, partial(self._ceiling, layer)
        hidden, call = self._calibration.read(0)[None], self._calibration.call(0, layer)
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
            tensor = tensor - target.family.gain_offset if "_norm." in part else tensor
            tensors[name] = self._translated.how(name).with_gates(tensor)
        return tensors

    def _as_saved(self, layer: Layer, fitted: Fitted) -> dict[str, Tensor]:
        """In the target's form, and rounded to the dtype of the tensor that each replaces, or else of q_proj."""
        target, saved = self._target.architecture, {}
        path, entries = target.attention_path(layer.index), self._translated.entries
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
        changed = {fused_name(name) for name in self._translated.derived if name.startswith(path)}
        shared = {name: tensor for name, tensor in layer.module.state_dict().items() if path + name not in changed}
        return self._target.layer(layer.index, shared | {name.removeprefix(path): t for name, t in saved.items()})


def _offset_warning(layers: list[int]) -> list[str]:
    if not layers:
        return []
    return [
        f"Large constant offsets were removed from the keys of layers {', '.join(map(str, layers))}. Their effect "
        "grows with distance: for long contexts, check with `qkconvert verify --data FILE --seq-len N`."
    ]
