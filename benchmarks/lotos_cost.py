"""Time and memory of LOTOS on 3 ResNet-18, against plain training. Run: python -m benchmarks.lotos_cost (Linux)

The goal is at most 1.10 times the time over a whole clipping period, and 1.15 times the memory.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from benchmarks.common import (
    added_peak,
    cifar_shaped,
    describe_machine,
    describe_ratio,
    in_fresh_process,
    quiet_trainer,
)
from lightning_robust.callbacks import LOTOS
from lightning_robust.data import FashionMNISTDataModule
from lightning_robust.modules import EnsembleClassifier
from lightning_robust.nets import resnet18
from lightning_robust.spectral import estimate_singular, find_operators

BATCH_SIZE = 128
PAPER = {"weight": 0.05, "mal": 0.8, "max_norm": 1.0}


def ensemble() -> EnsembleClassifier:
    torch.manual_seed(0)
    members = [resnet18(mean=0.286, std=0.353) for _ in range(3)]
    return EnsembleClassifier(members, optimizer="sgd", lr=0.1, weight_decay=5e-4)


def batches(count: int) -> DataLoader:
    x, y = cifar_shaped(FashionMNISTDataModule().train_dataloader(), count * BATCH_SIZE)
    return DataLoader(list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True)), batch_size=None)


class Stopwatch(Callback):
    """Times each step, and calls `pause` between two."""

    def __init__(self, pause: Callable[[LightningModule, list[float]], object]) -> None:
        self.pause = pause
        self.seconds: list[float] = []

    def on_train_start(self, *_: object) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        self.pause(module, self.seconds)
        self.start = time.perf_counter()


def train_plainly(pipe: Connection, steps: int) -> None:
    """One step on each request. It has its own process, since two runs on one heap change each other's page faults."""

    def report_and_wait(_: LightningModule, seconds: list[float]) -> None:
        pipe.send(seconds[-1])
        pipe.recv()

    quiet_trainer(Stopwatch(report_and_wait), max_epochs=1).fit(ensemble(), batches(steps))


def compare_time(period: int, plain_every: int) -> None:
    pipe, far_end = multiprocessing.Pipe()
    peer = multiprocessing.get_context("spawn").Process(target=train_plainly, args=(far_end, period + 2), daemon=True)
    peer.start()
    pipe.recv()  # the first step also sets up buffers
    plain_seconds, norms = [], []

    def between_steps(module: LightningModule, seconds: list[float]) -> None:
        if len(seconds) % plain_every == 0:
            pipe.send("step")
            plain_seconds.append(pipe.recv())
        if len(seconds) == period - 1:
            operators = find_operators(module.members[0], torch.zeros(2, 3, 32, 32)).values()
            norms.extend(estimate_singular(operator).values.item() for operator in operators)

    watch = Stopwatch(between_steps)
    quiet_trainer(LOTOS(**PAPER, every_n_steps=period), watch, max_steps=period + 1).fit(
        ensemble(), batches(period + 2)
    )
    peer.kill()  # Lightning catches SIGTERM
    first, *steps = watch.seconds
    plain = statistics.mean(plain_seconds)
    print(f"plain step {plain:.2f} s, standard deviation {statistics.stdev(plain_seconds):.2f} s. With LOTOS:")
    print(f"  mean of {period} steps with one full clip  {statistics.mean(steps) / plain:.3f}x")
    print(f"  the step that clips  {steps[period - 2] / plain:.2f}x; the first step of a run  {first / plain:.2f}x")
    print(f"norms of one member just before that clip: median {statistics.median(norms):.2f}, largest {max(norms):.2f}")


def peak_of_training(with_lotos: bool) -> float:
    """Three steps, which with LOTOS all clip. The weights and the optimiser's state count on both sides."""
    callbacks = [LOTOS(**PAPER, every_n_steps=1)] if with_lotos else []
    data, trainer = batches(3), quiet_trainer(*callbacks, max_epochs=1)
    return added_peak(lambda: trainer.fit(ensemble(), data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--period", type=int, default=LOTOS().every_n_steps)
    parser.add_argument("--plain-every", type=int, default=3, help="time a plain step after every n-th LOTOS step")
    parser.add_argument("--memory-rounds", type=int, default=2)
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    compare_time(options.period, options.plain_every)
    peaks = [in_fresh_process(peak_of_training, side) for _ in range(options.memory_rounds) for side in (True, False)]
    if peaks:
        ours, plain = peaks[0::2], peaks[1::2]
        print(f"peak memory {statistics.median(ours):.0f} MB against {statistics.median(plain):.0f} MB, ", end="")
        print(describe_ratio(ours, plain))


if __name__ == "__main__":
    main()
