"""A segmenter under attack and under rotation. The data are generated: bars, which all lie flat, and squares."""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import JaccardIndex

from lightning_robust.attacks import PGD, SEA
from lightning_robust.callbacks import AdversarialTraining, RobustnessMonitor, SoftEquivariance
from lightning_robust.metrics import EquivarianceError, UnderAttack, UnderTransform

SIZE, EPS = 16, 0.1
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
COLUMNS = {"mIoU": "test/c4/clean", "attacked": "test/sea", "rotated": "test/c4/transformed", "error": "test/error"}


def shapes(count: int) -> DataLoader:
    """Noisy images in [0, 1], and for each pixel 0 (background), 1 (a bar) or 2 (a square)."""
    masks = torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    for mask in masks:
        for label, (height, width) in enumerate([(2, 9), (5, 5)], start=1):
            top, left = torch.randint(SIZE - height, ()), torch.randint(SIZE - width, ())
            mask[top : top + height, left : left + width] = label
    images = 0.25 + 0.5 * (masks > 0).unsqueeze(1) + 0.1 * torch.randn(count, 1, SIZE, SIZE)
    return DataLoader(TensorDataset(images.clamp(0, 1), masks), 16)


class Segmenter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 12, 5, padding=2), nn.ReLU(), nn.Conv2d(12, 12, 5, padding=2), nn.ReLU()),
            nn.Conv2d(12, 3, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.net(2 * x - 0.5)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    test_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def run(*callbacks: lightning.Callback, epochs: int, samples: int, steps: int) -> dict[str, float]:
    """The task is read from the step, so neither the attacks nor the metrics are told of it."""
    torch.manual_seed(0)
    miou = JaccardIndex("multiclass", num_classes=3)
    metrics = {
        "sea": UnderAttack(miou, SEA(EPS, steps)),
        "c4": UnderTransform(miou, "C4"),
        "error": EquivarianceError("C4", "kl"),
    }
    module, train, test = Segmenter(), shapes(10 * samples), shapes(samples)
    lightning.Trainer(callbacks=list(callbacks), max_epochs=epochs, **QUIET).fit(module, train)
    (logged,) = lightning.Trainer(callbacks=RobustnessMonitor(metrics), **QUIET).test(module, test, verbose=False)
    return {column: logged[key] for column, key in COLUMNS.items()}


def compare(epochs: int = 6, samples: int = 64, steps: int = 50) -> dict[str, dict[str, float]]:
    methods = {
        "plain": [],
        "adversarial": [AdversarialTraining(PGD(EPS, steps=3), warmup_epochs=2)],
        "soft": [SoftEquivariance("C4", max_error=0.05)],
    }
    return {name: run(*each, epochs=epochs, samples=samples, steps=steps) for name, each in methods.items()}


if __name__ == "__main__":
    results = compare()
    print(f"\n{'':12}" + "".join(f"{column:>10}" for column in COLUMNS))
    for name, row in results.items():
        print(f"{name:12}" + "".join(f"{value:10.3f}" for value in row.values()))
