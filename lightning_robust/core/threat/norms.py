"""The geometry of each norm: random points, steepest steps and projections.

Perturbations here have shape `(B, D)` and are in pixel units. `lower <= 0 <= upper` is the box that the input bounds
leave for them. `eps` is one number, or a column with one for each sample.

On a small model these steps cost as much as the model does. So full-size tensors are reused, and comparisons write
floats, since masks and `torch.where` are several times slower on a CPU.
"""

import math
import re
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lightning_robust.core.speculation import can_skip
from lightning_robust.core.threat.noise import normal_from_uniform

_MOST_L2_STEPS = 8
_MOST_L1_STEPS = 60
_LEAST_SCALE = 1e-10
_LEAST_FREE_LENGTH = 0.01


class Norm(ABC):
    order: float

    @abstractmethod
    def random_point(self, uniform: Tensor) -> Tensor:
        """A random point of the unit ball, made from `(B, D + 1)` uniform numbers.

        For l2 and l1 its length is uniform. Uniform points lie almost all on the surface, which is a weaker start.
        """

    @abstractmethod
    def steepest(self, gradient: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """The single step of length `eps` that gains most. It may still have to be cut to the box."""

    def direction(self, gradient: Tensor, delta: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """The direction of one of many steps from `delta`: the gradient, scaled to Euclidean length 1.

        Pixels that are pushed against a bound do not count towards that length, or they would use up the step. They
        keep their push, which holds them there when the projection shrinks the others.
        """
        scaled = _largest_to_one(gradient)
        free = _bound_ahead(scaled, lower, upper).ne_(delta).mul_(scaled)
        length = torch.maximum(_length(free, 2), _LEAST_FREE_LENGTH * _length(scaled, 2))
        return scaled.div_(length)

    @abstractmethod
    def project(self, delta: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """The nearest point that is in both the ball and the box. Any error of the search is towards the inside."""


class _Linf(Norm):
    order = math.inf

    def random_point(self, uniform: Tensor) -> Tensor:
        return 2 * uniform[:, 1:] - 1

    def steepest(self, gradient: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return eps * gradient.sign()

    def direction(self, gradient: Tensor, delta: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, delta: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return delta.clamp(lower, upper).clamp_(-eps, eps)  # type: ignore[arg-type]


class _L2(Norm):
    order = 2.0

    def random_point(self, uniform: Tensor) -> Tensor:
        return unit_length(normal_from_uniform(uniform[:, 1:]), 2) * uniform[:, :1]

    def steepest(self, gradient: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        return eps * unit_length(gradient, 2)

    def project(self, delta: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        # The answer is clamp(delta * sqrt(t)) with t <= 1. Its squared length is concave in t, so every step of
        # Newton's method ends inside the ball.
        limits, radius = torch.finfo(delta.dtype), _as_tensor(eps, delta)
        scale = radius.clamp(min=_LEAST_SCALE)
        budget = (radius / scale).square()
        squares, caps = (delta / scale).square_(), delta.clamp(lower, upper).div_(scale).square_()
        work = torch.eq(squares, caps, out=torch.empty_like(delta)).mul_(squares)
        excess = (_total(caps) - budget).clamp_(min=0).mul_(1 + 64 * limits.eps)  # outweighs the rounding below
        # The better of a step back from t = 1, and the answer without bounds.
        t = torch.maximum(1 - excess / _total(work).clamp_(min=limits.tiny), budget / _total(squares).add_(limits.tiny))
        t, tolerance = t.clamp_(max=1), 4 * limits.eps * budget
        for _ in range(_MOST_L2_STEPS):
            missing = budget - _total(torch.mul(squares, t, out=work).clamp_(max=caps))
            unfinished = (missing > tolerance) & (t < 1)
            if can_skip(unfinished):
                break
            slope = _total(work.lt_(caps).mul_(squares)).clamp_(min=limits.tiny)
            t = t.addcdiv_(missing.mul_(unfinished), slope).clamp_(max=1)
        return torch.mul(delta, t.sqrt_(), out=work).clamp_(lower, upper)


class _L1(Norm):
    order = 1.0

    def random_point(self, uniform: Tensor) -> Tensor:
        centred = 2 * uniform[:, 1:] - 1
        laplace = centred.sign() * -torch.log1p(-centred.abs())
        return unit_length(laplace, 1) * uniform[:, :1]

    def steepest(self, gradient: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        # The budget goes to the steepest coordinates in turn, and each takes what its bounds leave room for.
        order = gradient.abs().argsort(dim=1, descending=True, stable=True)
        room = _bound_ahead(gradient, lower, upper).abs_().clamp_(max=eps).gather(1, order)
        taken = torch.minimum(room, eps - (room.cumsum(dim=1) - room)).clamp(min=0)
        return gradient.sign() * torch.zeros_like(gradient).scatter_(1, order, taken)

    def project(self, delta: Tensor, eps: float | Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        # Every magnitude shrinks by the same amount, in which their sum is piecewise linear. A CPU is slow to sort,
        # and a GPU is slow to say when an iteration has ended.
        shrink, radius = _shrunk_by_newton if delta.is_cpu else _shrunk_by_sorting, _as_tensor(eps, delta)
        shrunk = shrink(delta.abs(), delta.clamp(lower, upper).abs_(), radius)
        # What rounding leaves above the budget is scaled away.
        size, margin = _total(shrunk), 1 - torch.finfo(delta.dtype).eps
        return shrunk.mul_(torch.where(size > radius, radius / size * margin, 1)).copysign_(delta)


def _shrunk_by_newton(magnitudes: Tensor, caps: Tensor, radius: Tensor) -> Tensor:
    """The caps make the sum neither convex nor concave, so a step that leaves the bracket bisects it instead."""
    limits, zero = torch.finfo(caps.dtype), caps.new_zeros(())
    high = magnitudes.amax(dim=1, keepdim=True)
    low = torch.full_like(high, limits.tiny)  # above 0, or entries that are 0 would count towards the slope
    amount, unfinished = low, (_total(caps) > radius) & (radius > 0)
    uncut, shrunk = torch.empty_like(caps), torch.empty_like(caps)
    for _ in range(_MOST_L1_STEPS):
        torch.clamp(torch.sub(magnitudes, amount, out=uncut), zero, caps, out=shrunk)
        excess, slope = _total(shrunk) - radius, _total(uncut.eq_(shrunk))
        unfinished &= excess.abs() > limits.eps * torch.addcmul(2 * radius, amount, slope)
        if not unfinished.any():
            break
        too_little = excess > 0
        low, high = torch.where(too_little, amount, low), torch.where(too_little, high, amount)
        newton = amount + excess / slope
        guess = torch.where((low < newton) & (newton < high), newton, (low + high) / 2)
        amount = torch.where(unfinished, guess, amount)
    return shrunk


def _shrunk_by_sorting(magnitudes: Tensor, caps: Tensor, radius: Tensor) -> Tensor:
    """As the amount falls, an entry starts to grow at its magnitude, and stops when it has reached its cap."""
    kinks, order = torch.cat([magnitudes, magnitudes - caps], dim=1).sort(dim=1, descending=True, stable=True)
    slopes = torch.where(order < caps.shape[1], 1, -1).cumsum(dim=1).to(caps)
    sums = torch.nn.functional.pad((slopes[:, :-1] * -kinks.diff(dim=1)).cumsum(dim=1), (1, 0))
    last = (_total(sums <= radius) - 1).clamp_(min=0)
    kink, slope, total = (values.gather(1, last) for values in (kinks, slopes, sums))
    amount = torch.where(slope > 0, kink - (radius - total) / slope, kink).clamp_(min=0)
    return (magnitudes - amount * (_total(caps) > radius)).clamp_(min=0).clamp_(max=caps)


NORMS: dict[str, Norm] = {"linf": _Linf(), "l2": _L2(), "l1": _L1()}


def norm_name(norm: str | float) -> str:
    """The canonical name of a norm, from the ways people type it: `"Linf"`, `"L_2"`, `"inf"`, `1`."""
    order = re.sub(r"[\s_-]|\.0$", "", str(norm).lower()).removeprefix("l")
    name = "l" + {"infinity": "inf", "infty": "inf", "∞": "inf"}.get(order, order)
    if name not in NORMS or str(norm).startswith("-"):
        raise ValueError(f'norm must be "linf", "l2" or "l1", got {norm!r}.')
    return name


def _bound_ahead(direction: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The bound that each coordinate meets along the sign of `direction`."""
    return torch.copysign(direction.new_full((), math.inf), direction).clamp_(lower, upper)


def _as_tensor(eps: float | Tensor, like: Tensor) -> Tensor:
    return eps.to(like) if isinstance(eps, Tensor) else like.new_full((), eps)


def _total(vectors: Tensor) -> Tensor:
    return vectors.sum(dim=1, keepdim=True)


def _length(vectors: Tensor, order: float) -> Tensor:
    """Never 0, so that it can divide."""
    length = _total(vectors.abs()) if order == 1 else torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return length.clamp(min=torch.finfo(vectors.dtype).tiny)


def _largest_to_one(vectors: Tensor) -> Tensor:
    """Keeps the squares of very small gradients from vanishing."""
    return vectors / vectors.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(vectors.dtype).tiny)


def unit_length(vectors: Tensor, order: float) -> Tensor:
    vectors = _largest_to_one(vectors)
    return vectors.div_(_length(vectors, order))
