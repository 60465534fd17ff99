"""An attacker's budget, and the checks that it means what it says."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.errors import check_number
from lightning_robust.core.slabs import slabs_of, split_into_slabs
from lightning_robust.core.speculation import rarely
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.norms import NORMS, norm_name
from lightning_robust.core.threat.per_feature import PerFeature, Radius, Values, for_one_sample, largest, read_values
from lightning_robust.core.threat.space import InputSpace, along_channels, at_least_float32

_FEWEST_ROUNDING_STEPS = 4
_RELATIVE_SLACK = 1e-4


class ThreatModel(NamedTuple):
    """An attack's budget."""

    eps: Radius
    norm: str
    space: InputSpace

    def __str__(self) -> str:
        mask = "" if self.space.mask is None else f", with the mask {self.space.mask}"
        return f"eps={self.eps:g} in {self.norm}, and the bounds {self.space.bounds}{mask}"

    def contains(self, other: "ThreatModel") -> bool:
        """Whether the other differs at most in a radius that is nowhere larger."""
        if (other.norm, other.space) != (self.norm, self.space):
            return False
        try:
            return bool((read_values("eps", other.eps) <= read_values("eps", self.eps)).all())
        except RuntimeError:  # their shapes differ
            return False

    def overstep(self, x: Tensor, attacked: Tensor) -> str | None:
        """How `attacked` leaves the budget by more than rounding, if it does."""
        return next(filter(None, (self._overstep_in_slab(x[slab], attacked[slab]) for slab in slabs_of(x))), None)

    def _overstep_in_slab(self, x: Tensor, attacked: Tensor) -> str | None:
        if not attacked.isfinite().all():
            return "returned NaN or infinity"
        space, wide = self.space, at_least_float32(attacked)
        before, after, origin = (space.to_pixels(v) for v in (x.to(wide), wide, torch.zeros_like(wide)))
        # The result was rounded once to its own type, and perhaps a few times on the way to pixels and back.
        sizes = space.to_pixels(wide.abs().clamp(min=torch.finfo(x.dtype).tiny)) - origin
        slack = torch.finfo(x.dtype).eps / 2 * sizes
        slack += 4 * torch.finfo(torch.float32).eps * (after.abs() + origin.abs())
        moves, free = (after - before).abs(), free_entries(self.eps, space, x)
        excess, radius = (moves - slack).clamp(min=0), self.eps * (1 + _RELATIVE_SLACK)
        if free.places is not None and (is_fixed := excess > free.only(excess)).any():
            return f"moved a fixed entry by {moves[is_fixed].max():.4g}"
        if isinstance(radius, PerFeature):
            if (is_too_far := excess > radius.like(excess)).any():
                return f"moved a feature by {moves[is_too_far].max():.4g}, past its own radius"
        elif self._longest(excess) > radius:
            return f"moved an input by {self._longest(moves):.4g}"
        low, high = space._bounds
        if ((after < before.clamp(max=low) - slack) | (after > before.clamp(min=high) + slack)).any():  # type: ignore[arg-type]
            return f"returned pixels from {after.min():.4g} to {after.max():.4g}"
        return None

    def _longest(self, moves: Tensor) -> Tensor:
        return torch.linalg.vector_norm(moves.reshape(len(moves), -1), NORMS[self.norm].order, dim=1).max()

    def refuse_if_lost_in_rounding(self, x: Tensor) -> None:
        if rarely(self.is_lost_in_rounding(x)):
            raise ValueError(
                f"eps={self.eps:.4g} is close to the rounding step of {x.dtype} inputs, so an attack cannot use its "
                "whole budget. Keep the inputs in float32, as mixed precision does, or in float64."
                + (" Give eps=0 to a feature that is constant." if isinstance(self.eps, PerFeature) else "")
            )

    def is_lost_in_rounding(self, x: Tensor) -> Tensor:
        """Whether rounding to the dtype of `x` would take a noticeable share of a typical pixel's move."""
        if not self.eps or not x.numel():
            return x.new_zeros((), dtype=torch.bool)
        free, eps = free_entries(self.eps, self.space, x), largest(self.eps)
        # An l2 budget is spread over all pixels, while an l1 budget goes to a few.
        move = eps / math.sqrt(free.size) if self.norm == "l2" else eps
        shares = []
        for slab in split_into_slabs(x.detach()):
            sizes = at_least_float32(slab).abs()
            if self.space.std is not None:
                sizes *= along_channels(self.space.std, sizes, self.space.channel_axis)
            sizes = free.of(sizes) if free.shares is None else free.of(sizes) / free.shares.like(sizes)
            shares.append(sizes.mean() * (len(slab) / len(x)))
        return torch.stack(shares).sum() > move / (_FEWEST_ROUNDING_STEPS * torch.finfo(x.dtype).eps)


