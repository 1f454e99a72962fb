"""Give a loaded model QK-norm, in place."""

import os

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.config import converted_fields, resolve
from ..checkpoint.folder import check_vocabulary, describe
from ..checkpoint.tensors import LiveTensors
from ..devices import choose_device, full_precision
from ..engine.conversion import Conversion, ballast_fields
from ..engine.decoder import Decoder
from ..errors import InputError
from ..files import scratch_folder
from ..options import DEFAULT_HEADROOM, FitOptions, Init, Style
from ..progress import warn
from ..results.record import Report
from ..text.selection import Selector
from .live import check_patchable, install


def patch(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    style: Style = "qwen3",
    init: Init = "ballast",
    headroom: float = DEFAULT_HEADROOM,
    data: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Add QK-norm to a loaded causal language model, and return the self-check.

    The arguments are those of `convert`; `device` defaults to the model's. The model is changed only at the very end,
    and is as it was if this raises. Build the optimiser afterwards, so that it has the new gains.
    """
    options = FitOptions.checked(
        style=style, init=init, headroom=headroom, data=data, tokens=tokens, seq_len=seq_len, max_kl=max_kl
    )
    check_patchable(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"patch needs a tokenizer, not {type(tokenizer).__name__}.", "Load it with AutoTokenizer.")
    check_vocabulary(tokenizer, model.config)
    device = choose_device(device or model.model.layers[0].self_attn.q_proj.weight.device)
    corpus = Selector(tokenizer, model.config, options).for_fit()
    for warning in corpus.warnings:
        warn(warning)

    fields = converted_fields(model.config, model.config.to_diff_dict(), style)
    fields["tie_word_embeddings"] = model.lm_head.weight is model.get_input_embeddings().weight
    weights = LiveTensors(model)
    origin = describe(model.name_or_path, None, model.config, weights)
    source, target = (Decoder(config, weights, device) for config in (model.config, resolve(fields)))
    fitted: dict[str, torch.Tensor] = {}
    with scratch_folder() as scratch, full_precision(device):
        conversion = Conversion(source, target, corpus, options, scratch)
        report = conversion.run(lambda layer, tensors: fitted.update(tensors), origin, corpus.warnings)
    for failure in report.failures():
        warn(failure)
    install(model, resolve(fields | ballast_fields(report)), fitted)
    return report
