"""Compare two checkpoints on disk, a source and its converted model, one layer at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..checkpoint.folder import Checkpoint
from ..errors import InputError
from ..families.table import translate
from ..names import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from ..progress import progress
from ..results.record import Ballast, Fidelity, LayerReport
from ..text.windows import Window
from .decoder import Decoder
from .head import Scores
from .selfcheck import SelfCheck

_SHAPE = (
    "num_hidden_layers",
    "intermediate_size",
    "num_experts",
    "attention_bias",
    "hidden_size",
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
# What a trainer may change without changing any logit, and what other keys imply.
_INCIDENTAL = {
    *("architectures", "model_type", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "attention_dropout"),
    *("tie_word_embeddings", "max_window_layers", "initializer_range", "output_router_logits", "router_aux_loss_coef"),
}


def changed_settings(source: Checkpoint, converted: Checkpoint) -> list[str]:
    """The config keys that the conversion should have set otherwise. Raises if the two aren't even of one shape."""
    expected = translate(source.config)
    changed = [
        k for k, value in expected.items() if k not in _INCIDENTAL and getattr(converted.config, k, None) != value
    ]
    if hasattr(converted.config, "num_experts_per_tok") != ("num_experts" in expected):
        changed.append("num_experts")
    if unlike := [key for key in changed if key in _SHAPE]:
        cause = f"{converted.name} was not converted from {source.name}: they differ in {unlike[0]}."
        raise InputError(cause, "Name the model that it was converted from.")
    return changed


def changed_tensors(source: Checkpoint, converted: Checkpoint) -> Iterator[str]:
    """Among those that neither converting nor healing changes."""
    for name in (EMBEDDING, FINAL_NORM, HEAD):
        blocks = (c.weights.row_blocks(name if name in c.weights else EMBEDDING) for c in (source, converted))
        if not all(_same(a, b) for a, b in zip(*blocks, strict=True)):
            yield name
    decoders = [Decoder(c.config, c.weights, torch.device("cpu")) for c in (source, converted)]
    for index in range(decoders[0].depth):
        for name, shape in decoders[1].shapes(index).items():
            may_change = name.startswith(("self_attn.q_", "self_attn.k_"))
            if not may_change and not _same(*(decoder.read(index, name, shape) for decoder in decoders)):
                yield layer_prefix(index) + name


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.float(), b.float())


@torch.no_grad()
def compare(
    source: Checkpoint,
    converted: Checkpoint,
    windows: Sequence[Window],
    scratch: Path,
    device: torch.device,
) -> tuple[Fidelity, list[LayerReport], list[Scores]]:
    decoders = [Decoder(checkpoint.config, checkpoint.weights, device) for checkpoint in (source, converted)]
    check, layers = SelfCheck(scratch, windows, *decoders), []
    check.start()
    with progress("Checking layers", decoders[0].depth) as advance:
        for index in range(decoders[0].depth):
            layers.append(
                check.step(decoders[0].layer(index), decoders[1].layer(index), _recorded_ballast(converted, index))
            )
            check.forget(index)
            advance()
    fidelity, scores = check.finish()
    return fidelity, layers, scores


def _recorded_ballast(converted: Checkpoint, layer: int) -> Ballast:
    try:
        return Ballast.model_validate(converted.raw_config["qk_norm_ballast"][layer])
    except (LookupError, TypeError, ValueError):  # a note for people, which nothing relies on
        return Ballast()
