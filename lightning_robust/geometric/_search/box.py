"""The range that is searched, and its map from the unit cube in which the searches work."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.precision import float64_on_cpu, in_float64

Numbers = Tensor | np.ndarray | Sequence[float] | float


def as_vector(name: str, numbers: Numbers) -> np.ndarray:
    try:
        vector = float64_on_cpu(numbers).detach().numpy().copy()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number or a list of numbers, got {numbers!r}.") from error
    if vector.ndim > 1 or not np.isfinite(vector).all():
        raise ValueError(f"{name} must be a finite number or a flat list of them, got {numbers!r}.")
    return np.atleast_1d(vector)


class Box:
    """The unit cube has an axis for each one on which `lower < upper`."""

    def __init__(self, lower: Numbers, upper: Numbers) -> None:
        self.lower, self.upper = as_vector("lower", lower), as_vector("upper", upper)
        if self.lower.shape != self.upper.shape or (self.lower > self.upper).any():
            raise ValueError(
                f"lower and upper need the same length, and lower <= upper on each axis; got {lower} and {upper}."
            )
        self.free = np.flatnonzero(self.lower < self.upper)
        self.size, self.widths = len(self.free), (self.upper - self.lower)[self.free]
        self._like = lower if isinstance(lower, Tensor) and lower.is_floating_point() else in_float64(torch.empty(0))

    @property
    def rounding(self) -> np.ndarray:
        """How far `as_tensor` can move a point along each axis of the unit cube."""
        magnitudes = np.maximum(abs(self.lower), abs(self.upper))[self.free]
        return torch.finfo(self._like.dtype).eps * magnitudes / self.widths

    def from_unit(self, points: np.ndarray) -> np.ndarray:
        lower, upper = self.lower[self.free], self.upper[self.free]
        placed = np.repeat(self.lower[None], len(points), axis=0)
        placed[:, self.free] = np.minimum(np.maximum((1 - points) * lower + points * upper, lower), upper)
        return placed

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        return (points - self.lower)[:, self.free] / self.widths

    def as_tensor(self, points: np.ndarray) -> Tensor:
        return torch.tensor(points, dtype=self._like.dtype, device=self._like.device)
