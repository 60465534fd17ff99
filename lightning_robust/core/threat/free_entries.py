"""The entries of a sample that an attack may change, and the share of the radius that each gets."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.threat.per_feature import PerFeature, Radius, for_one_sample, largest
from lightning_robust.core.threat.space import InputSpace


class FreeEntries(NamedTuple):
    """Searches see only these, so no step, projection or query is spent on the others.

    Attributes:
        places: Where they are in a flattened sample. `None` stands for everywhere.
        shares: Each one's radius over the largest, if there is one for each feature.
    """

    size: int
    places: PerFeature | None = None
    shares: PerFeature | None = None

    def of(self, values: Tensor) -> Tensor:
        """`(B, size)`, from whole samples or from what it has returned before."""
        flat = values.reshape(len(values), -1)
        if self.places is None or flat.shape[1] == self.size:
            return flat
        return flat.index_select(1, self.places.like(flat, torch.long))

    def spread(self, values: Tensor, shape: torch.Size) -> Tensor:
        """A batch of whole samples, with zeros at the other entries."""
        if self.places is None:
            return values.view(len(values), *shape[1:])
        whole = values.new_zeros(len(values), shape[1:].numel())
        return whole.index_copy_(1, self.places.like(values, torch.long), values).view(len(values), *shape[1:])

    def only(self, values: Tensor) -> Tensor:
        """Whole samples, with zeros at the other entries."""
        return values if self.places is None else self.spread(self.of(values), values.shape)


def free_entries(eps: Radius | None, space: InputSpace, x: Tensor) -> FreeEntries:
    """An entry is fixed by the mask, by a radius of 0, or by equal bounds."""
    radii = eps if isinstance(eps, PerFeature) and eps else None
    if radii is None and not space._is_per_feature:
        return FreeEntries(x.shape[1:].numel())
    return _free_entries(radii, space, tuple(x.shape[1:]), x.dtype == torch.float64)


@lru_cache(maxsize=32)
def _free_entries(eps: PerFeature | None, space: InputSpace, shape: tuple[int, ...], is_double: bool) -> FreeEntries:
    is_free, shares = space._may_change(shape), None
    if eps is not None:
        # Rounded, they stay the same during a warm-up, and need no new copy on the device.
        shares = (for_one_sample("eps", eps, shape) / largest(eps)).to(torch.float64 if is_double else torch.float32)
        is_free = is_free & (shares > 0)
    if not is_free.any():
        raise ValueError(
            "Every entry is fixed by the mask, by eps=0 or by equal bounds, so an attack could change nothing. The "
            "mask is True where an entry may change."
        )
    places = None if is_free.all() else PerFeature(is_free.flatten().nonzero()[:, 0])
    return FreeEntries(int(is_free.sum()), places, None if shares is None else PerFeature(shares[is_free]))
