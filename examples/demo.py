"""Train a three-member ensemble on digits plainly, with clipping, with LOTOS and with AdvEOAP, and attack each."""

import logging
import warnings

import lightning
import torch
from torch import Tensor, nn

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, AdvEOAP, RobustnessMonitor, SpectralClip
from lightning_robust.data import DigitsDataModule
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy, TransferRate

EPS = 0.15
TRANSFER_EPS = 0.1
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


def train_and_test(*callbacks: lightning.Callback, epochs: int = EPOCHS) -> tuple[float, float, float]:
    """Clean accuracy, PGD accuracy and the transfer rate between members, on the test set."""
    lightning.seed_everything(0, verbose=False)
    attack = PGD(eps=EPS, steps=50, restarts=5)
    transfer = TransferRate(PGD(eps=TRANSFER_EPS))
    monitor = RobustnessMonitor({"clean": CleanAccuracy(), "pgd": AdversarialAccuracy(attack), "transfer": transfer})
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
    return figures["test/clean"], figures["test/pgd"], figures["test/transfer"]


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    print(f"Three members on digits. Test accuracy, clean and under PGD (linf, eps {EPS}, 50 steps, 5 restarts),")
    print(f"and how often an attack that fools one member (eps {TRANSFER_EPS}) also fools another.\n")
    print(f"{'':10}{'clean':>8}{'PGD':>8}{'transfer':>10}", flush=True)
    methods = {
        "plain": [],
        "clipped": [SpectralClip(layers=0)],
        "LOTOS": [LOTOS(weight=0.5, mal=0.3, k=16, layers=0, clip_layers=0)],  # on each member's first layer
        "AdvEOAP": [AdvEOAP(PGD(eps=EPS, steps=7))],
    }
    for name, callbacks in methods.items():
        clean, robust, transfer = train_and_test(*callbacks)
        print(f"{name:10}{clean:8.1%}{robust:8.1%}{transfer:10.2f}", flush=True)


if __name__ == "__main__":
    main()
