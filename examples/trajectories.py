"""How soft should a forecaster be? The data are generated: curved walks, and a wind that breaks their symmetry."""

from collections.abc import Sequence

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

from lightning_robust.callbacks import RobustnessMonitor, SoftEquivariance
from lightning_robust.metrics import ADE, FDE, UnderTransform

SEEN, AHEAD, WIDTH = 6, 4, 32
WINDS, SOFTNESSES = (0, 0.02, 0.1), (0, 0.1, 0.2, 0.4, 1)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TABLES = {"ADE": "test/so2/clean/ADE", "FDE": "test/so2/clean/FDE", "combined ADE": "test/so2/combined/ADE"}


def walks(count: int, wind: float) -> TensorDataset:
    """Past and future positions, `(count, steps, 2)`, relative to the present one, from which the wind blows east."""
    heading, bend = 2 * torch.pi * torch.rand(count, 1), 0.1 * torch.randn(count, 1)
    angles = heading + bend * torch.arange(SEEN + AHEAD + 1)
    steps = (0.1 + 0.3 * torch.rand(count, 1, 1)) * torch.stack([angles.cos(), angles.sin()], dim=2)
    steps[:, SEEN + 1 :, 0] += wind
    path = steps.cumsum(dim=1) + 0.01 * torch.randn(count, SEEN + AHEAD + 1, 2)
    path = path - path[:, SEEN : SEEN + 1]
    return TensorDataset(path[:, :SEEN], path[:, SEEN + 1 :])


class Gate(nn.Module):
    """A nonlinearity that commutes with rotations: it changes only each vector's length."""

    def forward(self, features: Tensor) -> Tensor:
        vectors = features.unflatten(1, (-1, 2))
        return (vectors * vectors.norm(dim=2, keepdim=True).sigmoid()).flatten(1)


class Forecaster(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2 * SEEN, 2 * WIDTH), Gate(), nn.Linear(2 * WIDTH, 2 * AHEAD))

    def forward(self, past: Tensor) -> Tensor:
        return self.net(past.flatten(1)).unflatten(1, (AHEAD, 2))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    test_step = training_step

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.Adam(self.parameters(), lr=2e-2)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def run(wind: float, softness: float, epochs: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    module, train, test = Forecaster(), walks(32, wind), walks(1000, wind)
    soft = SoftEquivariance("SO(2)", softness=softness, targets={"net": "V -> V"})
    monitor = RobustnessMonitor({"so2": UnderTransform(MetricCollection([ADE(), FDE()]), "SO(2)")})
    trainer = lightning.Trainer(callbacks=[soft, monitor], max_epochs=epochs, limit_val_batches=0, **QUIET)
    trainer.fit(module, DataLoader(train, 32))
    (logged,) = trainer.test(module, DataLoader(test, 1000), verbose=False)
    return {title: logged[key] for title, key in TABLES.items()}


def sweep(
    winds: Sequence[float] = WINDS, softnesses: Sequence[float] = SOFTNESSES, epochs: int = 150, seed: int = 0
) -> dict[float, dict[float, dict[str, float]]]:
    return {wind: {softness: run(wind, softness, epochs, seed) for softness in softnesses} for wind in winds}


if __name__ == "__main__":
    results = sweep()
    for title in TABLES:
        print(f"\n{title}, by softness\n{'wind':>6}" + "".join(f"{softness:8g}" for softness in SOFTNESSES))
        for wind, row in results.items():
            print(f"{wind:6g}" + "".join(f"{cell[title]:8.3f}" for cell in row.values()))
