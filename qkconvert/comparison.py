"""Compare two checkpoints on disk, a source and its converted model, one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from .checkpoint.families import translate
from .checkpoint.folder import Checkpoint
from .corpus.windows import Window
from .errors import InputError
from .names import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from .progress import progress
from .report.record import Ballast, Fidelity, LayerReport
from .stream.decoder import Decoder, Layer
from .stream.head import Scores
from .stream.selfcheck import SelfCheck

_SHAPE = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim")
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
    if unlike := [key for key in changed if key in _SHAPE]:
        cause = f"{converted.name} was not converted from {source.name}: they differ in {unlike[0]}."
        raise InputError(cause, "Name the model that it was converted from.")
    return changed


def changed_outer_tensors(source: Checkpoint, converted: Checkpoint) -> Iterator[str]:
    for name in (EMBEDDING, FINAL_NORM, HEAD):
        blocks = (c.weights.row_blocks(name if name in c.weights else EMBEDDING) for c in (source, converted))
        if not all(_same(a, b) for a, b in zip(*blocks, strict=True)):
            yield name


def changed_layer_tensors(source: Layer, converted: Layer) -> Iterator[str]:
    """Apart from the norms, which the source lacks. A bias that only the converted model has must be zero."""
    original = source.module.state_dict()
    for name, tensor in converted.module.state_dict().items():
        if not name.startswith(("self_attn.q_norm", "self_attn.k_norm")) and not _same(
            original[name] if name in original else torch.zeros_like(tensor), tensor
        ):
            yield layer_prefix(source.index) + name


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.float(), b.float())


@torch.no_grad()
def compare(
    source: Checkpoint,
    converted: Checkpoint,
    windows: Sequence[Window],
    scratch: Path,
    device: torch.device,
    on_layer: Callable[[Layer, Layer], None] = lambda source, converted: None,
) -> tuple[Fidelity, list[LayerReport], list[Scores]]:
    decoders = [Decoder(checkpoint.config, checkpoint.weights, device) for checkpoint in (source, converted)]
    check, layers = SelfCheck(scratch, windows, *decoders), []
    check.start()
    with progress("Checking layers", decoders[0].depth) as advance:
        for index in range(decoders[0].depth):
            pair = decoders[0].layer(index), decoders[1].layer(index)
            layers.append(check.step(*pair, _recorded_ballast(converted, index)))
            on_layer(*pair)
            check.forget(index)
            del pair  # before the next two are loaded
            advance()
    fidelity, scores = check.finish()
    return fidelity, layers, scores


def _recorded_ballast(converted: Checkpoint, layer: int) -> Ballast:
    try:
        return Ballast.model_validate(converted.raw_config["qk_norm_ballast"][layer])
    except (LookupError, TypeError, ValueError):  # a note for people, which nothing relies on
        return Ballast()
