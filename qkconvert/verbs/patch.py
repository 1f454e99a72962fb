"""Give a loaded model QK-norm in place, in two steps: fit, then install."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from ..checkpoint.checkpoint import Name, check_vocabulary
from ..checkpoint.config import resolve
from ..checkpoint.export_features import splits_like_qwen
from ..checkpoint.identity import describe
from ..checkpoint.translation import translated
from ..data.images import select
from ..data.selection import Corpus
from ..devices import choose_device, plain_torch
from ..engine.conversion import Converted
from ..engine.converted_layers import ConvertedLayers
from ..engine.decisions import convert_model
from ..engine.model import Model
from ..errors import CheckFailed
from ..families.architecture import Architecture
from ..families.names import is_output_bias
from ..families.runtimes import ExportFeatures, with_stops
from ..files import scratch_folder
from ..lazy import tensors_of
from ..live.checks import Preprocessors, check_patchable, origins
from ..live.internals import rebuild_reducer
from ..live.kernels import stock_classes
from ..live.optimizers import LiveOptimizer
from ..live.replicas import Processes, all_processes, ddp_wrappers
from ..live.swapping import turning_into
from ..options import DEFAULT_HEADROOM, DataDtype, FitOptions, Init, MaxKl, MaxLogit, Style
from ..progress import say, warn
from ..results.record import Report


def patch(
    model: PreTrainedModel | DistributedDataParallel,
    tokenizer: Any,
    *,
    style: Style = "qwen3",
    init: Init = "ballast",
    headroom: float = DEFAULT_HEADROOM,
    bias: bool | None = None,
    max_logit: MaxLogit = None,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: MaxKl = None,
    device: str | torch.device | None = None,
) -> Report:
    """Add QK-norm to a loaded model, and return the self-check.

    The arguments are those of `convert`; `device` defaults to the model's. A failed check raises `CheckFailed`.
    Whenever this raises, the model is as it was. So is `optimizer`, which otherwise goes on, with the new gains in it.
    For a vision-language model, pass its processor as the `tokenizer`. Under DDP, every process must call this.
    """
    text = {"data": data, "data_dtype": data_dtype, "tokens": tokens, "seq_len": seq_len, "max_kl": max_kl}
    options = FitOptions.checked(style=style, init=init, headroom=headroom, bias=bias, max_logit=max_logit, **text)
    module = model.module if isinstance(model, DistributedDataParallel) else model
    architecture = check_patchable(module, may_have_norms=options.asks_for_cap)
    tokenizer, processor = Preprocessors.of(tokenizer)
    check_vocabulary(tokenizer, architecture.text)

    def choose_text() -> Corpus:
        return select(tokenizer, architecture, options, lambda: origins(module, tokenizer), processor).for_fit()

    wrappers = ddp_wrappers(module)
    if wrappers:
        say("The model is under DDP, so patch waits until every process has called it.")
    with all_processes() if wrappers else nullcontext(Processes()) as processes:
        report = convert_live(module, architecture, options, choose_text, tokenizer, optimizer, processes, device)
    if report.failures():
        raise CheckFailed(report)
    for wrapper in wrappers:
        rebuild_reducer(wrapper)
    return report


@stock_classes()
def convert_live(
    model: PreTrainedModel,
    architecture: Architecture,
    options: FitOptions,
    choose_text: Callable[[], Corpus],
    tokenizer: Any,
    optimizer: Any,
    processes: Processes,
    device: str | torch.device | None = None,
) -> Report:
    """Fit, judge and, if the check is passed, install. The first process fits, and all install its result."""
    with processes.together():
        live_optimizer = None if optimizer is None else LiveOptimizer(optimizer, model)
        device = choose_device(device or next(architecture.layers_of(model)[0].parameters()).device)

    with ExitStack() as stack:
        fitted: Any = None
        report: Any = None
        with processes.together():
            stack.enter_context(plain_torch(device))
            scratch = stack.enter_context(scratch_folder())
            if processes.is_first:
                corpus = choose_text()
                for warning in corpus.warnings:
                    warn(warning)
                fitted = fit(model, architecture, corpus, options, device, scratch, is_training=optimizer is not None)
                report = fitted.converted.report.model_copy(update={"warnings": corpus.warnings})

        report = processes.from_first(report)
        if report.failures():
            return report
        if processes.are_several:
            fitted = _share(fitted, model, architecture, scratch, processes)
        fitted = replace(fitted, target=resolve(with_stops(fitted.converted.fields, _features(model, tokenizer))))
        install(model, fitted, live_optimizer, processes)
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
    source = Model(architecture, tensors_of(model), device)
    origin = describe(model.name_or_path, None, architecture, source.tensors)
    raw_config = architecture.config.to_diff_dict()
    converted = convert_model(source, raw_config, origin, corpus, options, scratch, is_training=is_training)
    return LiveFit(architecture, resolve(converted.fields), converted)


def install(model: PreTrainedModel, fitted: LiveFit, optimizer: LiveOptimizer | None, processes: Processes) -> None:
    """Change the model and its optimizer in every process, or raise and change nothing in any."""
    with ExitStack() as undo, processes.together():
        attach = optimizer.prepare(fitted.source, fitted.target, fitted.converted) if optimizer else None
        undo.enter_context(turning_into(model, fitted.target, fitted.converted.changes()))
    with processes.together():
        if attach:
            attach(model)


def _features(model: PreTrainedModel, tokenizer: Any) -> ExportFeatures:
    biases = [bias for name, bias in model.get_decoder().named_parameters() if is_output_bias(name)]
    return ExportFeatures(any(bias.any() for bias in biases), splits_like_qwen(tokenizer))


def _share(
    first: LiveFit | None, model: PreTrainedModel, source: Architecture, scratch: Path, processes: Processes
) -> LiveFit:
    """The first process's fit, reading from this process's own model and folder. No disk need be shared."""
    message: Any = None
    if first:
        without_tensors: Any = {"source": None, "translated": None, "layers": None}
        message = replace(first.converted, **without_tensors)
    converted = processes.from_first(message)
    target = resolve(converted.fields)
    layers = ConvertedLayers(scratch, target)

    for path in layers.files():
        content = processes.from_first(path.read_bytes() if first else b"")
        with processes.together():
            if not first:
                path.write_bytes(content)
    own = tensors_of(model)
    converted = replace(converted, source=own, translated=translated(own, source, target), layers=layers)
    return LiveFit(source, target, converted)
