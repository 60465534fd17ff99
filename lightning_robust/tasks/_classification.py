"""One class for each sample."""

import torch
from torch import Tensor

from lightning_robust.core.labels import is_soft, main_classes, read_labels
from lightning_robust.core.logits import is_correct, log_odds_against
from lightning_robust.tasks._base import Task, checked_ignore_index


class Classification(Task):
    """The default task: a sample is broken when the largest logit is not that of its class.

    Its methods, and those of a subclass, get `(B, K)` logits, with `(B,)` class numbers or `(B, K)` soft labels.

    Args:
        ignore_index: An attack leaves samples with this label as they are.

    Example:
        >>> Classification().is_broken(torch.tensor([[2.0, 1.0], [2.0, 1.0]]), torch.tensor([0, 1]))
        tensor([False,  True])
    """

    ignore_index = -100
    _output_form = "classes"

    def __init__(self, ignore_index: int = -100) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The log-odds against the label, whose softplus is the cross-entropy. Soft labels get the cross-entropy.

        The softplus only scales the gradient. On a confident model it scales it to zero, which would pass for
        robustness.
        """
        if is_soft(y):
            return -torch.where(y > 0, y * outputs.log_softmax(dim=1), 0).sum(dim=1)
        ignored = y == self.ignore_index
        return log_odds_against(outputs, y.masked_fill(ignored, 0)).masked_fill(ignored, 0)

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether the prediction is wrong, or is NaN. A soft label stands for its heaviest class."""
        classes = main_classes(y)
        return ~is_correct(outputs, classes) & (classes != self.ignore_index)

    def _read_targets(self, y: Tensor, shape: torch.Size) -> Tensor:
        y = read_labels(y, len(y), shape.numel())
        if self.ignore_index >= 0 and not is_soft(y) and (y == self.ignore_index).any():
            raise ValueError(f"Some labels are the task's ignore_index, {self.ignore_index}. Leave those samples out.")
        return y
