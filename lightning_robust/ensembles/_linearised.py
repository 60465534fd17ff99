"""What one steepest step in an lp ball does to a model that is linearised at its input."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lightning_robust.core.logits import Model, class_logits, log_odds_against
from lightning_robust.core.precision import in_float64
from lightning_robust.core.threat.space import at_least_float32

# Stands in for the minus infinity of a masked class, which would give 0 * inf.
_LOWEST_LOGIT = -1e30


class LpBall(NamedTuple):
    eps: float
    order: float
    scale: Tensor
    """Input units for each pixel unit."""

    def step(self, gradient: Tensor) -> Tensor:
        """For each sample, the change of input that gains most along a float64 gradient."""
        per_pixel = (gradient * self.scale).reshape(len(gradient), -1)
        # Relative sizes, so that no power of them overflows or vanishes.
        sizes = per_pixel.abs() / per_pixel.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(per_pixel.dtype).tiny)
        if self.order == math.inf:
            lengths = torch.ones_like(sizes)
        elif self.order == 1:
            lengths = torch.zeros_like(sizes).scatter(1, sizes.argmax(dim=1, keepdim=True), 1.0)
        else:
            lengths = sizes ** (1 / (self.order - 1))
            lengths = lengths / torch.linalg.vector_norm(lengths, self.order, dim=1, keepdim=True).clamp(min=1)
        return self.eps * (per_pixel.sign() * lengths).reshape(gradient.shape) * self.scale

    def reach(self, gradient: Tensor) -> Tensor:
        """That gain: eps times the dual norm of the gradient."""
        return _dot(gradient, self.step(gradient))


def value_and_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """In float64, for a function with one value for each sample."""
    x = x.detach().requires_grad_()
    values = function(x)
    return in_float64(values.detach()), _gradient(values, x)


def logits_after_step(model: Model, x: Tensor, classes: Tensor, ball: LpBall, forward_mode: bool) -> Tensor:
    """`z + J delta` in float64, where delta is the steepest step on the model's own cross-entropy."""

    def logits_of(x: Tensor) -> Tensor:
        return at_least_float32(class_logits(model(x.clone()), len(x)))

    inputs = x.detach().requires_grad_()
    logits = logits_of(inputs)
    gradient = _gradient(log_odds_against(logits, classes), inputs)
    logits = in_float64(logits.detach())
    if ball.eps > 0:
        check_gradient(logits, gradient)
    logits = logits.clamp(min=_LOWEST_LOGIT)
    if logits.shape[1] == 2:  # only the margin matters, and its gradient is at hand
        return logits.scatter_add(1, 1 - classes.to(logits.device).unsqueeze(1), ball.reach(gradient).unsqueeze(1))
    step = ball.step(gradient)
    change = _forward_derivative(logits_of, x, step) if forward_mode else None
    return logits + (_backward_derivative(logits_of, x, step, logits.shape[1]) if change is None else change)


def check_gradient(outputs: Tensor, gradient: Tensor) -> None:
    """Linearised, a model without a usable gradient would look constant, and so robust."""
    has_output, has_gradient = (part.reshape(len(part), -1).isfinite().all(dim=1) for part in (outputs, gradient))
    if (has_output & ~has_gradient).any():
        raise ValueError(
            "A member's input gradients contain NaN or infinity. Look for a sqrt, log or division at zero."
        )
    if not gradient.any() and (outputs != outputs[:1]).any():
        raise ValueError(
            "A member's outputs differ between samples while its input gradients are all zero, so it cannot be "
            "linearised. Look for a threshold or a look-up table in it, and measure it without that."
        )


def _forward_derivative(logits_of: Callable[[Tensor], Tensor], x: Tensor, step: Tensor) -> Tensor | None:
    try:
        with torch.no_grad(), forward_ad.dual_level(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # torch's own use, at the first call
            tangent = forward_ad.unpack_dual(logits_of(forward_ad.make_dual(x, step.to(x.dtype).to(x.device)))).tangent
    except RuntimeError:
        return None  # some operations have no forward-mode rule
    return None if tangent is None else in_float64(tangent)


def _backward_derivative(logits_of: Callable[[Tensor], Tensor], x: Tensor, step: Tensor, classes: int) -> Tensor:
    rows = (value_and_gradient(lambda x, c=c: logits_of(x)[:, c], x)[1] for c in range(classes))  # type: ignore[misc]
    return torch.stack([_dot(row, step) for row in rows], dim=1)


def _gradient(values: Tensor, x: Tensor) -> Tensor:
    if not values.requires_grad:
        return in_float64(torch.zeros_like(x))
    return in_float64(torch.autograd.grad(values.sum(), x, materialize_grads=True)[0])


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).reshape(len(first), -1).sum(dim=1)
