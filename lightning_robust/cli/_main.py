"""Choosing the command, and turning what goes wrong into a message and an exit status."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Sequence

from lightning_robust import __version__
from lightning_robust._errors import import_extra

_COMMANDS = {
    "fit": "Train a module, with any of the callbacks.",
    "validate": "Run the validation loop, with a RobustnessMonitor's metrics.",
    "test": "Run the test loop, with a RobustnessMonitor's metrics.",
    "audit": "Measure a checkpoint's robustness, and write report.html and report.json.",
}
_FAILED, _INTERRUPTED = 2, 130
# jsonargparse lists every type that a value fails to be, and repeats whole sections of the config.
_CLUTTER = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value type|Given value: [{[N]|.*'NoneType'|Expected a path"
)
# By command and by a part of a message that was written for Python.
_HINTS = {
    ("audit", "InputSpace("): "Here that is --mean with --std, or --bounds.",
    ("audit", 'model="dotted.path"'): "Here that is --submodule.",
    ("", "subclass of Lightning"): "This command takes classes from `lightning`, not from `pytorch_lightning`.",
}
_DEBUG = "LIGHTNING_ROBUST_DEBUG"


def main(args: Sequence[str] | None = None) -> int:
    """Run `lightning-robust` with `args`, or those of the process, and return its exit status.

    That is 0, or 1 for an audit below `--fail-under`, or 2 after an error.
    """
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser("lightning-robust", epilog="For its options, run: lightning-robust COMMAND --help")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    if os.getcwd() not in sys.path:  # for the user's own classes
        sys.path.append(os.getcwd())
    try:
        return _run(command, args[1:])
    except KeyboardInterrupt:
        print("Interrupted." + (" Run the same command to go on." if command == "audit" else ""), file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get(_DEBUG) or not _explains_itself(error):
            traceback.print_exc()
        else:
            hints = [hint for (name, sign), hint in _HINTS.items() if name in ("", command) and sign in str(error)]
            print("error:", _in_one_line(str(error)), *hints, file=sys.stderr)
        return _FAILED


def _run(command: str, args: list[str]) -> int:
    import_extra("jsonargparse", "cli")
    # Imported late, so that --help is quick and a missing extra gets its message.
    if command == "audit":
        from lightning_robust.cli._audit import run_audit

        return run_audit(args)
    from lightning_robust.cli._trainer import run_trainer

    run_trainer(command, args)
    return 0


def _explains_itself(error: Exception) -> bool:
    """Errors from the user's own code, and from torch, keep their traceback."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith(("lightning_robust.", "jsonargparse", "argparse"))
    is_a_refusal = isinstance(error, ValueError | TypeError | ImportError | argparse.ArgumentError)
    is_about_the_setup = isinstance(error, OSError) or type(error).__name__ == "MisconfigurationException"
    return is_about_the_setup or (is_ours and is_a_refusal)


def _in_one_line(message: str) -> str:
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    return " ".join(dict.fromkeys(lines[:1] + [line for line in lines[1:] if not _CLUTTER.match(line)]))
