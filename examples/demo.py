"""Train a three-member ensemble on digits without and with AdvEOAP, and compare the two under attack."""

import logging
import warnings

import lightning
import torch
from torch import Tensor, nn

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AdvEOAP, RobustnessMonitor
from lightning_robust.data import DigitsDataModule
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy

EPS = 0.15
EPOCHS = 20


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

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        x, y = batch
        self.log("test/loss", nn.functional.cross_entropy(self(x), y))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def train_and_test(*callbacks: lightning.Callback, epochs: int = EPOCHS) -> tuple[float, float]:
    """Clean and PGD accuracy on the test set."""
    lightning.seed_everything(0, verbose=False)
    attack = PGD(eps=EPS, steps=50, restarts=5)
    monitor = RobustnessMonitor({"clean": CleanAccuracy(), "pgd": AdversarialAccuracy(attack)})
    trainer = lightning.Trainer(
        callbacks=[*callbacks, monitor],
        max_epochs=epochs,
        limit_val_batches=0,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    module, data = ThreeNets(), DigitsDataModule(batch_size=64)
    trainer.fit(module, data)
    (figures,) = trainer.test(module, data, verbose=False)
    return figures["test/clean"], figures["test/pgd"]


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    print(f"Three members on digits. Test accuracy, clean and under PGD (linf, eps {EPS}, 50 steps, 5 restarts).\n")
    print(f"{'':10}{'clean':>8}{'PGD':>8}", flush=True)
    for name, callbacks in {"plain": [], "AdvEOAP": [AdvEOAP(PGD(eps=EPS, steps=7))]}.items():
        clean, robust = train_and_test(*callbacks)
        print(f"{name:10}{clean:8.1%}{robust:8.1%}", flush=True)


if __name__ == "__main__":
    main()
