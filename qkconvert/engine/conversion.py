"""The layer loop that `convert` and `patch` share: fit a layer, check it as it will be saved, move on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ..devices import fast_matmuls
from ..errors import InputError
from ..files import replacing
from ..fit.channel import Context
from ..fit.heads import Heads
from ..fit.layer import Fitted, fit_ballast, fit_gains_only
from ..names import attention_name, layer_prefix
from ..options import FitOptions
from ..progress import progress, warn
from ..results.record import Ballast, LayerReport, Report, Source
from ..text.selection import WINDOW, Corpus
from .decoder import Decoder, Layer
from .selfcheck import SelfCheck
from .states import Stream

_SAMPLE_WINDOWS = 12


class _Journal(BaseModel):
    """The layers that are done. The streams' files for the next one are whole whenever this is saved."""

    layers: list[LayerReport] = []
    offset_layers: list[int] = []


@dataclass(frozen=True)
class Conversion:
    source: Decoder
    target: Decoder  # the converted config, over the source's tensors
    corpus: Corpus
    options: FitOptions
    scratch: Path

    @torch.no_grad()
    def run(self, keep: Callable[[int, dict[str, Tensor]], None], origin: Source, warnings: list[str]) -> Report:
        """Hand each layer's new tensors to `keep`, starting after the last layer that `scratch` has on record."""
        calibration = Stream(self.scratch, "calibration", self.corpus.windows, self.source)
        check = SelfCheck(self.scratch, self.corpus.held_out, self.source, self.target)
        path = self.scratch / "journal.json"
        journal = _Journal.model_validate_json(path.read_bytes()) if path.exists() else _Journal()
        done = len(journal.layers)
        if not done:
            calibration.start()
            check.start()

        with progress("Converting layers", self.source.depth, done) as advance:
            for index in range(done, self.source.depth):
                keep(index, self._convert_layer(index, calibration, check, journal))
                with replacing(path) as scratch:
                    scratch.write_text(journal.model_dump_json())
                calibration.forget(index)
                check.forget(index)
                advance()

        report = Report(
            fidelity=check.finish()[0],
            layers=journal.layers,
            max_kl=self.options.kl_limit,
            source=origin,
            options=self.options,
            calibration=self.corpus.used(),
        )
        late = _offset_warning(journal.offset_layers) + report.doubts()
        for warning in late:
            warn(warning)
        return report.model_copy(update={"warnings": warnings + late})

    def _convert_layer(self, index: int, calibration: Stream, check: SelfCheck, journal: _Journal) -> dict[str, Tensor]:
        layer = self.source.layer(index)
        fitted = self._fit(layer, calibration)
        saved = self._as_saved(index, fitted.tensors)
        converted = self.target.layer(index, layer.module.state_dict() | saved)
        q_channels, k_channels = (c[:1] if len(set(c)) == 1 else c for c in fitted.channels)
        journal.layers.append(check.step(layer, converted, Ballast(q_channels=q_channels, k_channels=k_channels)))
        if fitted.removed_offsets:
            journal.offset_layers.append(index)
        if index + 1 < self.source.depth and self.options.init != "ones":  # otherwise no fit needs these states
            with fast_matmuls(self.source.device):
                calibration.advance(index, layer)
        return {layer_prefix(index) + name: tensor for name, tensor in saved.items()}

    def _fit(self, layer: Layer, calibration: Stream) -> Fitted:
        attention, options = layer.attention, self.options
        has_bias = attention.q_proj.bias is not None

        def prepared(hidden: Tensor) -> Tensor:
            x_TD = layer.attention_input(hidden)[0]
            if not x_TD.sum().isfinite():
                cause = f"The input of layer {layer.index} holds NaN or infinity, from its norm or the embedding."
                raise InputError(cause, "Use a checkpoint that runs with finite values.")
            return nn.functional.pad(x_TD, (0, 1), value=1) if has_bias else x_TD

        def inputs() -> Any:
            return map(prepared, calibration.at(layer.index))

        q, k, v = (
            _by_head(proj, attention.head_dim) for proj in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        heads = Heads(q, k, has_bias)
        if options.init != "ballast":
            return fit_gains_only(heads, inputs, style=options.style, measured=options.init == "rms")

        count = len(calibration.windows)
        chosen = sorted({i * count // _SAMPLE_WINDOWS for i in range(_SAMPLE_WINDOWS)})
        sample = [prepared(calibration.read(layer.index, window)[:, :WINDOW]) for window in chosen]
        longest = max(sample, key=len)[None]
        cos, sin = (part[0, :, : attention.head_dim // 2] for part in layer.rope(longest))
        o = attention.o_proj.weight.T.unflatten(0, (-1, attention.head_dim))
        context = Context(v, o, cos, sin, layer.visible(longest), attention.scaling)
        eps = self.source.config.rms_norm_eps
        return fit_ballast(heads, context, inputs, sample, style=options.style, headroom=options.headroom, eps=eps)

    def _as_saved(self, index: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rounded to the dtype of the tensor that each replaces, and gains to that of q_proj."""
        saved = {}
        for part, tensor in tensors.items():
            name = attention_name(index, part if "_proj" in part else "q_proj.weight")
            saved[f"self_attn.{part}"] = rounded = tensor.to(self.source.tensors.dtype(name)).cpu().contiguous()
            if not rounded.isfinite().all():
                cause = f"The new {attention_name(index, part)} is not finite in {rounded.dtype}."
                raise InputError(cause, "Check that layer for NaN or huge values, or save the source in bfloat16.")
        return saved


def ballast_fields(report: Report) -> dict[str, Any]:
    """For the config, where the channels outlive `save_pretrained`."""
    return {"qk_norm_ballast": [layer.ballast.model_dump() for layer in report.layers]}


def _by_head(linear: nn.Linear, head_dim: int) -> Tensor:
    """A copy of the weight as [heads, head_dim, inputs], with any bias as its last column."""
    columns = [linear.weight] if linear.bias is None else [linear.weight, linear.bias[:, None]]
    return torch.cat(columns, 1).unflatten(0, (-1, head_dim))


def _offset_warning(layers: list[int]) -> list[str]:
    if not layers:
        return []
    return [
        f"Large constant offsets were removed from the keys of layers {', '.join(map(str, layers))}. Their effect "
        "grows with distance: for long contexts, check with `qkconvert verify --data FILE --seq-len N`."
    ]
