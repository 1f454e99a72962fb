"""The command line: parse, call one function, show its result. Nothing heavy is imported until a command runs."""

import io
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import qkconvert

from .errors import InputError, did_you_mean
from .options import (
    DEFAULT_EVERY,
    DEFAULT_HEADROOM,
    DEFAULT_MAX_KL,
    EXIT_BAD_INPUT,
    EXIT_CHECK_FAILED,
    EXIT_INTERRUPTED,
    EXPLODED_CEILING,
    DataDtype,
    Init,
    Style,
)
from .progress import say

_COMMANDS = ("convert", "heal", "verify", "inspect", "rescue", "revert", "watch")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, a hub id, or an alias such as llama-3-8b.")]
Converted = Annotated[str, Argument(metavar="CONVERTED", help="A model that qkconvert wrote.")]
Out = Annotated[str, Option("--out", "-o", metavar="DIR", help="The folder to write.")]
Data = Annotated[str | None, Option(metavar="FILE|DATASET", help="Your own text or token ids.")]
IdDtype = Annotated[DataDtype | None, Option(help="The type of the ids in a flat --data file, if it can't be told.")]
Tokens = Annotated[int | None, Option(metavar="N", help="How many tokens to run.")]
SeqLen = Annotated[int | None, Option(metavar="N", help="The length of every window.")]
RecipeName = Annotated[str | None, Option(metavar="NAME|FILE", help="A shipped healing recipe, or a YAML file.")]
LogWith = Annotated[list[str] | None, Option(metavar="TRACKER", help="Log healing to tensorboard, wandb or another.")]
MaxKl = Annotated[str | None, Option(metavar="X|none", help=f"Exit 3 above this KL.  [default: {DEFAULT_MAX_KL}]")]
Device = Annotated[str | None, Option(metavar="D", help="Such as cpu or cuda:1.  [default: a GPU if there is one]")]
Revision = Annotated[str | None, Option(metavar="R", help="The hub model's branch, tag or commit.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the tokenizer's own code, if it has any.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output, or a stopped healing run.")]
ParamNames = Annotated[
    str | None, Option(metavar="FILE", help="The optimizer's parameter names in order, if shapes can't tell them.")
]
AllowStateLoss = Annotated[
    bool, Option("--allow-state-loss", help="Go on even if part of a checkpoint's training state would be lost.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Check the input and print the plan. Writes nothing.")]
