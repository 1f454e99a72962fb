"""Give a loaded model QK-norm in place, in three steps: fit, judge, install."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.config import resolve
from ..checkpoint.folder import Name, check_vocabulary
from ..checkpoint.identity import describe
from ..checkpoint.tensors import LiveTensors
from ..devices import choose_device, plain_torch
from ..engine.choices import convert_model
from ..engine.conversion import Converted
from ..engine.model import Model
from ..errors import InputError
from ..families.architecture import Architecture
from ..files import scratch_folder
from ..images.selection import select
from ..options import DEFAULT_HEADROOM, DataDtype, FitOptions, Init, MaxLogit, Style
from ..progress import warn
from ..results.record import Report
from ..resume.live import LiveOptimizer
from ..text.selection import Corpus
from .live import check_patchable, origins, split_processor, turn_into


def patch(
    model: PreTrainedModel,
    tokenizer: Any,
    *,
    style: Style = "qwen3",
    init: Init = "ballast",
    headroom: float = DEFAULT_HEADROOM,
    bias: bool | None = None,
    max_logit: MaxLogit = None,
    optimizer: torch.optim.Optimizer | None = None,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Add QK-norm to a loaded model, and return the self-check.

    The arguments are those of `convert`; `device` defaults to the model's. If the check fails (`passed` is False) or
    this raises, the model is as it was. So is `optimizer`, which otherwise goes on working, with the new gains in it.
    For a vision-language model, pass its processor as the `tokenizer`.
    """
    text = {"data": data, "data_dtype": data_dtype, "tokens": tokens, "seq_len": seq_len, "max_kl": max_kl}
    options = FitOptions.checked(style=style, init=init, headroom=headroom, bias=bias, max_logit=max_logit, **text)
    architecture = check_patchable(model, may_have_norms=options.asks_for_cap)
    processor, tokenizer = split_processor(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"patch needs a tokenizer, not {type(tokenizer).__name__}.", "Load it with AutoTokenizer.")
    check_vocabulary(tokenizer, architecture.text)
    live_optimizer = None if optimizer is None else LiveOptimizer(optimizer, model)
    device = choose_device(device or next(architecture.layers_of(model)[0].parameters()).device)

    with plain_torch(device), scratch_folder() as scratch:
        corpus = select(tokenizer, architecture, options, lambda: origins(model, tokenizer), processor).for_fit()
        for warning in corpus.warnings:
            warn(warning)
        fitted = fit(model, architecture, corpus, options, device, scratch, is_training=optimizer is not None)
        report = judge(fitted, corpus)
        if not report.failures():
            install(model, fitted, live_optimizer)
    return report


@dataclass(frozen=True)
class LiveFit:
    """A conversion that waits to be installed. It reads from the model and from the fit's scratch folder."""

    source: Architecture
    target: Architecture
    converted: Converted


def fit(
    model: PreTrainedModel,
    architecture: Architecture,
    corpus: Corpus,
    options: FitOptions,
    device: torch.device,
    scratch: Path,
    is_training: bool = True,
) -> LiveFit:
    """Convert the model's weights into `scratch`. The model is only read."""
    source = Model(architecture, LiveTensors(model), device)
    origin = describe(model.name_or_path, None, architecture, source.tensors)
    raw_config = architecture.config.to_diff_dict()
    converted = convert_model(source, raw_config, origin, corpus, options, scratch, is_training=is_training)
    return LiveFit(architecture, resolve(converted.fields), converted)


def judge(fitted: LiveFit, corpus: Corpus) -> Report:
    """Return the fit's report, and say why if it failed."""
    report = fitted.converted.report.model_copy(update={"warnings": corpus.warnings})
    if report.failures():
        warn(f"The model is left unchanged, because the conversion failed its check. {' '.join(report.failures())}")
    return report


def install(model: PreTrainedModel, fitted: LiveFit, optimizer: LiveOptimizer | None) -> None:
    """Change the model and its optimizer together, or raise and change neither."""
    attach = optimizer.prepare(fitted.source, fitted.target, fitted.converted) if optimizer else None
    turn_into(model, fitted.target, fitted.converted.changes())
    if attach:
        attach(model)
