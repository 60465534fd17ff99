"""Peak memory of PGD-20 on ResNet-20, against torchattacks. Run: python -m benchmarks.pgd_memory (Linux)

Each figure comes from a fresh process: how far the resident set's peak rises above its size before the attack.
The goal is no more than torchattacks, and no growth with the number of batches.
"""

import argparse
import ctypes
import logging
import multiprocessing
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torchattacks
from lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import describe_machine, describe_ratio, held_out_images, trained_resnet20
from benchmarks.pgd_speed import EPS, STEP_SIZE, STEPS, attack
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy
from lightning_robust.modules import Classifier

MONITOR_BATCH_SIZE = 128


def torchattacks_pgd(model: nn.Module, x: Tensor, y: Tensor) -> None:
    torchattacks.PGD(model, EPS, STEP_SIZE, STEPS)(x, y)


def monitor_all_batches(model: nn.Module, x: Tensor, y: Tensor) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    monitor = RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(EPS, STEPS, STEP_SIZE))})
    trainer = Trainer(callbacks=[monitor], accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.test(Classifier(model), DataLoader(TensorDataset(x, y), MONITOR_BATCH_SIZE), verbose=False)


def monitor_a_tenth(model: nn.Module, x: Tensor, y: Tensor) -> None:
    monitor_all_batches(model, x[: len(x) // 10], y[: len(x) // 10])


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_peak(work: Callable[..., None], samples: int) -> float:
    model, batch = trained_resnet20(), held_out_images(samples)
    ctypes.CDLL(None).malloc_trim(0)  # or the attack could hide in memory that loading the data left behind
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    work(model, *batch)
    return megabytes("VmHWM") - before


def compare(first: Callable[..., None], second: Callable[..., None], samples: int, rounds: int) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = [pool.apply(added_peak, (work, samples)) for _ in range(rounds) for work in (first, second)]
    top, bottom = peaks[0::2], peaks[1::2]
    print(
        f"{samples} samples: {first.__name__} {statistics.median(top):.0f} MB, "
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
    compare(monitor_all_batches, monitor_a_tenth, 30 * MONITOR_BATCH_SIZE, options.rounds)


if __name__ == "__main__":
    main()
