"""The copies of an image under a finite group of rotations and mirrors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_robust.core.determinism import deterministic_resampling
from lightning_robust.core.image_layout import looks_channels_last
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.symmetry import Group, as_group

_LARGEST_ORDER = 72
# (mirrored, quarter turns), in an order where each aligned run of 2 or 4 is a coset of a normal subgroup.
_PIXEL_MOVES = [(mirrored, turns) for mirrored in (False, True) for turns in (0, 2, 1, 3)]


class ImageOrbit:
    """Each element is a quarter turn or flip, which only moves pixels, followed by a rest that has to interpolate.

    So a quarter turn or flip of the input gives the same copies, bit for bit, in another order.
    """

    def __init__(self, group: Group | str) -> None:
        self.group = as_group(group)
        elements = _plane_matrices(self.group)
        self._moves = [move for move in _PIXEL_MOVES if _is_among(_matrix(*move), elements)]
        rests: list[Tensor] = []
        for element in sorted(elements, key=lambda matrix: -round(float(matrix.trace()), 6)):  # the smallest first
            if not any(_is_among(element @ _matrix(*move), rests) for move in self._moves):
                rests.append(element)
        self._rests: list[list[list[float]]] = [rest.tolist() for rest in rests[1:]]
        self.interpolates = bool(self._rests)
        self.swaps_axes = any(turns % 2 for _, turns in self._moves)

    def __call__(self, x: Tensor) -> list[Tensor]:
        """One new, contiguous batch for each element. The identity's is the first."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError("The input must be a tensor of floating-point images. For 8 bits, use x.float() / 255.")
        if x.ndim != 4 or looks_channels_last(x):
            raise ValueError(
                f"{self.group} turns images of the shape (batch, channels, height, width), got {tuple(x.shape)}. "
                "Give the batch that shape, and flatten or permute inside the model."
            )
        moved = [(x.flip(3) if mirrored else x).rot90(turns, (2, 3)).contiguous() for mirrored, turns in self._moves]
        return moved + [_resampled(images, rest) for rest in self._rests for images in moved]

    def sum(self, values: Sequence[Tensor]) -> Tensor:
        """Of one value for each copy. A quarter turn or flip only swaps the two sides of some of these additions."""
        for _ in range(len(self._moves).bit_length() - 1):
            values = [first + second for first, second in zip(values[::2], values[1::2], strict=True)]
        return sum(values[1:], values[0])


def _plane_matrices(group: Group) -> list[Tensor]:
    generators, identity = group.finite_generators, torch.eye(group.dimension, dtype=torch.float64, device="cpu")
    is_rigid = group.dimension == 2 and all(_is_among(matrix @ matrix.T, [identity]) for matrix in generators)
    if group.shift_sizes or not is_rigid or group.words is None or not 2 <= len(group.words) <= _LARGEST_ORDER:
        raise ValueError(
            f"Each element needs a copy of the image, so the group must be 2 to {_LARGEST_ORDER} rotations and "
            f'mirrors of the plane, such as "C4", "D4", "flip" or "C8"; got {group}. SoftEquivariance takes other '
            "groups."
        )
    matrices: dict[tuple[int, ...], Tensor] = {(): identity}
    for word in group.words[1:]:
        matrices[word] = matrices[word[:-1]] @ generators[word[-1]]
    return list(matrices.values())


def _matrix(mirrored: bool, turns: int) -> Tensor:
    quarter_turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]], dtype=torch.float64, device="cpu")
    return quarter_turn.matrix_power(turns) * quarter_turn.new_tensor([-1 if mirrored else 1, 1])


def _is_among(matrix: Tensor, others: Sequence[Tensor]) -> bool:
    return any(torch.allclose(matrix, other, atol=1e-5) for other in others)


def _resampled(images: Tensor, matrix: list[list[float]]) -> Tensor:
    """Bilinear, in the same frame, with zeros from outside it. The grid is made on the device, so nothing waits."""
    planes, (height, width), ((a, b), (c, d)) = at_least_float32(images), images.shape[2:], matrix
    right = torch.arange(width, device=planes.device, dtype=planes.dtype) - (width - 1) / 2
    up = (height - 1) / 2 - torch.arange(height, device=planes.device, dtype=planes.dtype).unsqueeze(1)
    grid = torch.stack([(a * right + c * up) * (2 / width), (b * right + d * up) * (-2 / height)], dim=2)
    with deterministic_resampling(planes):
        sampled = nn.functional.grid_sample(planes, grid.expand(len(planes), -1, -1, -1), align_corners=False)
    return sampled.to(images.dtype)
