"""How soft should a regressor be? The data are generated: few samples of a nearly O(5)-invariant function."""

from collections.abc import Sequence

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from lightning_robust.callbacks import RobustnessMonitor, SoftEquivariance
from lightning_robust.metrics import EquivarianceError, UnderTransform

CHANNELS = 4
TARGETS = {"vectors": "V -> V", "tensors": "T2 -> T2", "scalars": "T2 -> S"}
TILTS, SOFTNESSES = (0, 0.5, 2), (0, 0.1, 0.2, 0.4, 1)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TABLES = {"MSE": "test/o5/clean", "combined MSE": "test/o5/combined", "equivariance error": "test/error"}


def samples(count: int, tilt: float) -> TensorDataset:
    """An invariant function of two 5-vectors, plus `tilt` times one coordinate, which breaks the symmetry."""
    x = torch.randn(count, 2, 5) / 5**0.5
    first, second = x.unbind(dim=1)
    invariant = first.norm(dim=1).sin() - second.norm(dim=1) ** 3 / 2 + torch.cosine_similarity(first, second)
    return TensorDataset(x, invariant + tilt * first[:, 0])


class Regressor(lightning.LightningModule):
    """Vectors, their outer products, and then scalars, on which any network is invariant."""

    def __init__(self) -> None:
        super().__init__()
        self.vectors = nn.Linear(2 * 5, 2 * CHANNELS * 5)
        self.tensors = nn.Linear(CHANNELS * 25, CHANNELS * 25)
        self.scalars = nn.Linear(CHANNELS * 25, 32)
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.vectors(x.flatten(1)).view(len(x), 2, CHANNELS, 5).unbind(dim=1)
        products = left.unsqueeze(3) * right.unsqueeze(2)
        return self.head(self.scalars(self.tensors(products.flatten(1)))).squeeze(1)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    test_step = training_step

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def run(tilt: float, softness: float, epochs: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    module, train, test = Regressor(), samples(256, tilt), samples(1000, tilt)
    soft = SoftEquivariance("O(5)", softness=softness, targets=TARGETS)
    monitor = RobustnessMonitor({"o5": UnderTransform(MeanSquaredError(), "O(5)"), "error": EquivarianceError("O(5)")})
    trainer = lightning.Trainer(callbacks=[soft, monitor], max_epochs=epochs, limit_val_batches=0, **QUIET)
    trainer.fit(module, DataLoader(train, 64))
    (logged,) = trainer.test(module, DataLoader(test, 1000), verbose=False)
    return {title: logged[key] for title, key in TABLES.items()}


def sweep(
    tilts: Sequence[float] = TILTS, softnesses: Sequence[float] = SOFTNESSES, epochs: int = 50, seed: int = 0
) -> dict[float, dict[float, dict[str, float]]]:
    return {tilt: {softness: run(tilt, softness, epochs, seed) for softness in softnesses} for tilt in tilts}


if __name__ == "__main__":
    results = sweep()
    for title in TABLES:
        print(f"\n{title}, by softness\n{'tilt':>6}" + "".join(f"{softness:8g}" for softness in SOFTNESSES))
        for tilt, row in results.items():
            print(f"{tilt:6g}" + "".join(f"{cell[title]:8.3f}" for cell in row.values()))
