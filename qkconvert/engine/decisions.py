"""Convert a model, deciding what the options leave open: whether to cool it, and whether it needs biases.

A healthy model takes one pass over its layers. A pass that finds out otherwise stops there, and starts again.
"""

from pathlib import Path

from ..checkpoint.config import without_target
from ..data.selection import Corpus
from ..families.family import NoTargetError, RawConfig
from ..families.translation import converted_fields
from ..files import replacing
from ..options import FitOptions
from ..progress import say
from ..results.base import Result
from ..results.record import AddedBias, Source
from .cap_sweep import lowest_free_cap, sweep_caps
from .conversion import Conversion, Converted, Exploded, NeedsBias, PassSettings
from .model import Model
from .overlap import Writer
from .template import OtherConversion
from .walk import forget_progress

_FILE = "decisions.json"


class _Decisions(Result):
    cap: float | None
    added_bias: AddedBias | None = None


def convert_model(
    source: Model,
    raw_config: RawConfig,
    origin: Source,
    corpus: Corpus,
    options: FitOptions,
    scratch: Path,
    *,
    is_training: bool,
    like: OtherConversion | None = None,
    write: Writer | None = None,
) -> Converted:
    """It carries on from whatever `scratch` has on record. `is_training` means that a run will resume from it.

    `write` is called anew for each pass, and must replace whatever it wrote for an earlier one.
    """

    def fields(bias: bool) -> RawConfig:
        return converted_fields(source.architecture, raw_config, options.style, bias)

    def best_cap() -> float:
        return lowest_free_cap(sweep_caps(source, corpus.held_out, options, scratch))

    with without_target(origin.name or "The model"):
        asked_fields = fields(bool(options.bias))
    try:
        with_bias = fields(bias=True) if options.bias is None and options.init == "ballast" else asked_fields
    except NoTargetError:
        with_bias = asked_fields

    if (scratch / _FILE).exists():
        decisions = _Decisions.model_validate_json((scratch / _FILE).read_bytes())
    elif options.max_logit == "auto":
        decisions = _Decisions(cap=best_cap())
    else:
        decisions = _Decisions(cap=None if options.max_logit == "none" else options.max_logit)

    while True:
        with replacing(scratch / _FILE) as file:
            file.write_text(decisions.model_dump_json())
        chosen_fields = with_bias if decisions.added_bias else asked_fields
        settings = PassSettings(
            fields=chosen_fields,
            cap=decisions.cap,
            stops_if_exploded=is_training,
            stops_for_bias=chosen_fields != with_bias,
            like=like,
            write=write,
        )
        try:
            return Conversion(source, corpus, options, settings, scratch).run(origin, decisions.added_bias)
        except Exploded as found:
            say(f"The logits of layer {found.layer} have exploded. Choosing a cap, as --max-logit auto does.")
            needs_cap = True
        except NeedsBias as found:
            say("Without biases the conversion would fail its check. Adding them, as --bias does.")
            needs_cap, decisions = False, decisions.model_copy(update={"added_bias": found.reason})
        # Not in the handlers, whose tracebacks still hold the abandoned pass's layer and hidden states.
        forget_progress(scratch)
        if needs_cap:
            decisions = decisions.model_copy(update={"cap": best_cap()})
