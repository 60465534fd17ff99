"""Peak memory on 8x3x512x512 with 21 classes. Run: python -m benchmarks.segmentation_memory (Linux)

Each result comes from a fresh process: how far the resident set's peak rises above its size before the Trainer runs.
The goal is at most 1.2 times the peak of plain training.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from unittest.mock import patch

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from benchmarks.common import added_peak, describe_machine, describe_ratio, in_fresh_process, quiet_trainer
from lightning_robust.attacks import PGD, SEA
from lightning_robust.callbacks import AdversarialTraining, FastAdversarialTraining, RobustnessMonitor
from lightning_robust.metrics import UnderAttack

BATCH, SIZE, CLASSES, VOID, EPS = 8, 512, 21, 255, 4 / 255


class Segmenter(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        output = self.net((batch[0] - 0.45) / 0.25)
        logits = output["out"] if isinstance(output, dict) else F.interpolate(output, SIZE, mode="bilinear")
        return F.cross_entropy(logits, batch[1], ignore_index=VOID)

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


NETS: dict[str, Callable[[], nn.Module]] = {
    # Its logits are nearly all of its memory, which is the hardest case.
    "two layers": lambda: nn.Sequential(nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.Conv2d(16, CLASSES, 1)),
    "LR-ASPP": lambda: lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES),
}


def monitor(attack: PGD | SEA) -> Callback:
    return RobustnessMonitor({"mIoU": UnderAttack(MulticlassJaccardIndex(CLASSES, ignore_index=VOID), attack)})


CASES: dict[str, Callable[[], Callback]] = {
    "AdversarialTraining": lambda: AdversarialTraining(PGD(EPS, steps=2)),
    "FastAdversarialTraining": lambda: FastAdversarialTraining(EPS),
    "UnderAttack with PGD": lambda: monitor(PGD(EPS, steps=2)),
    "UnderAttack with SEA": lambda: monitor(SEA(EPS, steps=4)),
}


def peak_of(net: str, case: str | None, is_whole: bool, batches: int) -> float:
    torch.manual_seed(0)
    x, masks = torch.rand(BATCH, 3, SIZE, SIZE), torch.randint(CLASSES, (BATCH, SIZE, SIZE))
    masks[:, :8] = VOID
    module, loader = (
        Segmenter(NETS[net]()),
        DataLoader(TensorDataset(x, masks), BATCH, sampler=list(range(BATCH)) * batches),
    )
    callbacks = [] if case is None else [CASES[case]()]
    trainer = quiet_trainer(*callbacks, max_epochs=1)
    run = trainer.validate if any(isinstance(each, RobustnessMonitor) for each in callbacks) else trainer.fit
    settings = {"verbose": False} if run == trainer.validate else {}
    with patch("lightning_robust.core.probe.probed_model.is_sharded", lambda _: True) if is_whole else nullcontext():
        return added_peak(lambda: run(module, loader, **settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", default=list(NETS))
    parser.add_argument("--cases", nargs="+", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=8, help="the checks keep samples of as many")
    parser.add_argument("--whole", action="store_true", help="never split the batch, as off the CPU")
    options = parser.parse_args()
    print(describe_machine())
    for net in options.nets:
        cases = [None, *options.cases]
        rounds = [
            [in_fresh_process(peak_of, net, case, options.whole, options.batches) for case in cases]
            for _ in range(options.rounds)
        ]
        plain, *others = map(list, zip(*rounds, strict=True))
        print(f"{net}, plain training: {statistics.median(plain):.0f} MB")
        for case, peaks in zip(options.cases, others, strict=True):
            print(f"{net}, {case}: {statistics.median(peaks):.0f} MB, {describe_ratio(peaks, plain)}", flush=True)


if __name__ == "__main__":
    main()
