"""Choosing the command."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_robust import __version__
from lightning_robust.cli._audit_help import EXAMPLE, exit_with_help_if_asked
from lightning_robust.cli._failures import exit_status_of
from lightning_robust.core.errors import import_extra

_COMMANDS = {
    "fit": "Train a module, with any of the callbacks.",
    "validate": "Run the validation loop, with a RobustnessMonitor's metrics.",
    "test": "Run the test loop, with a RobustnessMonitor's metrics.",
    "audit": "Measure the robustness of a checkpoint or a pretrained model, and write report.html and report.json.",
    "compare": "Test whether one audit's result differs from another's, on the same samples.",
}


def main(args: Sequence[str] | None = None) -> int:
    """Run `lightning-robust` with `args`, or those of the process, and return its exit status.

    That is 0, or 1 for a result that does not pass `--fail-under` or `--fail-if-worse`, or 2 after an error.
    """
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(
        "lightning-robust",
        description=f"For a first report:\n  {EXAMPLE}",
        epilog="For a command's options, run: lightning-robust COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    if os.getcwd() not in sys.path:  # for the user's own classes
        sys.path.append(os.getcwd())
    return exit_status_of(command, lambda: _run(command, args[1:]))


def _run(command: str, args: list[str]) -> int:
    # Imported late, so that --help is quick and a missing extra gets its message.
    if command == "compare":
        from lightning_robust.cli._compare import run_compare

        return run_compare(args)
    if command == "audit":
        exit_with_help_if_asked(args)
    import_extra("jsonargparse", "cli")
    if command == "audit":
        from lightning_robust.cli._audit import run_audit

        return run_audit(args)
    from lightning_robust.cli._trainer import run_trainer

    run_trainer(command, args)
    return 0
