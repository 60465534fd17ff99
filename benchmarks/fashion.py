"""Fashion-MNIST as tensors on the device, so that a study of small nets does not time its data loader."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.common import first_samples
from lightning_robust.data import FashionMNISTDataModule


@functools.cache
def fashion(split: str, count: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """The first images and labels of `"train"`, `"val"` or `"test"`. Tune on `"val"`."""
    x, y = first_samples(getattr(FashionMNISTDataModule(), f"{split}_dataloader")(), count)
    return x.to(device), y.to(device)


class ShuffledBatches:
    """Each epoch has a new order, which follows from the seed."""

    def __init__(self, x: Tensor, y: Tensor, batch_size: int, seed: int) -> None:
        self._x, self._y, self._batch_size = x, y, batch_size
        self._generator = torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return len(self._x) // self._batch_size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self._x), generator=self._generator).to(self._x.device)
        for rows in order.split(self._batch_size)[: len(self)]:
            yield self._x[rows], self._y[rows]
