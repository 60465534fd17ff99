"""Turning what goes wrong into a message and an exit status."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Callable

from lightning_robust.core.frameworks import is_lightning

FAILED, _INTERRUPTED = 2, 130
# jsonargparse lists every type that a value fails to be, and repeats whole sections of the config.
_CLUTTER = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value type|Given value: [{[N]|.*'NoneType'|Expected a path"
    r"|Subclass types expect|a class path \(str\)|a dict with"
    r"|Expected a <class 'collections|Type collections.abc.Callable"
)
_TASKS = "for example, --task Regression, or --task Segmentation --task.ignore_index 255."
# By command and by a part of a message that was written for Python.
_HINTS = {
    ("audit", "InputSpace("): "Here that is --mean with --std, --bounds or --mask.",
    ("audit", 'model="dotted.path"'): "Here that is --submodule.",
    ("audit", "the audit task="): f"Here that is, {_TASKS}",
    ("audit", 'Parser key "task"'): f"Give a class, {_TASKS}",
    ("audit", 'Parser key "attacks"'): "Give classes, as in [{class_path: PGD, init_args: {eps: 4/255}}].",
    ("audit", 'Parser key "metrics"'): "Give classes, as in [AdversarialDistance, {class_path: ..., init_args: ...}].",
    ("audit", 'Parser key "class_names"'): 'Write a list in brackets, as in --class-names "[dogs, cats]".',
    ("audit", 'Parser key "eps"'): "Give a number, or a list in brackets such as [1, 100, 0.5].",
    ("audit", 'Parser key "bounds"'): "Give [lowest, highest], each a number or a list, with -.inf or .inf for none.",
    ("", "subclass of Lightning"): "This command takes classes from `lightning`, not from `pytorch_lightning`.",
}
_PARSERS = ("jsonargparse", "argparse")
_DEBUG = "LIGHTNING_ROBUST_DEBUG"


def exit_status_of(command: str, run: Callable[[], int]) -> int:
    try:
        return run()
    except KeyboardInterrupt:
        print("Interrupted." + (" Run the same command to go on." if command == "audit" else ""), file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get(_DEBUG) or not _explains_itself(error):
            traceback.print_exc()
        else:
            message = str(_behind_the_parser(error))
            hints = [hint for (name, sign), hint in _HINTS.items() if name in ("", command) and sign in message]
            print("error:", _in_one_line(message), *hints, file=sys.stderr)
        return FAILED


def _explains_itself(error: Exception) -> bool:
    """Errors from the user's own code, and from torch, keep their traceback."""
    is_ours = _raised_in(error).startswith(("lightning_robust.", *_PARSERS))
    is_a_refusal = isinstance(error, ValueError | TypeError | ImportError | argparse.ArgumentError)
    is_about_the_setup = isinstance(error, OSError) or is_lightning(
        error, "utilities.exceptions", "MisconfigurationException"
    )
    return is_about_the_setup or (is_ours and is_a_refusal)


def _behind_the_parser(error: BaseException) -> BaseException:
    """The parser wraps a class's own error in one for each other type that the setting could have had."""
    cause: BaseException | None = error
    while cause is not None and _raised_in(cause).startswith(_PARSERS):
        cause = cause.__cause__
    return cause if cause is not None and _raised_in(cause).startswith("lightning_robust.") else error


def _raised_in(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_globals.get("__name__", "") if frames else ""


def _in_one_line(message: str) -> str:
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    return " ".join(dict.fromkeys(lines[:1] + [line for line in lines[1:] if not _CLUTTER.match(line)]))
