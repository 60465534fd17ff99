"""The inputs that an attack may return: the eps-ball around each sample, cut by the input bounds."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_robust.core.precision import in_float64
from lightning_robust.core.speculation import rarely
from lightning_robust.core.threat.free_entries import FreeEntries, free_entries
from lightning_robust.core.threat.noise import uniform_per_sample
from lightning_robust.core.threat.norms import Norm, unit_length
from lightning_robust.core.threat.per_feature import Radius, largest
from lightning_robust.core.threat.space import InputSpace, along_channels, at_least_float32


@dataclass(frozen=True)
class FeasibleSet:
    """Converts between the model's inputs and perturbations: `(B, D)`, in pixel units, float32 or wider.

    Perturbations hold only the `free` entries. With a radius for each feature, `eps` is the largest, and the units of
    the others are shrunk to fit it. So a search always sees a plain ball.

    Attributes:
        std: The size of a unit of the inputs in a perturbation, for each of its entries.
    """

    x: Tensor
    eps: float
    norm: Norm
    lower: Tensor
    upper: Tensor
    std: Tensor | None
    free: FreeEntries

    @classmethod
    def around(cls, x: Tensor, eps: Radius, norm: Norm, space: InputSpace) -> "FeasibleSet":
        wide, free = at_least_float32(x), free_entries(eps, space, x)
        pixels, (low, high), std = space.to_pixels(wide), space._bounds, None
        # An input that rounding has put just outside the bounds may stay where it is.
        lower, upper = free.of(low - pixels).clamp_(max=0), free.of(high - pixels).clamp_(min=0)
        if space.std is not None:
            std = free.of(along_channels(space.std, wide, space.channel_axis).expand(1, *x.shape[1:]))[0]
        if free.shares is not None:
            shares = free.shares.like(wide)
            lower, upper, std = lower / shares, upper / shares, (1 if std is None else std) / shares
        return cls(x, largest(eps), norm, lower, upper, std, free)

    def __getitem__(self, index: Tensor) -> "FeasibleSet":
        return replace(self, x=self.x[index], lower=self.lower[index], upper=self.upper[index])

    def centre(self) -> Tensor:
        return torch.zeros_like(self.lower)

    def random_start(self, seed: int) -> Tensor:
        uniform = uniform_per_sample(self.x, self.lower.shape[1] + 1, seed).to(self.lower.dtype)
        return (self.eps * self.norm.random_point(uniform)).clamp_(self.lower, self.upper)

    def far_point(self, seed: Tensor, reach: float) -> Tensor:
        """At `reach` times eps and within the bounds: a random corner in linf, and else towards a random input.

        Plain noise would be half lost on pixels that lie at a bound. `seed` has a row for each sample.
        """
        uniform = uniform_per_sample(self.x, self.lower.shape[1], seed).to(self.lower.dtype)
        if self.norm.order == math.inf:
            return uniform.sub_(0.5).sign_().mul_(reach * self.eps).clamp_(self.lower, self.upper)
        lower, upper = self.lower.nan_to_num(neginf=-self.eps), self.upper.nan_to_num(posinf=self.eps)
        way = torch.lerp(lower, upper, uniform)
        # In l1, projecting a long way leaves few entries, as the errors have.
        way = way.mul_(4) if self.norm.order == 1 else unit_length(way, 2).mul_(reach * self.eps)
        return self.norm.project(way, reach * self.eps, self.lower, self.upper)

    def uniform_point(self, seed: int) -> Tensor:
        """Uniform in the ball, and then cut to the bounds."""
        size = self.lower.shape[1]
        uniform = uniform_per_sample(self.x, size + 1, seed).to(self.lower.dtype)
        uniform[:, 0] **= 1 / size  # the length
        return (self.eps * self.norm.random_point(uniform)).clamp_(self.lower, self.upper)

    def dual_norm(self, gradient: Tensor) -> Tensor:
        """The most that a linear function with this gradient gains over a distance of 1, `in_float64`."""
        dual = {1: math.inf, 2: 2, math.inf: 1}[self.norm.order]
        return torch.linalg.vector_norm(in_float64(self.per_pixel(gradient)), dual, dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The whole budget spent in one step. Here and below, `gradient` is with respect to the model's inputs."""
        return self.project(self.norm.steepest(self.per_pixel(gradient), self.eps, self.lower, self.upper))

    def step(self, delta: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        """`length` is one number, or a column with one for each sample."""
        direction = self.norm.direction(self.per_pixel(gradient), delta, self.lower, self.upper)
        if isinstance(length, Tensor):
            return self.project(torch.addcmul(delta, direction, length))
        return self.project(torch.add(delta, direction, alpha=length))

    def step_with_momentum(
        self, delta: Tensor, previous: Tensor | None, gradient: Tensor, length: float | Tensor
    ) -> Tensor:
        """Three quarters of a step, and a quarter of the move that led from `previous` to `delta`."""
        stepped = self.step(delta, gradient, length)
        return stepped if previous is None else self.project(torch.lerp(2 * delta - previous, stepped, 0.75))

    def size(self, delta: Tensor) -> Tensor:
        """The norms, as a column."""
        if self.norm.order == math.inf:  # many times as fast as vector_norm
            return delta.abs().amax(dim=1, keepdim=True)
        return torch.linalg.vector_norm(delta, self.norm.order, dim=1, keepdim=True)

    def rough_inputs(self, delta: Tensor) -> Tensor:
        """`x + delta` for the model, where rounding may overstep the budget. Never hand these out."""
        return (self.x + self._in_input_units(delta)).to(self.x.dtype)

    def inputs(self, delta: Tensor) -> Tensor:
        """`x + delta` in the dtype of `x`, rounded towards `x` so that it stays within the budget."""
        moved, wanted = self.rough_inputs(delta), self._in_input_units(delta)
        too_far = (moved.to(wanted.dtype) - self.x).abs_() > wanted.abs()
        return torch.where(too_far, torch.nextafter(moved, self.x), moved)

    def offset_of(self, inputs: Tensor) -> Tensor:
        delta = self.free.of(at_least_float32(inputs) - self.x)
        return delta if self.std is None else delta * self.std

    def check(self, inputs: Tensor) -> None:
        """Raise if `inputs` left the set: a result measured on them would mean nothing."""
        delta, slack = self.offset_of(inputs), 1e-4 * self.eps
        in_ball = self.size(delta) <= self.eps + slack
        if rarely(~(in_ball.all() & (delta >= self.lower - slack).all() & (delta <= self.upper + slack).all())):
            raise RuntimeError("An attack left its eps-ball or the input bounds. This is a bug: please report it.")

    def per_pixel(self, gradient: Tensor) -> Tensor:
        gradient = self.free.of(gradient).to(self.lower.dtype)
        return gradient if self.std is None else gradient / self.std

    def project(self, delta: Tensor) -> Tensor:
        return self.norm.project(delta, self.eps, self.lower, self.upper)

    def _in_input_units(self, delta: Tensor) -> Tensor:
        return self.free.spread(delta if self.std is None else delta / self.std, self.x.shape)
