"""The proposals of the Square attack. Each sample draws its own windows, from its own key."""

import functools
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.free_entries import FreeEntries
from lightning_robust.core.threat.noise import uniform_from_keys
from lightning_robust.core.threat.per_feature import PerFeature

_TILES_ALONG_A_SIDE = 5
_L1_OVERSPENDING = 3


def image_shape(batch_shape: torch.Size) -> tuple[int, int, int]:
    """Channels, height and width. A vector is one row, and all axes before the last two count as channels."""
    *leading, height, width = (1, 1, *batch_shape[1:])
    return math.prod(leading), height, width


def free_image(batch_shape: torch.Size, free: FreeEntries) -> tuple[tuple[int, int, int], PerFeature | None]:
    """The free entries as an image of their own, and for those that are no rectangle the order to take them in.

    They then become one row along a Z-curve, where a run of neighbours is a compact piece of the real image.
    """
    if free.places is None:
        return image_shape(batch_shape), None
    axes = torch.unravel_index(free.places.tensor.long(), image_shape(batch_shape))
    channels, height, width = (len(axis.unique()) for axis in axes)
    if channels * height * width == free.size:
        return (channels, height, width), None
    bits = max(image_shape(batch_shape)[1:]).bit_length()
    digits = [(2 * (axes[1] >> bit & 1) + (axes[2] >> bit & 1)) << 2 * bit for bit in range(bits)]
    curve = torch.stack(digits).sum(dim=0)
    along = curve.argsort(stable=True)
    order = PerFeature(along[axes[0][along].argsort(stable=True)])
    is_same_in_all_channels = channels * len(curve.unique()) == free.size
    return (channels, 1, free.size // channels) if is_same_in_all_channels else (1, 1, free.size), order


class Windows(ABC):
    def __init__(self, shape: tuple[int, int, int], order: PerFeature | None = None) -> None:
        (self.channels, self.height, self.width), self._curve = shape, order

    @abstractmethod
    def start(self, feasible: FeasibleSet, keys: Tensor, seed: int) -> Tensor: ...

    @abstractmethod
    def redraw(self, feasible: FeasibleSet, delta: Tensor, area: float, keys: Tensor, seed: int) -> Tensor: ...

    def _sides(self, side: int, area: float) -> tuple[int, int]:
        """A square, unless the image is too narrow for it."""
        pixels = area * self.height * self.width
        if side > self.height:
            return self.height, min(max(round(pixels / self.height), side), self.width)
        if side > self.width:
            return min(max(round(pixels / self.width), side), self.height), self.width
        return side, side

    def _places(self, sides: tuple[int, int], uniform: Tensor) -> Tensor:
        """`(B, channels * pixels)` positions in a flat perturbation, from two uniform numbers for each sample."""
        top = (uniform[:, :1] * (self.height - sides[0] + 1)).long()
        left = (uniform[:, 1:2] * (self.width - sides[1] + 1)).long()
        places = top * self.width + left + _corner_window(self.channels, self.height, self.width, sides, uniform.device)
        return places if self._curve is None else self._curve.like(places, torch.long)[places]


class LinfWindows(Windows):
    """Every pixel sits at an end of its range."""

    def start(self, feasible: FeasibleSet, keys: Tensor, seed: int) -> Tensor:
        """Vertical stripes."""
        signs = _signs(uniform_from_keys(keys, self.channels * self.width, seed)).view(-1, self.channels, 1, self.width)
        return feasible.project(feasible.eps * signs.expand(-1, -1, self.height, -1).flatten(1).to(feasible.lower))

    def redraw(self, feasible: FeasibleSet, delta: Tensor, area: float, keys: Tensor, seed: int) -> Tensor:
        sides = self._sides(max(round(math.sqrt(area * self.height * self.width)), 1), area)
        uniform = uniform_from_keys(keys, 2 + self.channels, seed)
        places = self._places(sides, uniform)
        lower, upper = feasible.lower.gather(1, places), feasible.upper.gather(1, places)
        moves = feasible.eps * _signs(uniform[:, 2:]).to(delta).repeat_interleave(math.prod(sides), dim=1)
        # A query that changes nothing would be wasted.
        unchanged = (moves.clamp(lower, upper) == delta.gather(1, places)).all(dim=1, keepdim=True)
        return delta.scatter(1, places, torch.where(unchanged, -moves, moves).clamp_(lower, upper))


class L2Windows(Windows):
    """One window takes over the budget of another, and spends it on two bumps of opposite sign."""

    _order = 2

    def start(self, feasible: FeasibleSet, keys: Tensor, seed: int) -> Tensor:
        """A grid of such bumps."""
        height, width = (max(size // _TILES_ALONG_A_SIDE, 1) for size in (self.height, self.width))
        down, across = self.height // height, self.width // width
        uniform = uniform_from_keys(keys, down * across * (1 + self.channels), seed).view(-1, 1 + self.channels)
        tiles = _random_bumps((height, width), uniform, self._order)
        tiles = tiles.view(len(keys), down, across, self.channels, height, width)
        grid = tiles.permute(0, 3, 1, 4, 2, 5).reshape(len(keys), self.channels, down * height, across * width)
        rows, columns = self.height - down * height, self.width - across * width
        grid = nn.functional.pad(grid, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        return self._fitted(feasible, grid.flatten(1).to(feasible.lower) * feasible.eps)

    def redraw(self, feasible: FeasibleSet, delta: Tensor, area: float, keys: Tensor, seed: int) -> Tensor:
        sides = self._sides(max(round(math.sqrt(area * self.height * self.width)), 3) | 1, area)
        uniform = uniform_from_keys(keys, 5 + self.channels, seed)
        places, donor = self._places(sides, uniform), self._places(sides, uniform[:, 2:])
        by_channel = (len(delta), self.channels, -1)
        old = delta.gather(1, places).view(by_channel)
        cleared = delta.scatter(1, donor, 0.0).scatter_(1, places, 0.0)
        bumps = _random_bumps(sides, uniform[:, 4:], self._order).to(delta)
        new = _unit(bumps + _unit(old, self._order), self._order) * self._channel_budget(feasible, cleared).unsqueeze(2)
        return self._fitted(feasible, cleared.scatter_(1, places, new.flatten(1)))

    def _channel_budget(self, feasible: FeasibleSet, cleared: Tensor) -> Tensor:
        return ((feasible.eps**2 - feasible.size(cleared).square()).clamp(min=0) / self.channels).sqrt()

    def _fitted(self, feasible: FeasibleSet, delta: Tensor) -> Tensor:
        stretch = feasible.eps / feasible.size(delta).clamp(min=1e-6 * feasible.eps)
        return (delta * stretch).clamp_(feasible.lower, feasible.upper)


class L1Windows(L2Windows):
    """Sharper bumps, which overspend the budget so that the projection leaves few entries."""

    _order = 1

    def _channel_budget(self, feasible: FeasibleSet, cleared: Tensor) -> Tensor:
        return _L1_OVERSPENDING * (feasible.eps - feasible.size(cleared)).clamp(min=0) / self.channels

    def _fitted(self, feasible: FeasibleSet, delta: Tensor) -> Tensor:
        return feasible.project(delta)


class AddedWindows(Windows):
    """In any norm: a small window gets a random share of the budget, which the projection takes from all entries."""

    def start(self, feasible: FeasibleSet, keys: Tensor, seed: int) -> Tensor:
        return feasible.centre()

    def redraw(self, feasible: FeasibleSet, delta: Tensor, area: float, keys: Tensor, seed: int) -> Tensor:
        uniform = uniform_from_keys(keys, 3 + self.channels, seed)
        sides = self._sides(max(round(math.sqrt(area**2 * self.height * self.width)), 1), area**2)
        places = self._places(sides, uniform)
        most = 2 * feasible.eps / places.shape[1] ** (1 / feasible.norm.order)
        moves = (most * uniform[:, 2:3].square() * _signs(uniform[:, 3:])).to(delta)
        return feasible.project(delta.scatter_add(1, places, moves.repeat_interleave(math.prod(sides), dim=1)))


def _random_bumps(sides: tuple[int, int], uniform: Tensor, order: int) -> Tensor:
    """`(B, channels, pixels)`. The first number of a row picks the axis of the split, and the others the signs."""
    return _bumps(sides, uniform.device, order)[(uniform[:, :1] < 0.5).long()] * _signs(uniform[:, 1:]).unsqueeze(2)


@functools.lru_cache(maxsize=32)
def _bumps(sides: tuple[int, int], device: torch.device, order: int = 2) -> Tensor:
    """Two flat patterns of length 1: a peak above a trough, and a peak beside a trough."""

    def peak(height: int, width: int) -> Tensor:
        rows, columns = ((torch.arange(size, device=device) - size // 2).abs() for size in (height, width))
        layers = torch.arange(1, max(height, width) // 2 + 2, device=device).float() ** (-4 / order)
        levels = layers.flip(0).cumsum(0).flip(0)[torch.maximum(rows.unsqueeze(1), columns)]
        return levels / levels.norm(order)

    def split(height: int, width: int) -> Tensor:
        return torch.cat([peak(height // 2, width), -peak(height - height // 2, width)])

    return _unit(torch.stack([split(*sides).flatten(), split(*sides[::-1]).T.flatten()]), order)


@functools.lru_cache(maxsize=4)
def _corner_window(channels: int, height: int, width: int, sides: tuple[int, int], device: torch.device) -> Tensor:
    places = torch.arange(channels * height * width, device=device).view(channels, height, width)
    return places[:, : sides[0], : sides[1]].flatten()


def _signs(uniform: Tensor) -> Tensor:
    return torch.where(uniform < 0.5, -1.0, 1.0)


def _unit(vectors: Tensor, order: int) -> Tensor:
    return nn.functional.normalize(vectors, order, dim=-1, eps=torch.finfo(vectors.dtype).tiny)
