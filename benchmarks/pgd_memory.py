"""Peak memory of PGD-20 on ResNet-20, against torchattacks. Run: python -m benchmarks.pgd_memory (Linux)

Each figure comes from a fresh process: how far the resident set's peak rises above its size before the attack.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torchattacks
from torch import Tensor, nn

from benchmarks.common import describe_machine, describe_ratio, held_out_images, trained_resnet20
from benchmarks.pgd_evaluation import ours
from benchmarks.pgd_speed import EPS, STEP_SIZE, STEPS, attack

EVALUATION_EPS = 2 / 255


def torchattacks_pgd(model: nn.Module, x: Tensor, y: Tensor) -> None:
    torchattacks.PGD(model, EPS, STEP_SIZE, STEPS)(x, y)


def evaluate_4_batches(model: nn.Module, x: Tensor, y: Tensor) -> None:
    ours(model, [(x, y)] * 4, EVALUATION_EPS)


def evaluate_40_batches(model: nn.Module, x: Tensor, y: Tensor) -> None:
    ours(model, [(x, y)] * 40, EVALUATION_EPS)


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_peak(work: Callable[..., None], batch_size: int) -> float:
    model, batch = trained_resnet20(), held_out_images(batch_size)
    ctypes.CDLL(None).malloc_trim(0)  # or the attack could hide in memory that loading the data left behind
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    work(model, *batch)
    return megabytes("VmHWM") - before


def compare(first: Callable[..., None], second: Callable[..., None], batch_size: int, rounds: int) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = [pool.apply(added_peak, (work, batch_size)) for _ in range(rounds) for work in (first, second)]
    top, bottom = peaks[0::2], peaks[1::2]
    print(
        f"batch {batch_size}: {first.__name__} {statistics.median(top):.0f} MB, "
        f"{second.__name__} {statistics.median(bottom):.0f} MB, ratio {describe_ratio(top, bottom)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 128, 512])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    trained_resnet20()  # trains here if it has to, not in a measured process
    print(describe_machine())
    for batch_size in options.batch_sizes:
        compare(attack, torchattacks_pgd, batch_size, options.rounds)
    compare(evaluate_40_batches, evaluate_4_batches, 128, options.rounds)


if __name__ == "__main__":
    main()
