"""The commands and their flags, as data. The parser and docs/reference/flags.md are made from it.

A command's flags are the parameters of the function of the same name. Their values are checked in options.py.
"""

from typing import Literal, NamedTuple, get_args

from .logits import EXPLODED_CEILING
from .options import DEFAULT_EVERY, DEFAULT_HEADROOM, DEFAULT_MAX_KL, DataDtype, Init, Style

Group = Literal["Main options", "Your own text", "Finding the model", "Output", "Rarely needed"]


class Flag(NamedTuple):
    group: Group
    value: str | None  # what stands for its value in the help. None for a switch
    help: str
    default: str = ""  # in words
    kind: Literal["text", "number", "list", "on or off"] = "text"


class Command(NamedTuple):
    summary: str
    arguments: dict[str, tuple[str, str]]  # each one's placeholder and help. "..." allows several
    flags: dict[str, Flag]


_FLAGS = {
    "out": Flag("Main options", "DIR", "The folder to write."),
    "bias": Flag(
        "Main options",
        None,
        "Add biases to q, k and v. They about halve the error, but mlx-lm can't load the result.",
        "only if the check would fail without",
        "on or off",
    ),
    "max_logit": Flag(
        "Main options",
        "X|auto|none",
        "Scale heads down until no attention logit can pass X. auto takes the lowest X that costs no loss.",
        f"only heads that could pass {EXPLODED_CEILING}",
    ),
    "heal": Flag("Main options", None, "Heal the result with LoRA. --recipe implies this."),
    "recipe": Flag("Main options", "NAME|FILE", "A shipped healing recipe, or a YAML file."),
    "device": Flag("Main options", "D", "Such as cpu or cuda:1.", "a GPU if there is one"),
    "dry_run": Flag("Main options", None, "Check the input and print the plan. Writes nothing."),
    "overwrite": Flag("Main options", None, "Replace an earlier output, or a stopped healing run."),
    "data": Flag("Your own text", "FILE|DATASET", "Text, chats or token ids.", "the built-in text"),
    "data_dtype": Flag(
        "Your own text", "|".join(get_args(DataDtype)), "The type of a flat file's ids, if it can't be told."
    ),
    "tokens": Flag("Your own text", "N", "How many tokens to fit on.", "10 for each hidden unit", "number"),
    "seq_len": Flag("Your own text", "N", "The length of every window of text.", kind="number"),
    "revision": Flag("Finding the model", "R", "The hub model's branch, tag or commit."),
    "tokenizer": Flag("Finding the model", "MODEL", "Take the tokenizer from here, if the model has none."),
    "config": Flag("Finding the model", "MODEL", "Take config.json from here, if the model has none."),
    "trust_remote_code": Flag("Finding the model", None, "Run the tokenizer's own code, if it has any."),
    "verbose": Flag("Output", None, "Print every figure."),
    "json": Flag("Output", None, "Print the result as JSON."),
    "log_with": Flag("Output", "TRACKER", "Log healing to tensorboard, wandb or another.", kind="list"),
    "max_kl": Flag("Rarely needed", "X|none", "Exit with 3 if the error is above this.", f"{DEFAULT_MAX_KL}"),
    "allow_state_loss": Flag("Rarely needed", None, "Go on even if part of the training state would be lost."),
    "param_names": Flag(
        "Rarely needed", "FILE", "The optimizer's parameter names in order, if shapes can't tell them."
    ),
    "like": Flag("Rarely needed", "CONVERTED", "Repeat this conversion's choices, so that the two can be merged."),
    "style": Flag(
        "Rarely needed", "|".join(get_args(Style)), "The form of the norm.", "qwen3, which gives a stock class"
    ),
    "init": Flag(
        "Rarely needed", "|".join(get_args(Init)), "How the norms start. rms and ones change the outputs.", "ballast"
    ),
    "headroom": Flag(
        "Rarely needed", "X", "Higher gives a smaller error, and a looser bound on logits.", f"{DEFAULT_HEADROOM:g}"
    ),
}
_TEXT = ("data", "data_dtype", "tokens", "seq_len")
_FINDING = ("tokenizer", "config", "trust_remote_code")
_WRITING = ("out", "device", "dry_run", "overwrite", "max_kl")
_MEASURING = Flag("Your own text", "N", "How many tokens to measure on.", kind="number")
_MODEL = "A folder, a hub id, or an alias such as llama-3-8b."


