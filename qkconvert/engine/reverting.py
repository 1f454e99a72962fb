"""One pass over a converted model's layers: fit q and k without their norms, check them as they will be saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ..checkpoint.translation import reassembled, translated, untranslated
from ..data.selection import Corpus
from ..devices import fast_matmuls
from ..errors import InputError
from ..families.architecture import Architecture, fused_name
from ..fit.reverting import Projection, align, fit_without_norms
from ..lazy import Tensors
from ..options import FitOptions
from ..results.record import Fidelity
from ..results.reversion import RevertedLayer
from .converted_layers import ConvertedLayers
from .fitting import LayerFit, token_weights
from .model import Layer, Model
from .selfcheck import SelfCheck, advance_to_peak
from .walk import Walk


@dataclass(frozen=True)
class Reverted:
    fidelity: Fidelity
    layers: list[RevertedLayer]
    tensors: Tensors  # all of the reverted model's, read from the converted one and the scratch folder when asked for


class Reverting:
    """It carries on from whatever `scratch` has on record.

    `like` has the tensors, under the converted model's names, of a model whose coordinates q and k should take.
    """

    def __init__(self, model: Model, source: Architecture, corpus: Corpus, like: Tensors | None, scratch: Path) -> None:
        self._model, self._like = model, like
        self._translated = translated(model.tensors, model.architecture)
        self._untranslated = untranslated(model.tensors, source)
        self._plain = Model(source, self._untranslated, model.device)
        self._layers = ConvertedLayers(scratch, source)
        self._walk = Walk("Reverting layers", model, scratch)
        self._calibration = self._walk.add_activations("calibration", corpus.windows)
        special_ids = torch.tensor(corpus.special_ids, dtype=torch.long)
        self._weights = [token_weights(window, special_ids).to(model.device) for window in corpus.windows]
        self._check = SelfCheck(self._walk, corpus.held_out, corpus.long_text, self._plain, may_cool=False)

    def run(self) -> Reverted:
        layers = self._walk.run(self._revert_layer, journal=TypeAdapter(list[RevertedLayer]))
        findings = self._check.finish(max_logit=None, layers=[])
        fidelity = findings.fidelity.model_copy(update={"scale_kl": None})  # there are no norms to test
        return Reverted(fidelity, layers, {**self._untranslated, **self._layers.tensors()})

    def _revert_layer(self, layer: Layer) -> RevertedLayer:
        self._check.reference.advance(layer)  # first, since it names any tensor that holds NaN
        fit = LayerFit(layer, self._translated, self._calibration, FitOptions(), self._weights)
        weights, cosine = self._fit(layer, fit), None
        if self._like is not None:
            cosine = self._align(layer, weights, fit.order, self._like)
        saved = self._as_saved(layer, weights)
        self._layers.add(layer.index, saved, maps={})
        peak = advance_to_peak(self._check.converted, self._plain_layer(layer, saved))

        if layer.index + 1 < self._model.architecture.depth:
            with fast_matmuls(self._model.device):
                self._calibration.advance(layer)
        return RevertedLayer(peak_logit=peak, cosine=cosine)

    def _fit(self, layer: Layer, fit: LayerFit) -> dict[str, Tensor]:
        """The new weights by projection, as [heads, head size, inputs], with any bias as the last column."""
        architecture = self._model.architecture
        q_norm, k_norm = architecture.norms_of(layer.attention)
        projections = {
            "q_proj": Projection(self._without_gates(fit.by_head("q_proj")), q_norm, is_query=True),
            "k_proj": Projection(fit.by_head("k_proj"), k_norm),
        }
        drops_biases = architecture.has_qk_bias and not self._plain.architecture.has_qk_bias
        if drops_biases and layer.attention.v_proj.bias.any():
            projections["v_proj"] = Projection(fit.by_head("v_proj"), norm=None)
        fitted = fit_without_norms(list(projections.values()), fit.inputs, architecture.has_qk_bias, drops_biases)
        return dict(zip(projections, fitted, strict=True))

    def _align(self, layer: Layer, weights: dict[str, Tensor], order: Tensor | None, like: Tensors) -> float:
        """Replace q and k in `weights`, and return their cosine to those of `like`."""
        architecture = self._model.architecture
        path, dim = architecture.attention_path(layer.index), architecture.head_dim
        like_q, like_k = (
            like[f"{path}{name}.weight"].load().to(self._model.device).float().unflatten(0, (-1, dim))
            for name in ("q_proj", "k_proj")
        )
        order = torch.arange(dim, device=self._model.device) if order is None else order
        sides: Sequence[Tensor] = weights["q_proj"], weights["k_proj"], self._without_gates(like_q), like_k
        aligned = align(*(w_HdD[:, order] for w_HdD in sides))
        weights["q_proj"], weights["k_proj"] = aligned.q_HdD[:, order.argsort()], aligned.k_KdD[:, order.argsort()]
        return aligned.cosine

    def _without_gates(self, q_HdD: Tensor) -> Tensor:
        """Some classes follow each head's rows with those of a gate on its output."""
        query_heads, _ = self._model.architecture.head_counts
        return q_HdD.unflatten(0, (query_heads, -1))[:, 0]

    def _as_saved(self, layer: Layer, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        path, tensors = self._model.architecture.attention_path(layer.index), {}
        for projection, w_HdD in weights.items():
            weight = w_HdD.flatten(0, 1)
            if self._plain.architecture.has_qk_bias:
                weight, tensors[f"{path}{projection}.bias"] = weight[:, :-1], weight[:, -1]
            tensors[f"{path}{projection}.weight"] = weight
        names = [name for name in self._untranslated if name.startswith(path)]
        saved = reassembled(names, self._model.tensors, self._plain.architecture, tensors)
        for name, tensor in saved.items():
            if not tensor.isfinite().all():
                cause = f"The new {name} is not finite in {tensor.dtype}."
                raise InputError(cause, "Check that layer for huge values, or save the model in bfloat16.")
        return saved

    def _plain_layer(self, layer: Layer, saved: dict[str, Tensor]) -> Layer:
        """The reverted layer. It shares the tensors that it takes as they are."""
        path = self._model.architecture.layer_path(layer.index)
        made = (name for name, tensor in self._untranslated.items() if tensor is not self._model.tensors.get(name))
        changed = {fused_name(name) for name in made if name.startswith(path)}
        shared = {name: tensor for name, tensor in layer.module.state_dict().items() if path + name not in changed}
        return self._plain.layer(layer.index, shared | {name.removeprefix(path): t for name, t in saved.items()})
