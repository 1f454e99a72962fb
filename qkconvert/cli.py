"""The command line: parse, call one function, show its result. Nothing heavy is imported until a command runs."""

import argparse
import io
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, get_args

import qkconvert

from .errors import InputError, did_you_mean
from .flags import COMMANDS, Command, Flag, Group
from .options import DEFAULT_EVERY, EXIT_BAD_INPUT, EXIT_CHECK_FAILED, EXIT_INTERRUPTED
from .progress import say

_HELP = """\
Add QK-norm to a trained Llama, Qwen or Mistral model without changing what it says.

usage: qkconvert MODEL --out DIR
       qkconvert COMMAND --help

{commands}
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}.", f"See `{self.prog} --help`.")


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # its encoding may lack a character of a name or a token
    try:
        sys.exit(_dispatch(arguments))
    except InputError as error:
        say(f"Error: {error}", style="red")
        sys.exit(EXIT_BAD_INPUT)


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "--help"
    if first in ("-h", "--help"):
        print(_HELP.format(commands="\n".join(f"  {name:9}{each.summary}" for name, each in COMMANDS.items())), end="")
        return 0 if arguments else EXIT_BAD_INPUT
    if first == "--version":
        print(f"qkconvert {qkconvert.__version__}")
        return 0
    if first not in COMMANDS:
        _refuse_stray_word(first)
    verb, rest = (first, arguments[1:]) if first in COMMANDS else ("convert", arguments)
    parser = _parser(verb, COMMANDS[verb])
    if verb == "watch":
        return _watch(**vars(parser.parse_args(rest)))
    return _run(verb, **vars(parser.parse_intermixed_args(rest)))


def _parser(verb: str, command: Command) -> argparse.ArgumentParser:
    """A flag that is left out is left to the function's default."""
    needs_out = "out" in command.flags and verb != "inspect"
    placeholders = [placeholder for placeholder, _ in command.arguments.values()]
    words = ["[options]", *placeholders] if verb == "watch" else [*placeholders, "[options]"]
    words[-1:-1] = [f"--out {command.flags['out'].value}"] if needs_out else []
    parser = _Parser(
        f"qkconvert {verb}",
        f"%(prog)s {' '.join(words)}",
        command.summary,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name, (placeholder, text) in command.arguments.items():
        count = argparse.REMAINDER if verb == "watch" else "+" if placeholder.endswith("...") else None
        parser.add_argument(name, metavar=placeholder, help=text, nargs=count)
    groups = {title: parser.add_argument_group(title) for title in get_args(Group)}
    for name, flag in command.flags.items():
        spellings = [f"--{name.replace('_', '-')}", *(["-o"] if name == "out" else [])]
        text = f"{flag.help} Default: {flag.default}." if flag.default else flag.help
        groups[flag.group].add_argument(
            *spellings, help=text, required=needs_out and name == "out", **_reading_of(flag)
        )
    return parser


def _reading_of(flag: Flag) -> dict[str, Any]:
    if flag.value is None:
        return {"action": argparse.BooleanOptionalAction if flag.kind == "on or off" else "store_true"}
    action = "append" if flag.kind == "list" else "store"
    return {"action": action, "metavar": flag.value, "type": int if flag.kind == "number" else str}


def _watch(command: list[str], every: int = DEFAULT_EVERY, rescue: bool = False) -> int:
    from .launcher.command import watch

    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise InputError("There is no command to watch.", "Put the command that you train with after --.")
    code = watch(command, every, rescue)
    if code < 0:  # end as the command did
        with suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code


def _run(verb: str, /, json: bool = False, verbose: bool = False, **arguments: Any) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # we report what matters ourselves
    from .output.terminal import show, show_json

    # Resolved first, because the run may replace the working directory.
    out = Path(os.path.realpath(os.path.expanduser(arguments.get("out") or "")))  # noqa: PTH111 - never raises
    try:
        result = getattr(qkconvert, verb)(**arguments)
    except KeyboardInterrupt:
        say("Interrupted." if verb in ("verify", "inspect") else "Interrupted. The same command carries on from here.")
        return EXIT_INTERRUPTED
    if result is None:  # not the main process
        return 0
    if json:
        show_json(result, out)
    else:
        show(result, arguments.get("out", ""), verbose)
    return EXIT_CHECK_FAILED if getattr(result, "passed", None) is False else 0


def _refuse_stray_word(word: str) -> None:
    """A first word that names no model is as likely a mistyped command, so don't ask for `convert`'s flags."""
    from .families.aliases import ALIASES

    if not re.fullmatch(r"\w[\w.-]*", word) or os.path.lexists(word) or word.lower() in ALIASES:
        return
    cause = f"There is no folder, hub id or alias '{word}', and no such command."
    remedy = f"Start with a model's folder, a hub id such as owner/name, or one of {', '.join(COMMANDS)}."
    raise InputError(cause, did_you_mean(word, [*COMMANDS, *ALIASES]) + remedy)