def _flags(*shared: str, **own: Flag) -> dict[str, Flag]:
    """A command's own come first, and replace shared ones of the same name."""
    return own | {
        name: flag for name, flag in _FLAGS.items() if name in (*shared, "verbose", "json") and name not in own
    }


COMMANDS = {
    "convert": Command(
        "Write a model again with QK-norm, and check it.",
        {"source": ("MODEL", _MODEL)},
        _FLAGS,
    ),
    "inspect": Command(
        "Diagnose a run, or measure a model's attention logits.",
        {"model": ("RUN|MODEL...", "A run's output folder, a model, or several checkpoints.")},
        _flags(
            *_TEXT,
            *_FINDING,
            *("device", "overwrite", "revision"),
            out=Flag("Main options", "FILE", "An HTML page to write."),
            tokens=_MEASURING,
        ),
    ),
    "rescue": Command(
        "Give a diverging run QK-norm, from its last good checkpoint.",
        {"run": ("RUN", "A run's output folder, or one of its checkpoints.")},
        _flags(
            *_TEXT,
            *_FINDING,
            *_WRITING,
            *("allow_state_loss", "param_names"),
            out=Flag("Main options", "NEW_RUN", "The folder in which the run will go on."),
            learning_rate=Flag(
                "Main options",
                "X|auto",
                "Scale the schedule so that X is its top. auto takes the last rate at which the loss was falling.",
                "unchanged",
            ),
            step=Flag("Main options", "N|latest", "The checkpoint to take.", "the latest from before any damage"),
            max_logit=_FLAGS["max_logit"]._replace(group="Rarely needed", default="auto"),
            bias=_FLAGS["bias"]._replace(group="Rarely needed"),
        ),
    ),
    "watch": Command(
        "Run a training command, log its logits, and rescue it if asked.",
        {"command": ("-- COMMAND...", "The command that you train with.")},
        {
            "rescue": Flag("Main options", None, "Add QK-norm to the run if its logits explode."),
            "every": Flag("Main options", "N", "Measure every N optimizer steps.", f"{DEFAULT_EVERY}", "number"),
        },
    ),
    "heal": Command(
        "Shrink a conversion's remaining error with LoRA.",
        {"model": ("CONVERTED", "A model that qkconvert wrote.")},
        _flags(
            *_WRITING,
            *("recipe", "data", "data_dtype", "trust_remote_code", "log_with", "allow_state_loss"),
            tokens=Flag("Your own text", "N", "How many tokens to train on.", "the recipe's", "number"),
            teacher=Flag("Finding the model", "MODEL", "The source.", "the recorded one"),
        ),
    ),
    "revert": Command(
        "Take the norms out again, to ship in the source's architecture.",
        {"model": ("MODEL", "A converted model, trained or not, or an adapter on one.")},
        _flags(
            *_TEXT,
            *_FINDING,
            *_WRITING,
            "revision",
            like=Flag(
                "Rarely needed",
                "SOURCE",
                "Put q and k in this model's coordinates, so that its adapters and merges apply.",
            ),
        ),
    ),
    "verify": Command(
        "Measure how far two models are apart.",
        {
            "source": ("SOURCE", "The model that was converted, or any other."),
            "converted": ("MODEL", "Its conversion, or any model with its vocabulary."),
        },
        _flags(*_TEXT, *_FINDING, "device", "revision", "max_kl", tokens=_MEASURING),
    ),
}
