"""Checking the labels of training steps without making the host wait for a GPU in each."""

import torch
from torch import Tensor

from lightning_robust.core.labels import read_labels

_STEPS_BETWEEN_CHECKS = 50  # as often as Lightning reads the logged values by default


class DeferredLabelCheck:
    """Off the CPU, the range of class numbers is checked at the first step, and then for many steps at once."""

    def __init__(self) -> None:
        self._unchecked: list[Tensor] = []
        self._num_classes: int | None = None

    def read(self, y: Tensor, batch_size: int, num_classes: int) -> Tensor:
        """As `read_labels`. Call `check` before the training leaves a result."""
        can_wait = isinstance(y, Tensor) and not y.is_cpu and not y.is_floating_point() and y.shape == (batch_size,)
        if not can_wait or num_classes != self._num_classes:
            self.check()
            labels, self._num_classes = read_labels(y, batch_size, num_classes), num_classes
            return labels
        self._unchecked.append(classes := y.long())
        if len(self._unchecked) == _STEPS_BETWEEN_CHECKS:
            self.check()
        return classes.clamp(0, num_classes - 1)  # an index out of range would end a CUDA process

    def check(self) -> None:
        unchecked, self._unchecked = self._unchecked, []
        if unchecked and self._num_classes is not None:
            classes = torch.cat(unchecked)
            read_labels(classes, len(classes), self._num_classes)
