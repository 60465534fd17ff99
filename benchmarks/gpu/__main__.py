"""Attacks and training steps on ResNet-18 on a GPU, beside torchattacks and loops written by hand.

Run: python -m benchmarks.gpu. It downloads nothing, and ends within 8 minutes. Without a GPU it runs at a tiny size.
"""

import argparse
import sys
import time
import traceback
from contextlib import suppress

import torch

from benchmarks.common import describe_machine
from benchmarks.gpu import attacks, training
from benchmarks.gpu.measuring import OutOfTime, compare, time_limit
from benchmarks.gpu.subject import FULL, TINY, Size, Subject

NO_GPU = "No GPU was found: this is a tiny run on the CPU, and its figures say nothing about speed."

# Each gets its share of the time that is left.
COMPARISONS = [
    (attacks.pgd_with_every_step, 2),
    (attacks.pgd_with_early_stop, 2),
    (training.adversarial_training, 2),
    (training.adveoap, 3),
    (training.lotos, 3),
    (attacks.triage, 5),
]


def run(size: Size, device: torch.device, seconds: float, rounds: int) -> bool:
    """Whether nothing raised. One comparison's error does not cost the figures of the others."""
    end, subject, has_passed = time.monotonic() + seconds, Subject(size, device), True
    with suppress(OutOfTime), time_limit(seconds / 10):
        subject.train()
    with suppress(OutOfTime), time_limit(seconds / 20):
        subject.choose_eps()
    print(f"{size.name} on synthetic images of {size.side} by {size.side}; linf, eps {255 * subject.eps:.1f}/255")
    for index, (build, share) in enumerate(COMPARISONS):
        allowed = (end - time.monotonic()) * share / sum(share for _, share in COMPARISONS[index:])
        try:
            print(f"\n{compare(build(subject), device, allowed, rounds)}", flush=True)
        except Exception:
            print(f"\n{build.__name__} failed:\n{traceback.format_exc()}", flush=True)
            has_passed = False
    return has_passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=420, help="work that would take longer is cut off")
    parser.add_argument("--rounds", type=int, default=5, help="the most that follow the warm-up")
    options = parser.parse_args(arguments)
    has_gpu = torch.cuda.is_available()
    print(describe_machine("cuda") if has_gpu else f"{NO_GPU}\n{describe_machine()}")
    if attacks.torchattacks is None:
        print("torchattacks is not installed, so it is left out.")
    has_passed = run(
        FULL if has_gpu else TINY, torch.device("cuda:0" if has_gpu else "cpu"), options.seconds, options.rounds
    )
    if not has_gpu:
        print(f"\n{NO_GPU}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
