"""Filters that keep the directions of a weight which break the symmetry least."""

import math

import torch
from torch import Tensor

from lightning_robust.core.errors import check_number
from lightning_robust.core.precision import float64_device
from lightning_robust.symmetry._representation import Representation, as_representation
from lightning_robust.symmetry._spectrum import BlockFilter, spectrum_of

_CACHED_ENTRIES = 2**17


class Projector:
    """A symmetric linear filter `B`, from `equivariant_projector` or `invariant_projector`.

    Called on a weight of the shape `(channels_out * size_out, channels_in * size_in)`, it filters every block alike, in
    float64, and returns the weight's own dtype. Gradients pass through it.

    Attributes:
        spectrum: The singular values of the constraint, ascending.
        gains: The factor on each of their directions.
        route: `"dense"` or `"schur"`.
    """

    def __init__(
        self,
        rep_in: Representation,
        rep_out: Representation,
        softness: float | None,
        cutoff: float | None,
        smooth: bool,
        route: str,
    ) -> None:
        if not isinstance(rep_in, Representation):
            raise TypeError(f'Expected a Representation, such as as_representation("SO(3)", "V"); got {rep_in!r}.')
        if softness is not None and cutoff is not None:
            raise ValueError("Give softness or cutoff, not both.")
        self.rep_in, self.rep_out = rep_in, as_representation(rep_in.group, rep_out)
        with torch.inference_mode(False):
            self._spectrum = spectrum_of(self.rep_in, self.rep_out, route)
        self.spectrum, self.route = self._spectrum.values, self._spectrum.route
        if cutoff is None:
            self.gains = self._gains_by_rank(check_number("softness", softness or 0, at_most=1), smooth)
        else:
            self.gains = self._gains_by_cutoff(check_number("cutoff", cutoff), smooth)
        self._filters: dict[torch.device, BlockFilter] = {}

    def __call__(self, weight: Tensor) -> Tensor:
        if self.gains.min() == 1:
            _check_shape(weight, self.rep_in, self.rep_out)
            return weight.clone()
        return map_blocks(weight, self.rep_in, self.rep_out, self._on_blocks)

    def _on_blocks(self, blocks: Tensor) -> Tensor:
        if blocks.device not in self._filters:
            with torch.inference_mode(False):
                self._filters[blocks.device] = self._spectrum.filter(self.gains, blocks.device)
        return self._filters[blocks.device](blocks)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_filters": {}}

    def _gains_by_rank(self, softness: float, smooth: bool) -> Tensor:
        values, size = self.spectrum, len(self.spectrum)
        exact = int((values == 0).sum())
        kept = size if softness == 1 else exact + math.floor(max(size - exact - 1, 0) * softness)
        damped = torch.exp(-values / (softness + 1e-6)) if smooth and softness else torch.zeros_like(values)
        # Equal values get equal gains. Otherwise the result would depend on an arbitrary basis.
        gains = self._spectrum.mean_of_ties(torch.where(torch.arange(size, device="cpu") < kept, 1, damped))
        return gains if smooth else gains.ceil()

    def _gains_by_cutoff(self, cutoff: float, smooth: bool) -> Tensor:
        kept = (self.spectrum == 0) | (self.spectrum < cutoff * (1 - 1e-9))
        return torch.where(kept, 1, torch.exp(1 - self.spectrum / cutoff)) if smooth and cutoff else kept.double()


def equivariant_projector(
    rep_in: Representation,
    rep_out: Representation,
    softness: float | None = None,
    cutoff: float | None = None,
    *,
    smooth: bool = True,
    route: str = "auto",
) -> Projector:
    """The filter for a linear map from one representation to another. By default, the exact projection.

    Args:
        rep_in: How the group acts on one input feature.
        rep_out: How it acts on one output feature.
        softness: The share of the non-equivariant directions that is kept whole, from 0 to 1.
        cutoff: Keep the directions whose singular value is below this.
        smooth: Damp the other directions rather than remove them.
        route: `"dense"`, for blocks of up to 4,096 entries; `"schur"`, for generators that are normal and commute; or
            `"auto"`.

    Example:
        >>> vector = as_representation("SO(3)", "V")
        >>> equivariant_projector(vector, vector)(torch.diag(torch.tensor([1.0, 2.0, 6.0]))).diag()
        tensor([3., 3., 3.])
    """
    return Projector(rep_in, rep_out, softness, cutoff, smooth, route)


def invariant_projector(
    rep: Representation,
    softness: float | None = None,
    cutoff: float | None = None,
    *,
    smooth: bool = True,
    route: str = "auto",
) -> Projector:
    """`equivariant_projector` from `rep` to a scalar. Each row of a weight holds one or more copies of `rep`."""
    return Projector(rep, "S", softness, cutoff, smooth, route)  # type: ignore[arg-type]


def map_blocks(weight: Tensor, rep_in: Representation, rep_out: Representation, function: BlockFilter) -> Tensor:
    """The weight after a function of its float64 blocks, in its own dtype."""
    parts = []
    for rows in cache_sized(weight, rep_in, rep_out):
        blocks = function(to_blocks(rows, rep_in, rep_out)).to(weight.dtype)
        parts.append(blocks.reshape(len(rows) // rep_out.size, -1, *blocks.shape[1:]).transpose(1, 2).reshape_as(rows))
    return torch.cat(parts).to(weight.device)


def cache_sized(weight: Tensor, rep_in: Representation, rep_out: Representation) -> tuple[Tensor, ...]:
    """Bands of whole blocks, on a device with float64. On a CPU, one large copy would cost more than the arithmetic."""
    _check_shape(weight, rep_in, rep_out)
    weight = weight.to(float64_device(weight.device))
    if not weight.is_cpu:
        return (weight,)
    return weight.split(rep_out.size * math.ceil(_CACHED_ENTRIES / (rep_out.size * weight.shape[1])))


def to_blocks(weight: Tensor, rep_in: Representation, rep_out: Representation) -> Tensor:
    """`(blocks, size_out, size_in)` in float64."""
    split = weight.reshape(-1, rep_out.size, weight.shape[1] // rep_in.size, rep_in.size)
    return split.transpose(1, 2).reshape(-1, rep_out.size, rep_in.size).double()


def _check_shape(weight: Tensor, rep_in: Representation, rep_out: Representation) -> None:
    if weight.ndim != 2 or len(weight) % rep_out.size or weight.shape[1] % rep_in.size:
        raise ValueError(
            f"{rep_in} -> {rep_out} needs a matrix with a multiple of {rep_out.size} rows and a multiple of "
            f"{rep_in.size} columns, got the shape {tuple(weight.shape)}."
        )
