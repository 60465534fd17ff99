"""An attacker's budget, and the checks that it means what it says."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.slabs import slabs_of, split_into_slabs
from lightning_robust.core.speculation import rarely
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.space import InputSpace, along_channels, at_least_float32

_FEWEST_ROUNDING_STEPS = 4
_RELATIVE_SLACK = 1e-4


class ThreatModel(NamedTuple):
    """An attack's budget."""

    eps: float
    norm: str
    space: InputSpace

    def __str__(self) -> str:
        return f"eps={self.eps:g} in {self.norm}, and the bounds {self.space.bounds}"

    def overstep(self, x: Tensor, attacked: Tensor) -> str | None:
        """How `attacked` leaves the budget by more than rounding, if it does."""
        return next(filter(None, (self._overstep_in_slab(x[slab], attacked[slab]) for slab in slabs_of(x))), None)

    def _overstep_in_slab(self, x: Tensor, attacked: Tensor) -> str | None:
        if not attacked.isfinite().all():
            return "returned NaN or infinity"
        space, wide = self.space, at_least_float32(attacked)
        before, after, origin = (
            space.to_pixels(v).reshape(len(x), -1) for v in (x.to(wide), wide, torch.zeros_like(wide))
        )
        # The result was rounded once to its own type, and perhaps a few times on the way to pixels and back.
        sizes = space.to_pixels(wide.abs().clamp(min=torch.finfo(x.dtype).tiny)).reshape(len(x), -1) - origin
        slack = torch.finfo(x.dtype).eps / 2 * sizes
        slack += 4 * torch.finfo(torch.float32).eps * (after.abs() + origin.abs())
        moves, order = (after - before).abs(), NORMS[self.norm].order
        if torch.linalg.vector_norm((moves - slack).clamp(min=0), order, dim=1).max() > self.eps * (
            1 + _RELATIVE_SLACK
        ):
            return f"moved an input by {torch.linalg.vector_norm(moves, order, dim=1).max():.4g}"
        low, high = space._limits
        if ((after < before.clamp(max=low) - slack) | (after > before.clamp(min=high) + slack)).any():
            return f"returned pixels from {after.min():.4g} to {after.max():.4g}"
        return None

    def refuse_if_lost_in_rounding(self, x: Tensor) -> None:
        if rarely(self.is_lost_in_rounding(x)):
            raise ValueError(
                f"eps={self.eps:.4g} is close to the rounding step of {x.dtype} inputs, so an attack cannot use its "
                "whole budget. Keep the inputs in float32, as mixed precision does, or in float64."
            )

    def is_lost_in_rounding(self, x: Tensor) -> Tensor:
        """Whether rounding to the dtype of `x` would take a noticeable share of a typical pixel's move."""
        if not self.eps or not x.numel():
            return x.new_zeros((), dtype=torch.bool)
        # An l2 budget is spread over all pixels, while an l1 budget goes to a few.
        move = self.eps / math.sqrt(x[0].numel()) if self.norm == "l2" else self.eps
        shares = []
        for slab in split_into_slabs(x.detach()):
            sizes = at_least_float32(slab).abs()
            if self.space.std is not None:
                sizes *= along_channels(self.space.std, sizes, self.space.channel_axis)
            shares.append(sizes.mean() * (len(slab) / len(x)))
        return torch.stack(shares).sum() > move / (_FEWEST_ROUNDING_STEPS * torch.finfo(x.dtype).eps)


def checked_space(space: InputSpace | None) -> InputSpace:
    if space is not None and not isinstance(space, InputSpace):
        raise TypeError(f"space must be an InputSpace, such as InputSpace(bounds=(0, 255)); got {space!r}.")
    return space or InputSpace()


def check_radius_fits(name: str, radius: float, norm: str, space: InputSpace, dimensions: int) -> None:
    if space.bounds is None:
        return
    low, high = space.bounds
    if radius > (high - low) * dimensions ** (1 / NORMS[norm].order):
        raise ValueError(
            f"{name}={radius:g} exceeds the {norm} distance between any two inputs in [{low:g}, {high:g}]. "
            f"Did you mean {radius:g}/255? For inputs in another range, pass space=InputSpace(bounds=...)."
        )


def refuse_short_steps(attack: str, name: str, size: float, steps: int, eps: float, stretch: float = 1) -> None:
    if size * steps * stretch < 0.99 * eps:
        raise ValueError(
            f"{attack}'s {steps} steps of {name}={size:.4g} cannot reach eps={eps:.4g}, so its result would be that of "
            f"a smaller radius. Give {name}={2.5 * eps / steps:.4g}, which suits this eps, or more steps."
        )
