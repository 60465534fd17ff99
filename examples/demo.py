"""On digits: an ensemble with SpectralClip, LOTOS and AdvEOAP in turn, a CNN with SoftEquivariance, and an audit."""

import logging
import sys
import warnings

import lightning
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_robust.attacks import PGD
from lightning_robust.audit import audit
from lightning_robust.callbacks import LOTOS, AdvEOAP, RobustnessMonitor, SoftEquivariance, SpectralClip
from lightning_robust.data import DigitsDataModule
from lightning_robust.metrics import (
    AdversarialAccuracy,
    CleanAccuracy,
    EquivarianceError,
    TransferRate,
    TransformedAccuracy,
)
from lightning_robust.modules import StandardCNN

EPS = 0.15
TRANSFER_EPS = 0.1

EXPECTED_WARNINGS = [
    # Lightning's advice for larger jobs. These nets are tiny, and their data is in memory.
    r"The '\w+' does not have many workers",
    r"GPU available but not used",
    # A deprecation in torch that Lightning runs into.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    # A note of the audit, which its printed summary has too.
    r"Masking check '\w+' failed and was answered",
]


class ThreeNets(lightning.LightningModule):
    """An ordinary module, which knows nothing of lightning_robust."""

    def __init__(self) -> None:
        super().__init__()
        self.nets = nn.ModuleList(
            nn.Sequential(
                nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
            )
            for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([net(x) for net in self.nets]).mean(dim=0)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        x, y = batch
        self.log("val/loss", nn.functional.cross_entropy(self(x), y))

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        x, y = batch
        self.log("test/loss", nn.functional.cross_entropy(self(x), y))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def train_and_test(
    module: lightning.LightningModule, callbacks: list[lightning.Callback], metrics: dict[str, Metric], epochs: int
) -> dict[str, float]:
    trainer = lightning.Trainer(
        callbacks=[*callbacks, RobustnessMonitor(metrics)],
        max_epochs=epochs,
        limit_val_batches=0,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    data = DigitsDataModule(batch_size=64)
    trainer.fit(module, data)
    (results,) = trainer.test(module, data, verbose=False)
    return {key.removeprefix("test/"): value for key, value in results.items()}


def compare_ensembles() -> nn.Module:
    """Print a row for each method, and return the ensemble that AdvEOAP trained."""
    print(f"Three members on digits. Test accuracy, clean and under the Triage attack (linf, eps {EPS}),")
    print(f"and how often an attack that fools one member (eps {TRANSFER_EPS}) also fools another.\n")
    print(f"{'':10}{'clean':>8}{'robust':>8}{'transfer':>10}", flush=True)
    metrics = {
        "clean": CleanAccuracy(),
        "robust": AdversarialAccuracy(eps=EPS),
        "transfer": TransferRate(PGD(eps=TRANSFER_EPS)),
    }
    methods = {
        "plain": [],
        "clipped": [SpectralClip(1.0, layers=0)],
        "LOTOS": [LOTOS(weight=0.5, mal=0.3, k=16, max_norm=1.0, layers=0, clip_layers=0)],  # on the first layers
        "AdvEOAP": [AdvEOAP(PGD(eps=EPS, steps=7))],
    }
    for name, callbacks in methods.items():
        lightning.seed_everything(0, verbose=False)
        results = train_and_test(module := ThreeNets(), callbacks, metrics, epochs=20)
        print(f"{name:10}{results['clean']:8.1%}{results['robust']:8.1%}{results['transfer']:10.2f}", flush=True)
    return module


def compare_symmetry() -> None:
    print("\nOne CNN, trained on upright digits without and with SoftEquivariance. Test accuracy, upright and after")
    print("rotations by 90, 180 and 270 degrees, and the relative change of its logits under them.\n")
    print(f"{'':10}{'upright':>8}{'rotated':>8}{'error':>10}", flush=True)
    metrics = {"accuracy": TransformedAccuracy("C4"), "error": EquivarianceError("C4", "relative")}
    for name, callbacks in {"free": [], "soft": [SoftEquivariance("C4", max_error=0.01)]}.items():
        lightning.seed_everything(0, verbose=False)
        module = StandardCNN(in_channels=1, depth=4, lr=1e-2, scheduler="cosine")
        results = train_and_test(module, callbacks, metrics, epochs=10)
        upright, rotated = results["accuracy/clean"], results["accuracy/mean"]
        print(f"{name:10}{upright:8.1%}{rotated:8.1%}{results['error']:10.2f}", flush=True)


def write_report(module: nn.Module) -> None:
    print("\nA quick audit of the AdvEOAP ensemble.\n", flush=True)
    loader = DigitsDataModule().test_dataloader()
    report = audit(module, loader, EPS, name="AdvEOAP on digits", folder="audit", progress=sys.stderr.isatty())
    print(f"{report}\nThe report is in audit/report.html")


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for message in EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    defended = compare_ensembles()
    compare_symmetry()
    write_report(defended)


if __name__ == "__main__":
    main()
