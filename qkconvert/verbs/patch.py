"""Give a loaded model QK-norm, in place."""

from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.config import resolve, without_target
from ..checkpoint.folder import Name, check_vocabulary
from ..checkpoint.identity import describe
from ..checkpoint.tensors import LiveTensors
from ..devices import choose_device, plain_torch
from ..engine.conversion import Conversion
from ..engine.model import Model
from ..errors import InputError
from ..families.translation import converted_fields
from ..files import scratch_folder
from ..options import DEFAULT_HEADROOM, FitOptions, Init, Style
from ..progress import warn
from ..results.record import Report
from ..text.selection import Selector
from .advice import with_warnings
from .live import check_patchable, install


def patch(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    style: Style = "qwen3",
    init: Init = "ballast",
    headroom: float = DEFAULT_HEADROOM,
    max_logit: float | Literal["auto"] | None = None,
    data: Name | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Add QK-norm to a loaded model, and return the self-check.

    The arguments are those of `convert`; `device` defaults to the model's. The model is changed only at the very end,
    and is as it was if this raises. Build the optimiser afterwards, so that it has the new gains.
    """
    text = {"data": data, "tokens": tokens, "seq_len": seq_len, "max_kl": max_kl}
    options = FitOptions.checked(style=style, init=init, headroom=headroom, max_logit=max_logit, **text)
    architecture = check_patchable(model, may_have_norms=max_logit is not None)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"patch needs a tokenizer, not {type(tokenizer).__name__}.", "Load it with AutoTokenizer.")
    check_vocabulary(tokenizer, architecture.text)
    device = choose_device(device or next(architecture.layers_of(model)[0].parameters()).device)

    with plain_torch(device), scratch_folder() as scratch:
        with without_target("The model"):
            fields = converted_fields(architecture, architecture.config.to_diff_dict(), style)
        corpus = Selector(tokenizer, architecture, options).for_fit()
        for warning in corpus.warnings:
            warn(warning)

        source = Model(architecture, LiveTensors(model), device)
        origin = describe(model.name_or_path, None, architecture, source.tensors)
        converted = Conversion(source, resolve(fields), corpus, options, scratch).run(origin)
        report = with_warnings(converted.report, corpus.warnings, 'patch(model, tokenizer, max_logit="auto")')
        for failure in report.failures():
            warn(failure)
        install(model, resolve(fields | converted.config_notes()), converted.changes())
    return report
