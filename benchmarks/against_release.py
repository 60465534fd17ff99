"""Ordinary models under this code and under an earlier commit. Run: python -m benchmarks.against_release

Each side has a process of its own, and the two alternate. The goal is that looking for hidden gradients, randomness
and members costs a model that has none nothing that can be measured.
"""

import argparse
import copy
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.pool import Pool
from pathlib import Path

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.common import (
    describe_machine,
    describe_ratio,
    held_out_images,
    quiet_trainer,
    time_interleaved,
    trained_resnet20,
)
from benchmarks.small_models import fashion_images, small_cnn
from lightning_robust import Ensemble
from lightning_robust import __file__ as package_file
from lightning_robust.attacks import FGSM, PGD
from lightning_robust.callbacks import AdversarialTraining
from lightning_robust.metrics import AdversarialAccuracy

RELEASE = "d6be258"  # 0.1.0


def evaluation(model: nn.Module, x: Tensor, y: Tensor, attack: FGSM | PGD) -> float:
    metric = AdversarialAccuracy(attack)
    for batch in zip(x.split(128), y.split(128), strict=True):
        metric.update(model, *batch)
    return round(metric.compute().item(), 4)


def training(model: nn.Module, x: Tensor, y: Tensor, attack: FGSM | PGD) -> None:
    for number, batch in enumerate(zip(x.split(128), y.split(128), strict=True)):
        attack.for_training(0, number)(model, *batch)


class _Module(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).train()

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def epoch(model: nn.Module, x: Tensor, y: Tensor, attack: PGD) -> None:
    batches = DataLoader(list(zip(x.split(128), y.split(128), strict=True)), batch_size=None)
    quiet_trainer(AdversarialTraining(attack), max_epochs=1).fit(_Module(model), batches)


@cache
def cases() -> dict[str, Callable[[], float | None]]:
    resnet, cnn = (trained_resnet20(), *held_out_images(512)), (small_cnn(), *fashion_images(4096))
    ensemble = Ensemble([small_cnn(seed=seed) for seed in range(3)]), *fashion_images(2048)
    return {
        "ResNet-20, PGD-20 in a metric": partial(evaluation, *resnet, PGD(4 / 255)),
        "ResNet-20, PGD-10 for training": partial(training, *resnet, PGD(4 / 255, 10)),
        "Small CNN, PGD-20 in a metric": partial(evaluation, *cnn, PGD(0.03)),
        "Small CNN, FGSM in a metric": partial(evaluation, *cnn, FGSM(0.03)),
        "Small CNN, PGD-10 for training": partial(training, *cnn, PGD(0.03, 10)),
        "Small CNN, an epoch of AdversarialTraining with PGD-3": partial(epoch, *cnn, PGD(0.03, 3)),
        "Mean logits of 3 CNNs, PGD-20 in a metric": partial(evaluation, *ensemble, PGD(0.03)),
    }


def run(name: str) -> float | None:
    torch.manual_seed(0)
    return cases()[name]()


def package_folder() -> Path:
    return Path(package_file).parent.parent


def worker_in(folder: Path) -> Pool:
    """A spawned process starts with its parent's import path."""
    sys.path.insert(0, str(folder))
    pool = multiprocessing.get_context("spawn").Pool(1)
    sys.path.pop(0)
    if pool.apply(package_folder) != folder:
        raise RuntimeError(f"The worker did not import the package from {folder}.")
    return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    options = parser.parse_args()
    names = [name for name in cases() if options.only in name]  # trains the models once, for both sides
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit, "lightning_robust"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with worker_in(package_folder()) as now, worker_in(Path(folder)) as before:
            for name in names:
                runs = {"now": partial(now.apply, run, (name,)), "before": partial(before.apply, run, (name,))}
                accuracies = [each() for each in runs.values()]  # also builds the kernels
                seconds = time_interleaved(runs, options.rounds)
                print(
                    f"{name}: {describe_ratio(seconds['now'], seconds['before'])} the earlier "
                    f"{statistics.median(seconds['before']):.2f} s. Accuracy now and before: {accuracies}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
