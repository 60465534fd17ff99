"""Adversarial training on a real table: scikit-learn's 569 breast tumours, with 30 measurements of each."""

import lightning
import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import InputSpace
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AdversarialTraining
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy

SHARE_OF_SPREAD = 0.5


class Diagnosis(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def compare(seed: int = 0) -> dict[str, dict[str, float]]:
    table = load_breast_cancer()
    train, test, train_y, test_y = train_test_split(
        table.data, table.target, test_size=0.3, stratify=table.target, random_state=seed
    )
    # Radii and bounds are in each column's own units. No measurement can be negative, and those of texture are trusted.
    eps = SHARE_OF_SPREAD * train.std(axis=0)
    may_change = ["texture" not in name for name in table.feature_names]
    space = InputSpace(bounds=(0, np.inf), mean=train.mean(axis=0), std=train.std(axis=0), mask=may_change)

    def standardised(x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        return space.from_pixels(torch.tensor(x)).float(), torch.tensor(y)

    def run(*callbacks: lightning.Callback) -> dict[str, float]:
        torch.manual_seed(seed)
        module, (x, y) = Diagnosis(), standardised(test, test_y)
        trainer = lightning.Trainer(
            callbacks=list(callbacks),
            max_epochs=30,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, DataLoader(TensorDataset(*standardised(train, train_y)), 64, shuffle=True))
        return {
            "clean": CleanAccuracy()(module, x, y).item(),
            "robust": AdversarialAccuracy(eps=eps, space=space)(module, x, y).item(),
        }

    return {"plain": run(), "adversarial": run(AdversarialTraining(PGD(eps, steps=5, space=space)))}


if __name__ == "__main__":
    for name, result in compare().items():
        print(f"{name:12} clean accuracy {result['clean']:.1%}, robust accuracy {result['robust']:.1%}")
