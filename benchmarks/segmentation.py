"""Attacks on a small segmenter, and what adversarial training buys it. Run: python -m benchmarks.segmentation

The goals: the default attack leaves no more pixel accuracy than a hand-written PGD on the cross-entropy with as many
steps, and adversarial training raises mIoU under attack.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_jaccard_index

from benchmarks.common import describe_machine, quiet_trainer, with_cached_weights
from benchmarks.fashion import ShuffledBatches, fashion
from lightning_robust.attacks import APGD, PGD, SEA
from lightning_robust.callbacks import AdversarialTraining, FastAdversarialTraining
from lightning_robust.tasks import Segmentation

SIZE, GARMENTS, CLASSES, VOID = 48, 2, 11, 255
EPS, STEPS = 0.05, 20

AttackFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]


def scenes(split: str, count: int) -> tuple[Tensor, Tensor]:
    """Garments at random places on a noisy floor. Class 0 is the floor, and a garment's faintest pixels are ignored."""
    garments, labels = fashion(split, GARMENTS * count)
    generator = torch.Generator().manual_seed(0)
    images = 0.2 * torch.rand(count, 1, SIZE, SIZE, generator=generator)
    masks = torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    for number, (garment, label) in enumerate(zip(garments[:, 0], labels, strict=True)):
        top, left = torch.randint(SIZE - 27, (2,), generator=generator).tolist()
        image, mask = (each[number % count, ..., top : top + 28, left : left + 28] for each in (images, masks))
        image.copy_(torch.where(garment > 0.05, garment, image))
        mask[garment > 0.05], mask[garment > 0.15] = VOID, label + 1
    return images, masks


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.fine = _block(1, 12)
        self.coarse = nn.Sequential(
            *(_block(12, 24, 2), _block(24, 48, 2), _block(48, 48), _block(48, 48, dilation=2)),
            nn.Conv2d(48, CLASSES, 1),
        )
        self.detail = nn.Conv2d(12, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return F.interpolate(self.coarse(fine), x.shape[2:], mode="bilinear") + self.detail(fine)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=VOID)

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.Adam(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


METHODS: dict[str, Callable[[], list[Callback]]] = {
    "plain": list,
    "AdversarialTraining": lambda: [AdversarialTraining(PGD(EPS, steps=3))],
    "FastAdversarialTraining": lambda: [FastAdversarialTraining(EPS)],
}


def train(module: Segmenter, method: str, count: int, epochs: int, seed: int) -> Segmenter:
    quiet_trainer(*METHODS[method](), max_epochs=epochs).fit(module, ShuffledBatches(*scenes("train", count), 32, seed))
    return module.eval()


def trained(method: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    module = Segmenter()
    return with_cached_weights(module, f"segmenter-{method}-{seed}.pt", lambda: train(module, method, 6400, 3, seed))


def pgd_by_hand(model: nn.Module, x: Tensor, masks: Tensor) -> Tensor:
    delta = EPS * (2 * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) - 1)
    for _ in range(STEPS):
        inputs = (x + delta).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), masks, ignore_index=VOID), inputs)
        delta = (inputs.detach() - x + EPS / 4 * gradient.sign()).clamp(-EPS, EPS)
    return (x + delta).clamp(0, 1)


ATTACKS: dict[str, AttackFunction] = {
    "clean": lambda model, x, masks: x,
    "PGD-20 by hand": pgd_by_hand,
    "PGD-20": PGD(EPS, STEPS, task=Segmentation(VOID)),
    "APGD-100": APGD(EPS, task=Segmentation(VOID)),
    "SEA": SEA(EPS, task=Segmentation(VOID)),
}


def scores(model: nn.Module, attack: str, x: Tensor, masks: Tensor) -> tuple[float, float]:
    """Pixel accuracy and mIoU."""
    predicted = model(ATTACKS[attack](model, x, masks)).argmax(dim=1)
    accuracy = multiclass_accuracy(predicted, masks, CLASSES, "micro", ignore_index=VOID)
    return accuracy.item(), multiclass_jaccard_index(predicted, masks, CLASSES, ignore_index=VOID).item()


def with_scaled_logits(module: Segmenter, factor: float) -> Segmenter:
    """The same predictions, with a cross-entropy that saturates or is flat."""
    scaled = copy.deepcopy(module)
    for parameter in (*scaled.coarse[-1].parameters(), *scaled.detail.parameters()):
        parameter.data *= factor
    return scaled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--scenes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    options = parser.parse_args()
    print(describe_machine())
    x, masks = scenes(options.split, options.scenes)
    models = {method: trained(method, options.seed) for method in options.methods}
    models |= {f"plain, logits times {factor}": with_scaled_logits(models["plain"], factor) for factor in (100, 0.01)}
    for name, model in models.items():
        for attack in options.attacks:
            start = time.perf_counter()
            accuracy, mean_iou = scores(model, attack, x, masks)
            seconds = time.perf_counter() - start
            print(f"{name}, {attack}: pixel accuracy {accuracy:.1%}, mIoU {mean_iou:.1%}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
