"""Choosing elements of a group to test with, and applying them to batches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.core.determinism import deterministic_resampling
from lightning_robust.core.errors import check_count, check_number
from lightning_robust.core.image_layout import looks_channels_last
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.symmetry._grid import in_array_axes, source_places
from lightning_robust.symmetry._group import Element, Group, as_group
from lightning_robust.symmetry._representation import Representation, as_representation

_ALWAYS_ENUMERATED = 16
_MOST_SAMPLES = 10_000


class FixedShapeError(ValueError):
    """The model does not take an image whose height and width a rotation has swapped."""


class ElementSample(NamedTuple):
    elements: list[Element]
    """Without the identity."""
    is_complete: bool


def sample_elements(group: Group, count: int, degrees: float | None, seed: int) -> ElementSample:
    """All elements of a small group. Otherwise `count` of them, evenly spread for rotations of the plane."""
    check_count("samples", count, at_most=_MOST_SAMPLES)
    generator = torch.Generator().manual_seed(check_count("seed", seed, at_least=0))
    is_plane_rotation = group in (as_group("SO(2)"), as_group("O(2)"))
    if degrees is not None:
        check_number("degrees", degrees, at_most=180, positive=True)
        if not is_plane_rotation:
            raise ValueError(f'degrees limits the angles of "SO(2)" or "O(2)", and not of {group}. Leave it out.')
    if is_plane_rotation:
        if degrees is None or degrees == 180:
            angles = [360 * step / (count + 1) for step in range(1, count + 1)]
        else:  # in pairs of both signs, from the widest in
            pairs = math.ceil(count / 2)
            angles = [(-1) ** index * degrees * (pairs - index // 2) / pairs for index in range(count)]
        words = [(), (0,)] if group.finite_generators else [()]
        return ElementSample([Element((math.radians(angle),), word) for word in words for angle in angles], False)
    if group.words is not None:
        words = group.words[1:]
        if len(words) <= max(count, _ALWAYS_ENUMERATED):
            return ElementSample([Element((), word) for word in words], True)
        chosen = torch.randperm(len(words), generator=generator, device="cpu")[:count].tolist()
        return ElementSample([Element((), words[index]) for index in chosen], False)
    elements = []
    for index in range(count):
        uniform = torch.rand(len(group.lie_generators), generator=generator, dtype=torch.float64, device="cpu")
        length = index + 1 if group.finite_generators else 0
        word = torch.randint(max(len(group.finite_generators), 1), (length,), generator=generator, device="cpu")
        elements.append(Element(tuple((math.pi * (2 * uniform - 1)).tolist()), tuple(word.tolist())))
    return ElementSample(elements, False)


class Action:
    """How a group acts on a batch: `"invariant"`, `"map"` for pixels, or a representation on the last axis."""

    def __init__(self, group: Group, kind: str | Representation) -> None:
        self.group = group
        name = kind.strip().lower() if isinstance(kind, str) else None
        self.is_trivial, self.is_map = name == "invariant", name in ("map", "image")
        self._representation = as_representation(group, "V" if self.is_trivial or self.is_map else kind)

    @classmethod
    def on_inputs(cls, group: Group, kind: str | Representation | None, x: Tensor) -> "Action":
        if kind is None:
            kind = "map" if group.shift_sizes or (group.dimension == 2 and x.ndim == 4 and x.shape[3] != 2) else "V"
            if kind == "V" and x.ndim == group.dimension == 2 and x.shape[1] > 2:
                raise ValueError(
                    f"Cannot tell how {group} acts on rows of {x.shape[1]} numbers. For flattened images, give their "
                    'size, as in inputs="grid(8, 8)". For lists of 2-vectors, say inputs="V".'
                )
            if kind == "map" and not group.shift_sizes and looks_channels_last(x):
                raise ValueError(
                    f"In the shape {tuple(x.shape)} the channels came last, and {group} would take them for the width. "
                    'Move them before the height. If the images really are that narrow, say inputs="image".'
                )
            if kind == "V" and x.ndim > 2 and x.shape[-1] != group.dimension:
                raise ValueError(
                    f'Cannot tell how {group} acts on inputs of the shape {tuple(x.shape)}. Say inputs="image", or '
                    'name the representation on their last axis, as in inputs="V".'
                )
        return cls(group, kind)

    def __call__(self, element: Element, batch: Tensor, fill: Tensor | float = 0.0, nearest: bool = False) -> Tensor:
        """`fill` is for pixels that come from outside the frame. A map may come back with height and width swapped.

        With `nearest`, pixels are never blended, as a mask's must not be.
        """
        if self.is_trivial:
            return batch
        if not self.is_map:
            return self._on_features(element, batch)
        if self.group.shift_sizes:
            axes = len(self.group.shift_sizes)
            if batch.ndim <= axes:
                raise ValueError(f"{self.group} needs {axes} axes after the batch, got {tuple(batch.shape)}.")
            return batch.roll([element.word.count(axis) for axis in range(axes)], list(range(-axes, 0)))
        if self.group.dimension != 2 or batch.ndim < 3:
            raise ValueError(
                f"Images and maps need a group of the plane and a shape that ends in (height, width). Got {self.group} "
                f"and {tuple(batch.shape)}."
            )
        return _resampled(batch, in_array_axes(self._representation.matrix(element).inverse()), fill, nearest)

    def in_frame(self, element: Element, batch: Tensor, nearest: bool = False) -> Tensor:
        """1 where the transformed batch holds nothing of the fill, and otherwise 0."""
        if not self.is_map or self.group.shift_sizes:
            return batch.new_ones(())
        return (self(element, batch.new_ones(1, *batch.shape[-2:]), nearest=nearest) > 1 - 1e-4).to(batch.dtype)[0]

    def _on_features(self, element: Element, batch: Tensor) -> Tensor:
        size = self._representation.size
        if batch.ndim < 2 or batch.shape[-1] % size:
            raise ValueError(
                f"{self._representation} of {self.group} needs a last axis that is a multiple of {size}, got the shape "
                f"{tuple(batch.shape)}. Name the right representations with inputs= and outputs=."
            )
        features = at_least_float32(batch).unflatten(-1, (-1, size))
        return (features @ self._representation.matrix(element).T.to(features)).flatten(-2).to(batch.dtype)


@contextmanager
def explaining_new_shape(x: Tensor, moved: Tensor) -> Iterator[None]:
    """Around a call of the model on `moved`, once it has run on `x`."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        if moved.shape == x.shape or isinstance(error, torch.OutOfMemoryError):
            raise
        (height, width), before = moved.shape[-2:], "x".join(map(str, x.shape[-2:]))
        raise FixedShapeError(
            f"A 90° rotation makes these {before} images {height}x{width}, and the model fails on that shape. Use "
            'square images, a group that keeps the frame such as "flips" or "C2", or "SO(2)" with degrees up to 45.'
        ) from error


def _resampled(images: Tensor, inverse: Tensor, fill: Tensor | float, nearest: bool) -> Tensor:
    """Bilinear, and exact wherever pixels land on pixels. The frame rotates too, to the nearest multiple of 90°."""
    shape = tuple(images.shape[-2:])
    lies_across = inverse.flip(1).diag().abs().sum() > inverse.diag().abs().sum() + 1e-9
    frame = shape[::-1] if lies_across else shape
    places = source_places(inverse, shape, frame)
    planes = at_least_float32(images).reshape(len(images), -1, *shape)
    grid = ((2 * places + 1) / places.new_tensor(shape) - 1).flip(1).view(1, *frame, 2).to(planes)
    mode = "nearest" if nearest or torch.equal(places, places.round()) else "bilinear"

    def sample(planes: Tensor) -> Tensor:
        with deterministic_resampling(planes):
            return nn.functional.grid_sample(planes, grid.expand(len(planes), -1, -1, -1), mode, align_corners=False)

    outside = 1 - sample(planes.new_ones(1, 1, *shape))[0, 0]
    colour = fill[..., :1, :1] if isinstance(fill, Tensor) else fill
    return (sample(planes).view(*images.shape[:-2], *frame) + outside * colour).to(images.dtype)
