"""What a user should know about a source that converts all the same."""

from ..checkpoint.checkpoint import Checkpoint
from ..families.translation import foreign_keys, needs_our_class

_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_NOTES = {"transformers.js_config", "unsloth_fixed", "unsloth_version"}  # config keys that no model code reads


def source_warnings(source: Checkpoint) -> list[str]:
    architecture, tensors = source.architecture, source.tensors
    warnings = source.warnings + _dtype_warning(source)
    if not architecture.is_target and (keys := foreign_keys(architecture, source.raw_config).keys() - _NOTES):
        warnings.append(f"These config keys are carried over, but were not exercised: {', '.join(sorted(keys))}.")
    if needs_our_class(architecture):
        warnings.append(
            f"No stock class with QK-norm is the same as {architecture.family.title}, so the output has its own "
            "modeling file. Load it with trust_remote_code=True, or after `import qkconvert.modeling`."
        )
    if (ids := max(source.tokenizer.get_vocab().values()) + 1) > (rows := architecture.text.vocab_size):
        warnings.append(
            f"With its added tokens the tokenizer has {ids:,} ids, but the embedding has only {rows:,} rows."
        )
    if extra := sorted(name for name in tensors if not architecture.owns(name)):
        warnings.append(f"These tensors are no part of the model, and are copied: {', '.join(extra[:8])}.")
    return warnings


def _dtype_warning(source: Checkpoint) -> list[str]:
    stated, stored = source.stated_dtype, source.default_dtype_name
    if stated == stored or stated not in _DTYPE_BYTES:
        return []
    memory = ", at twice the memory" if source.dtype.itemsize == 2 * _DTYPE_BYTES[stated] else ""
    return [
        f"The config says {stated}, but the weights are stored in {stored}. The output says {stored}, so it loads in "
        f'that by default{memory}. To load it as the source loads, pass dtype="{stated}".'
    ]