def checked_space(space: InputSpace | None) -> InputSpace:
    if space is not None and not isinstance(space, InputSpace):
        raise TypeError(f"space must be an InputSpace, such as InputSpace(bounds=(0, 255)); got {space!r}.")
    return space or InputSpace()


def checked_eps(eps: Values, norm: str, name: str = "eps", *, positive: bool = False) -> Radius:
    """One number or, in linf, one for each feature. Those that are all 0 become the number 0."""
    if not isinstance(eps, list | tuple) and not len(getattr(eps, "shape", ())):
        return check_number(name, eps, positive=positive)  # type: ignore[arg-type]
    radii = read_values(name, eps)
    if not (radii.numel() and radii.isfinite().all() and radii.min() >= 0):
        raise ValueError(f"{name} must be at least 0 and finite for each feature, got {eps!r:.200}.")
    if radii.numel() == 1 or not radii.any():
        return check_number(name, radii.max().item(), positive=positive)
    if norm_name(norm) != "linf":
        raise ValueError(
            f'{name} has a value for each feature, which needs norm="linf". In {norm_name(norm)}, give one number: '
            "fix features with InputSpace(mask=...), and weigh them by attacking standardised inputs, with no std=."
        )
    return PerFeature(radii)


def as_plain(values: Any) -> Any:
    """A radius, bounds or a mask as numbers and lists, with `None` for infinity, which JSON lacks."""
    values = values.tolist() if isinstance(values, PerFeature) else values
    if isinstance(values, list | tuple):
        return list(map(as_plain, values))
    return None if values is None or math.isinf(values) else values


def diameter(norm: str, space: InputSpace, shape: Sequence[int] = ()) -> float:
    """The largest distance between two inputs of this shape, which linf does not need."""
    (low, high), order = space._bounds, NORMS[norm].order
    if order == math.inf or not isinstance(widths := high - low, PerFeature):
        return largest(high - low) * math.prod(shape) ** (1 / order)
    return torch.linalg.vector_norm(for_one_sample("bounds", widths, shape), order).item()


def check_radius_fits(
    name: str, radius: Radius, norm: str, space: InputSpace, dimensions: int | Sequence[int] = 1
) -> None:
    """`dimensions` is the shape of a sample. A narrow feature may well have a radius that exceeds its own range."""
    if largest(radius) <= diameter(norm, space, [dimensions] if isinstance(dimensions, int) else dimensions):
        return
    fault = f"{name}={radius:g} exceeds the {norm} distance between any two inputs"
    if space._has_bounds_per_feature:
        raise ValueError(f"{fault} within the bounds. It is in the same units as they are, and not standardised.")
    low, high = space._limits
    if isinstance(radius, PerFeature):
        raise ValueError(
            f"{fault} in [{low:g}, {high:g}]. Pass space=InputSpace(bounds=(low, high)) with a value for each feature, "
            "or with bounds=None."
        )
    raise ValueError(
        f"{fault} in [{low:g}, {high:g}]. Did you mean {radius:g}/255? For inputs in another range, such as a table, "
        "pass space=InputSpace(bounds=...)."
    )


def refuse_short_steps(attack: str, name: str, size: float, steps: int, eps: float, stretch: float = 1) -> None:
    if size * steps * stretch < 0.99 * eps:
        raise ValueError(
            f"{attack}'s {steps} steps of {name}={size:.4g} cannot reach eps={eps:.4g}, so its result would be that of "
            f"a smaller radius. Give {name}={2.5 * eps / steps:.4g}, which suits this eps, or more steps."
        )
