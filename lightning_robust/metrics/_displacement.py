"""The errors of predicted trajectories, as plain metrics of predictions and targets."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust.core.errors import import_extra
from lightning_robust.core.threat.space import at_least_float32


class DisplacementError(Metric):
    is_differentiable = True
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    steps: slice
    """Those that count."""
    distance: Tensor
    total: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("distance", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Both hold positions, in the shape `(samples, steps, coordinates)`."""
        self.distance = self.distance + displacements(preds, target, self.steps).sum()
        self.total = self.total + len(target)

    def compute(self) -> Tensor:
        """The mean over all samples, or NaN if there were none."""
        return self.distance / self.total

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw `compute()`, an earlier result `val` or a list of them, and return matplotlib's figure and axes."""
        import_extra("matplotlib.pyplot", "report")
        return self._plot(val, ax)


class ADE(DisplacementError):
    """The average displacement error: the Euclidean distance from the true position, as a mean over the steps.

    It is a plain metric, whose `update` takes `(preds, target)`. For a monitor, wrap it in `UnderAttack` or
    `UnderTransform`.

    Example:
        >>> ADE()(torch.tensor([[[0.0, 1.0], [3.0, 4.0]]]), torch.zeros(1, 2, 2))
        tensor(3.)
    """

    steps = slice(None)


class FDE(DisplacementError):
    """The final displacement error: the Euclidean distance from the true position at the last step. See `ADE`.

    Example:
        >>> FDE()(torch.tensor([[[0.0, 1.0], [3.0, 4.0]]]), torch.zeros(1, 2, 2))
        tensor(5.)
    """

    steps = slice(-1, None)


def displacements(preds: Tensor, target: Tensor, steps: slice) -> Tensor:
    """For each sample, the mean distance over these steps."""
    if preds.ndim != 3 or preds.shape != target.shape or not preds.shape[1]:
        raise ValueError(
            "ADE and FDE need predictions and targets of the same shape, (samples, steps, coordinates). Got "
            f"{tuple(preds.shape)} and {tuple(target.shape)}."
        )
    return (at_least_float32(preds[:, steps]) - target[:, steps]).norm(dim=2).mean(dim=1)
