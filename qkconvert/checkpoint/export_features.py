"""What a runtime may trip over in a checkpoint's files, beyond its config."""

from typing import Any

from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ..families.runtimes import ExportFeatures
from .checkpoint import Checkpoint

_PROBE = "It'S 12345.\n\n  (Done)_twice\r\n"


def export_features_of(checkpoint: Checkpoint) -> ExportFeatures:
    return ExportFeatures(checkpoint.stores_output_bias, splits_like_qwen(checkpoint.tokenizer))


def splits_like_qwen(tokenizer: Any) -> bool:
    own = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    return own is not None and _cuts(own) == _cuts(pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"))


def _cuts(pre_tokenizer: Any) -> list[tuple[int, int]]:
    return [span for _, span in pre_tokenizer.pre_tokenize_str(_PROBE)]
