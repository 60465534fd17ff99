"""Robust accuracy at several radii."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import (
    Objective,
    check_for_evaluation,
    evaluation_attack,
    needs_classes,
    require_verdicts,
)
from lightning_robust.core.errors import check_count, check_number, import_extra
from lightning_robust.core.logits import Model
from lightning_robust.core.progress import progress_of_part
from lightning_robust.core.threat.per_feature import PerFeature
from lightning_robust.core.threat.threat_model import check_radius_fits
from lightning_robust.metrics._accuracy import budget_of, probed_for_task, survivors_among
from lightning_robust.metrics._base import RobustnessMetric

_MOST_RADII = 1000


class AccuracyCurve(RobustnessMetric):
    """Accuracy under an attack at each of several radii. `compute` gives a dict with keys such as `"eps_0.03"`.

    An error at one radius is an error at every larger one. So each radius gets only the samples that survived the one
    before, and the curve never rises.

    Args:
        attack: Its `eps` is replaced by each radius, and a step size follows in proportion.
        radii: Up to 1,000, in pixel units. 0 gives the clean accuracy. If the attack has a radius for each feature,
            they are multiples of that, and the keys are such as `"eps_x0.5"`.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> from lightning_robust.attacks import PGD
        >>> x, y = torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0])
        >>> AccuracyCurve(PGD(eps=0.1), [0, 0.1, 0.5])(lambda x: 5 * x, x, y)
        {'eps_0': tensor(1.), 'eps_0.1': tensor(0.5000), 'eps_0.5': tensor(0.)}
    """

    higher_is_better = True

    correct: Tensor

    def __init__(self, attack: Attack, radii: Sequence[float], **kwargs: Any) -> None:
        if isinstance(radii, str) or not hasattr(radii, "__len__") or not len(radii):
            raise TypeError(f"radii must be a list of numbers, such as [0, 4 / 255, 8 / 255]; got {radii!r}.")
        check_count("The number of radii", len(radii), at_most=_MOST_RADII)
        ascending = sorted({check_number("A radius", radius) for radius in radii})
        super().__init__({"correct": torch.zeros(len(ascending), dtype=torch.long)}, **kwargs)
        self.radii = ascending
        self.attack = evaluation_attack(attack, type(self).__name__)
        self._needs_classes = needs_classes(self.attack)
        self._threat = budget_of(self.attack, type(self).__name__)
        self._are_multiples = isinstance(self._threat.eps, PerFeature)
        self._unit, key = (self._threat.eps, "eps_x") if self._are_multiples else (1.0, "eps_")
        if self._threat.norm == "linf":
            check_radius_fits("radius", ascending[-1] * self._unit, "linf", self._threat.space, dimensions=1)
        self._attacks = {f"{key}{radius:g}": self.attack._replace(eps=radius * self._unit) for radius in ascending}
        if len(self._attacks) < len(ascending):
            raise ValueError(f"Some of the radii {ascending} agree to six digits. Leave the repeats out.")

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        require_verdicts(self.attack, type(self).__name__)
        check_for_evaluation([*self._attacks.values()][-1], x)
        self._threat._replace(eps=next(filter(None, self.radii), 0) * self._unit).refuse_if_lost_in_rounding(x)
        probed, y = probed_for_task(self.attack.task, model, x, y)
        clean = probed.logits(x)
        survives, columns = ~Objective(y, self.attack.task).is_reached(clean), []
        for number, (radius, attack) in enumerate(zip(self.radii, self._attacks.values(), strict=True)):
            with progress_of_part(number, len(self.radii)):
                survives = survivors_among(attack, probed, x, y, survives, clean) if radius else survives
            columns.append(survives)
        return {"correct": torch.stack(columns, dim=1)}

    def compute(self) -> dict[str, Tensor]:
        """In the order of `radii`, which ascend. NaN if there were no samples."""
        return dict(zip(self._attacks, self.correct / self.total, strict=True))

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw the curve, an earlier result `val` or a list of them, and return matplotlib's figure and axes."""
        ax = import_extra("matplotlib.pyplot", "report").subplots()[1] if ax is None else ax
        result = self.compute() if val is None else val
        for step, curve in enumerate(result if isinstance(result, Sequence) else [result]):
            ax.plot(self.radii, [float(curve[key]) for key in self._attacks], marker="o", label=f"Step {step}")
        if isinstance(result, Sequence):
            ax.legend()
        name = "Multiple of eps" if self._are_multiples else "eps"
        ax.set(xlabel=f"{name} ({self._threat.norm})", ylabel="Accuracy under attack", ylim=(-0.02, 1.02))
        return ax.figure, ax
