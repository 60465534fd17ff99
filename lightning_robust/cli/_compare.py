"""`compare`: from two reports to their paired difference and an exit status."""

import argparse
import sys
from pathlib import Path

_NOT_PASSED = 1


def run_compare(words: list[str]) -> int:
    options = _parser().parse_args(words)
    from lightning_robust.audit import compare  # late, so that --help is quick

    comparison = compare(options.a, options.b)
    print(comparison)
    if options.out is not None:
        comparison.save(options.out)
        print(f"The comparison is in {Path(options.out) / 'comparison.html'}")
    reasons = comparison.failures if options.fail_if_worse else []
    for reason in reasons:
        print(f"--fail-if-worse does not pass: {reason}", file=sys.stderr)
    return _NOT_PASSED if reasons else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning-robust compare",
        description="Test whether audit B's clean and robust accuracy differ from audit A's, on the same samples.",
    )
    add = parser.add_argument
    add("a", metavar="A", help="The baseline: an audit's folder, or its report.json.")
    add("b", metavar="B", help="The audit to judge against it.")
    add("--out", metavar="DIR", help="Write comparison.html and comparison.json into this folder.")
    add(
        "--fail-if-worse",
        "--fail_if_worse",
        action="store_true",
        help="Exit with 1 if B's robust or clean accuracy is significantly lower (p < 0.05), or if B is in doubt.",
    )
    return parser
