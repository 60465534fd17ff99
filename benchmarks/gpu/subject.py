"""The model and the data, made on the spot."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.common import train_steps
from benchmarks.gpu import by_hand
from lightning_robust.nets import resnet18

CLASSES = 10


@dataclass(frozen=True)
class Size:
    name: str
    build: Callable[[], nn.Module]
    side: int
    batch: int
    members: int
    pretraining_steps: int
    attack_steps: int
    """In evaluation. Training takes half as many."""
    timed_steps: int
    """Of training, in each round."""
    autoattack_steps: int
    square_queries: int


def tiny_cnn() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8, CLASSES))


FULL = Size("ResNet-18", resnet18, 32, 128, 3, 300, 20, 8, 100, 5000)
TINY = Size("A tiny CNN", tiny_cnn, 4, 16, 2, 60, 4, 1, 2, 4)


class Subject:
    """A briefly trained model, a batch, and a radius at which about half of the batch falls."""

    def __init__(self, size: Size, device: torch.device) -> None:
        torch.manual_seed(0)
        self.size, self.device, self.eps = size, device, 8 / 255
        self._patterns = F.interpolate(torch.randn(CLASSES, 3, 4, 4).sign(), size.side).to(device)
        self._model = size.build().to(device)
        self.x, self.y = self._draw()

    def _draw(self) -> tuple[Tensor, Tensor]:
        """Each class has a pattern. Its contrast varies, and with it the distance to the nearest error."""
        y = torch.randint(CLASSES, (self.size.batch,), device=self.device)
        signal = 0.3 * torch.rand(len(y), 1, 1, 1, device=self.device) * self._patterns[y]
        return (0.5 + signal + 0.05 * torch.randn_like(signal)).clamp(0, 1), y

    def train(self) -> None:
        optimizer = torch.optim.SGD(self._model.parameters(), 0.02, momentum=0.9)
        for _ in range(self.size.pretraining_steps):
            train_steps(self._model, optimizer, *self._draw(), 1)
        optimizer.zero_grad()

    def choose_eps(self) -> None:
        model, low, high = self.model(), 1 / 1024, 1 / 4
        for _ in range(6):
            found = by_hand.pgd(model, self.x, self.y, self.eps, self.size.attack_steps)
            is_too_small = self.survivors(model, found).sum() > self.survivors(model, self.x).sum() / 2
            low, high = (self.eps, high) if is_too_small else (low, self.eps)
            self.eps = (low * high) ** 0.5

    def model(self, layout: torch.memory_format = torch.contiguous_format) -> nn.Module:
        """A copy, in eval mode."""
        return copy.deepcopy(self._model).to(memory_format=layout).eval()

    @torch.no_grad()
    def survivors(self, model: nn.Module, adversarial: Tensor) -> Tensor:
        return (model(self.x).argmax(dim=1) == self.y) & (model(adversarial).argmax(dim=1) == self.y)
