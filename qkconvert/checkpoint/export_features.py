"""What a runtime may trip over in a checkpoint's files, beyond its config."""

from typing import Any

from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ..families.runtimes import ExportFeatures
from .folder import Checkpoint

_PROBE = "It'S 12345.\n\n  (Done)_twice\r\n"


def export_features_of(checkpoint: Checkpoint) -> ExportFeatures:
    backend = getattr(checkpoint.tokenizer, "backend_tokenizer", None)
    has_file = "tokenizer.model" in checkpoint.tokenizer_location.sizes
    is_sentencepiece = getattr(backend.model, "byte_fallback", False) if backend else has_file
    qwens = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    return ExportFeatures(
        stores_output_bias=checkpoint.stores_output_bias,
        splits_like_qwen=bool(backend and backend.pre_tokenizer and _cuts(backend.pre_tokenizer) == _cuts(qwens)),
        is_sentencepiece=is_sentencepiece,
        has_sentencepiece_file=has_file,
        marks_first_word="".join(checkpoint.tokenizer.tokenize("a")).startswith("▁"),
    )


def _cuts(pre_tokenizer: Any) -> list[tuple[int, int]]:
    return [span for _, span in pre_tokenizer.pre_tokenize_str(_PROBE)]
