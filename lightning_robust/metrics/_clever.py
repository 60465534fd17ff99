"""The mean CLEVER estimate."""

from typing import Any

from torch import Tensor

from lightning_robust.attacks.internal import CleverEstimator
from lightning_robust.core.logits import Model
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.metrics._base import RobustnessMetric


class CLEVER(RobustnessMetric):
    """An estimate of the mean distance from an input to the nearest other class. It is not a certificate.

    Each margin is divided by its largest gradient norm in the ball, which is estimated from random points. They can
    miss a steep place, so the estimate can be too high. Read it beside an attack. A sample without a gradient gets
    the distance of the nearest error that a black-box search finds.

    Args:
        radius: Of the ball, in pixel units. No estimate exceeds it.
        norm: `"l2"`, `"linf"` or `"l1"`.
        batches: The number of largest gradient norms to which a reverse Weibull distribution is fitted, up to 10,000.
        points: The random points behind each of those. Each costs a backward pass for every other class. There
            may be ten million in all.
        use_labels: A misclassified sample counts as 0. With `False`, it gets the distance from its predicted class.
        space: The bounds of the inputs, and the normalisation that batches arrive with.
        seed: With a sample's own values, it decides that sample's points.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> CLEVER(0.5, "linf")(lambda x: 3 * x, torch.tensor([[0.75, 0.25]]), torch.tensor([0]))
        tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0

    estimate: Tensor

    def __init__(
        self,
        radius: float,
        norm: str = "l2",
        *,
        batches: int = 20,
        points: int = 16,
        use_labels: bool = True,
        space: InputSpace | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(["estimate"], **kwargs)
        self._estimator = CleverEstimator(radius, norm, batches, points, space, seed)
        self.use_labels = use_labels

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"estimate": self._estimator(model, x, y if self.use_labels else None)}

    def compute(self) -> Tensor:
        """The mean estimate in float64, or NaN if there were no samples."""
        return self.estimate / self.total