Tokenizer = Annotated[str | None, Option(metavar="MODEL", help="Take the tokenizer from here, if the source has none.")]
Config = Annotated[str | None, Option(metavar="MODEL", help="Take config.json from here, if the source has none.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

_HEADROOM = (
    "Target squared length of q and k, over the largest head's mean. "
    "Higher gives lower KL and a looser bound on logits."
)
_BIAS = (
    "Add biases to q, k and v. They about halve KL, but mlx-lm can't load the result.  "
    "[default: only if the check would fail without]"
)
_LIKE_SOURCE = "Put q and k in this model's coordinates, so that its adapters and merges apply."
_MAX_LOGIT = (
    "Scale down (cool) heads until no attention logit can pass X. auto takes the lowest X that costs no loss; none "
    f"keeps even exploded logits.  [default: cool only if a logit could pass {EXPLODED_CEILING}]"
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"qkconvert {qkconvert.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Add QK-norm to a trained Llama, Qwen or Mistral model without changing what it says.

    `convert` is the default command: qkconvert llama-3-8b --out ./patched
    """


@app.command()
def convert(
    source: Model,
    out: Out,
    style: Annotated[Style, Option(help="The form of the norm. qwen3 gives a stock class.")] = "qwen3",
    init: Annotated[Init, Option(help="How the norms start. rms and ones change the model's outputs.")] = "ballast",
    headroom: Annotated[float, Option(metavar="X", help=_HEADROOM)] = DEFAULT_HEADROOM,
    bias: Annotated[bool | None, Option("--bias/--no-bias", help=_BIAS, show_default=False)] = None,
    max_logit: Annotated[str | None, Option(metavar="X|auto|none", help=_MAX_LOGIT)] = None,
    like: Annotated[
        str | None, Option(metavar="CONVERTED", help="Repeat this conversion's choices, so that the two can be merged.")
    ] = None,
    data: Data = None,
    data_dtype: IdDtype = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="Calibration tokens.  [default: 10 per hidden unit]")
    ] = None,
    seq_len: SeqLen = None,
    heal: Annotated[bool, Option("--heal", help="Heal the result with LoRA. --recipe implies this.")] = False,
    recipe: RecipeName = None,
    log_with: LogWith = None,
    max_kl: MaxKl = None,
    device: Device = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    trust_remote_code: Trust = False,
    param_names: ParamNames = None,
    allow_state_loss: AllowStateLoss = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Write MODEL again with QK-norm, and check it."""
    _run("convert", **locals())


@app.command()
def rescue(
    run: Annotated[str, Argument(metavar="RUN", help="A run's output folder, or one of its checkpoints.")],
    out: Annotated[str, Option("--out", "-o", metavar="NEW_RUN", help="The folder in which the run will go on.")],
    step: Annotated[int | None, Option(metavar="N", help="The checkpoint to take.  [default: the latest]")] = None,
    max_logit: Annotated[str | None, Option(metavar="X", help="The cap on the logits.  [default: chosen]")] = None,
    bias: Annotated[bool | None, Option("--bias/--no-bias", help=_BIAS, show_default=False)] = None,
    data: Data = None,
    data_dtype: IdDtype = None,
    tokens: Tokens = None,
    seq_len: SeqLen = None,
    max_kl: MaxKl = None,
    device: Device = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    trust_remote_code: Trust = False,
    param_names: ParamNames = None,
    allow_state_loss: AllowStateLoss = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Give a diverging run QK-norm, so that it resumes from the same step. The last line says go or don't."""
    _run("rescue", **locals())


@app.command()
def heal(
    model: Converted,
    out: Out,
    recipe: RecipeName = None,
    data: Data = None,
    data_dtype: IdDtype = None,
    tokens: Annotated[int | None, Option(metavar="N", help="Tokens to train on.  [default: the recipe's]")] = None,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="The source.  [default: the recorded one]")] = None,
    max_kl: MaxKl = None,
    log_with: LogWith = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    allow_state_loss: AllowStateLoss = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Lower a conversion's remaining KL, by distilling its source into it with LoRA."""
    _run("heal", **locals())


@app.command()
def revert(
    model: Annotated[str, Argument(metavar="MODEL", help="A converted model, trained or not, or an adapter on one.")],
    out: Out,
    like: Annotated[str | None, Option(metavar="SOURCE", help=_LIKE_SOURCE)] = None,
    data: Data = None,
    data_dtype: IdDtype = None,
    tokens: Tokens = None,
    seq_len: SeqLen = None,
    max_kl: MaxKl = None,
    device: Device = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    trust_remote_code: Trust = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Write MODEL in its source's architecture, without the norms, and check it."""
    _run("revert", **locals())


@app.command()
def verify(
    source: Annotated[str, Argument(metavar="SOURCE", help="The model that was converted, or any other.")],
    converted: Annotated[str, Argument(metavar="MODEL", help="Its conversion, or any model with its vocabulary.")],
    data: Data = None,
    data_dtype: IdDtype = None,
    tokens: Tokens = None,
    seq_len: SeqLen = None,
    max_kl: MaxKl = None,
    device: Device = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Check that a conversion still says what SOURCE does, or measure how far any two models are apart."""
    _run("verify", **locals())


@app.command()
def inspect(
    model: Annotated[list[str], Argument(metavar="MODEL...", help="A model, or several checkpoints of one run.")],
    out: Annotated[str | None, Option("--out", "-o", metavar="FILE", help="The HTML page to write.")] = None,
    data: Data = None,
    data_dtype: IdDtype = None,
    tokens: Tokens = None,
    seq_len: SeqLen = None,
    device: Device = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    trust_remote_code: Trust = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Show how large each head's attention logits are, and what a cap would cost."""
    _run("inspect", **locals())


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The command that you train with.")],
    rescue: Annotated[bool, Option("--rescue", help="Add QK-norm to the run if its logits explode.")] = False,
    every: Annotated[int, Option(metavar="N", help="Measure every N optimizer steps.")] = DEFAULT_EVERY,
) -> None:
    """Run a training command, and log its attention logits."""
    from .launcher.command import watch

    with _refusing_bad_input():
        code = watch(command, every, rescue)
    if code < 0:  # end as the command did
        with suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    raise typer.Exit(code)


@contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        say(f"Error: {error}", style="red")
        raise typer.Exit(EXIT_BAD_INPUT) from None


def _run(verb: str, /, json: bool, **arguments: Any) -> None:
    """A command's parameters are those of the function of the same name."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # we report what matters ourselves
    from .output.terminal import show

    # Resolved first, because the run may replace the working directory.
    out = Path(os.path.realpath(os.path.expanduser(arguments.get("out") or "")))  # noqa: PTH111 - never raises
    try:
        with _refusing_bad_input():
            result = getattr(qkconvert, verb)(**{name: value for name, value in arguments.items() if value is not None})
    except KeyboardInterrupt:
        say("Interrupted." if verb in ("verify", "inspect") else "Interrupted. The same command carries on from here.")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if result is None:  # not the main process
        return
    show(result, as_json=json, out=out)
    if getattr(result, "passed", None) is False:
        raise typer.Exit(EXIT_CHECK_FAILED)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # its encoding may lack a character of a name or a token
    if arguments and arguments[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        _refuse_stray_word(arguments[0])
        arguments = ["convert", *arguments]
    app(arguments, prog_name="qkconvert")


def _refuse_stray_word(word: str) -> None:
    """A first word that names no model is as likely a mistyped command, so don't ask for `convert`'s flags."""
    from .families.aliases import ALIASES

    if not re.fullmatch(r"\w[\w.-]*", word) or os.path.lexists(word) or word.lower() in ALIASES:
        return
    cause = f"There is no folder, hub id or alias '{word}', and no such command."
    remedy = f"Start with a model's folder, a hub id such as owner/name, or one of {', '.join(_COMMANDS)}."
    say(f"Error: {cause} {did_you_mean(word, [*_COMMANDS, *ALIASES])}{remedy}", style="red")
    sys.exit(EXIT_BAD_INPUT)
