"""A segmenter, a regressor and a multi-label net, with data that they can learn."""

from collections.abc import Callable
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust.tasks import MultiLabel, Regression, Segmentation, Task

_generator = torch.Generator().manual_seed(0)
X = 0.1 + 0.8 * torch.rand(16, 2, 4, 4, generator=_generator)
MASKS = (3 * X[:, 0]).long().masked_fill(torch.rand(16, 4, 4, generator=_generator) < 0.2, 255)
MASKS[3] = 255
VALUES = 4 * X[:, 0, 0] - 2 * X[:, 1, 0]
LABELS = (X[:, 0, 1] > 0.5).float()


def segmenter(classes=3):
    return nn.Sequential(
        nn.Conv2d(2, 4, 4, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.ConvTranspose2d(4, 4, 4, stride=2, padding=1),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(4, classes, 1),
    )


def mlp(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, outputs))


class Case(NamedTuple):
    net: Callable
    y: torch.Tensor
    loss: Callable
    task: Task

    def loader(self, size=8):
        return DataLoader(TensorDataset(X, self.y), size)


CASES = {
    "masks": Case(segmenter, MASKS, lambda z, y: F.cross_entropy(z, y, ignore_index=255), Segmentation(255)),
    "softmax masks": Case(
        lambda: segmenter().append(nn.Softmax(dim=1)),
        MASKS,
        lambda p, y: F.nll_loss(p.log(), y, ignore_index=255),
        Segmentation(255),
    ),
    "one map": Case(
        lambda: segmenter(1), (MASKS == 1)[:, None].float(), F.binary_cross_entropy_with_logits, Segmentation()
    ),
    "one output": Case(lambda: mlp(1), VALUES[:, 0], lambda z, y: F.mse_loss(z.squeeze(1), y), Regression()),
    "a vector": Case(lambda: mlp(4), VALUES, F.l1_loss, Regression("absolute")),
    "shares": Case(lambda: mlp(4).append(nn.Sigmoid()), VALUES.sigmoid(), F.mse_loss, Regression()),
    "labels": Case(lambda: mlp(4), LABELS, F.binary_cross_entropy_with_logits, MultiLabel()),
    "sigmoid labels": Case(lambda: mlp(4).append(nn.Sigmoid()), LABELS, F.binary_cross_entropy, MultiLabel()),
}
MAIN_CASES = ("masks", "one output", "labels")


class Single(pl.LightningModule):
    def __init__(self, case, lr=0.1):
        super().__init__()
        torch.manual_seed(1)
        self.case, self.lr, self.net = case, lr, self.build(case)

    def build(self, case):
        return case.net()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.case.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Pair(Single):
    def build(self, case):
        return nn.ModuleList([case.net(), case.net()])

    def forward(self, x):
        return torch.stack([net(x) for net in self.net]).mean(dim=0)
