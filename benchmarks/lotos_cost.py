"""Time and memory of LOTOS on 3 ResNet-18, against plain training. Run: python -m benchmarks.lotos_cost (Linux)

The goal is at most 1.10 times the time over a whole clipping period, and 1.15 times the memory.
"""

import argparse
import statistics
import time

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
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


def ensemble() -> EnsembleClassifier:
    torch.manual_seed(0)
    members = [resnet18(mean=0.286, std=0.353) for _ in range(3)]
    return EnsembleClassifier(members, optimizer="sgd", lr=0.1, weight_decay=5e-4)


def batches(count: int) -> DataLoader:
    x, y = cifar_shaped(FashionMNISTDataModule().train_dataloader(), count * BATCH_SIZE)
    return DataLoader(list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True)), batch_size=None)


class Stopwatch(Callback):
    """Times each step from the end of the last, and now and then a plain step in a bare torch loop between two."""

    def __init__(self, period: int, plain_every: int) -> None:
        self.period, self.plain_every = period, plain_every
        self.module = ensemble()
        self.optimizer = self.module.configure_optimizers()
        self.lotos_seconds: list[float] = []
        self.plain_seconds: list[float] = []
        self.norms_before_clip: list[float] = []

    def on_train_start(self, *_: object) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: tuple[Tensor, Tensor], index: int
    ) -> None:
        self.lotos_seconds.append(time.perf_counter() - self.start)
        x, y = batch
        if index % self.plain_every == 0:
            start = time.perf_counter()
            self.optimizer.zero_grad()
            sum(nn.functional.cross_entropy(member(x), y) for member in self.module.members).backward()
            self.optimizer.step()
            self.plain_seconds.append(time.perf_counter() - start)
        if trainer.global_step == self.period - 1:
            operators = find_operators(module.members[0], x[:2]).values()
            self.norms_before_clip = [estimate_singular(operator).values.item() for operator in operators]
        self.start = time.perf_counter()


def compare_time(period: int, plain_every: int) -> None:
    watch = Stopwatch(period, plain_every)
    quiet_trainer(LOTOS(every_n_steps=period), watch, max_steps=period + 1).fit(ensemble(), batches(period + 2))
    first, *steps = watch.lotos_seconds
    plain = statistics.mean(watch.plain_seconds[1:])  # the first of each also sets up buffers
    print(f"plain step {plain:.2f} s. Against it, with LOTOS:")
    print(f"  mean of {period} steps with one clip  {statistics.mean(steps) / plain:.3f}x")
    print(f"  the step that clips  {steps[period - 2] / plain:.2f}x; the first step of a run  {first / plain:.2f}x")
    norms = watch.norms_before_clip
    print(f"norms of one member just before that clip: median {statistics.median(norms):.2f}, largest {max(norms):.2f}")


def peak_of_training(with_lotos: bool) -> float:
    """Three steps, which with LOTOS all clip. The weights and the optimiser's state count on both sides."""
    data, trainer = batches(3), quiet_trainer(*([LOTOS(every_n_steps=1)] if with_lotos else []), max_epochs=1)
    return added_peak(lambda: trainer.fit(ensemble(), data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--period", type=int, default=LOTOS().every_n_steps)
    parser.add_argument("--plain-every", type=int, default=4, help="time a plain step after every n-th LOTOS step")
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
