"""How a group moves the pixels of a grid, which is flattened row by row.

The origin is the grid's centre. The first coordinate points right, the second up, and a third along the first axis.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

from lightning_robust.symmetry._group import Group, identity_matrix


def grid_generators(group: Group, shape: tuple[int, ...]) -> tuple[list[Tensor], list[Tensor]]:
    """The matrices of the group's Lie generators and of its finite ones."""
    if group.shift_sizes:
        if shape != group.shift_sizes:
            raise ValueError(f"{group} acts only on grids of the shape {group.shift_sizes}.")
        return [], list(group.finite_generators)
    if len(shape) != group.dimension:
        raise ValueError(f"{group} acts on grids with {group.dimension} axes.")
    lie = [_flow(in_array_axes(matrix), shape) for matrix in group.lie_generators]
    return lie, [_resampling(in_array_axes(matrix.inverse()), shape, group) for matrix in group.finite_generators]


def exact_permutations(group: Group, shape: tuple[int, ...]) -> list[Tensor]:
    """For a finite group's 90° rotations and flips, which powers of a bilinear rotation only approximate."""
    matrices: dict[tuple[int, ...], Tensor] = {(): identity_matrix(group.dimension)}
    for word in (group.words or [()])[1:]:
        matrices[word] = matrices[word[:-1]] @ group.finite_generators[word[-1]]
    exact = [m.round() for word, m in matrices.items() if word and (m - m.round()).abs().max() < 1e-9]
    return [_resampling(in_array_axes(m.T), shape, group) for m in exact if m.abs().sum() == len(m)]


def in_array_axes(matrix: Tensor) -> Tensor:
    """The same map for coordinates in the order of an array's axes, where rows count downwards."""
    signs = matrix.new_tensor([-1.0 if axis == 1 else 1.0 for axis in range(len(matrix))])
    return (signs[:, None] * matrix * signs).flip(0, 1)


def source_places(inverse: Tensor, shape: tuple[int, ...], frame: tuple[int, ...]) -> Tensor:
    """`(pixels, axes)`: where each pixel of `frame` reads the input. A place that rounds to a pixel is put on it."""
    centre, frame_centre = (inverse.new_tensor([shape, frame]) - 1) / 2
    pixels = torch.cartesian_prod(*map(_positions, frame)).reshape(-1, len(frame))
    places = (pixels - frame_centre) @ inverse.T + centre
    return torch.where((places - places.round()).abs() < 1e-9, places.round(), places)


def _resampling(inverse: Tensor, shape: tuple[int, ...], group: Group) -> Tensor:
    """Linear interpolation that wraps around the edges. 90° rotations and flips come out as permutations."""
    if len(set(shape)) > 1 and (inverse - inverse.diag().diag()).abs().max() > 1e-9:
        raise ValueError(f"{group} rotates the grid, which therefore has to be square.")
    places, sizes = source_places(inverse, shape, shape), torch.tensor(shape, device="cpu")
    strides = sizes.new_tensor([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    matrix = places.new_zeros(len(places), len(places))
    for offset in itertools.product((0, 1), repeat=len(shape)):
        corner = places.floor() + sizes.new_tensor(offset)
        columns = (corner.long() % sizes * strides).sum(dim=1, keepdim=True)
        matrix.scatter_add_(1, columns, (1 - (places - corner).abs()).prod(dim=1, keepdim=True))
    return matrix


def _flow(generator: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`-(G p) . grad`, with the derivative of band-limited interpolation. It is skew if `G` is."""
    total = generator.new_zeros(math.prod(shape), math.prod(shape))
    for along, by in generator.nonzero().tolist():
        factors = [identity_matrix(size) for size in shape]
        steps = _positions(shape[along])
        gaps = steps[:, None] - steps
        factors[along] = torch.where(gaps == 0, 0, (1 - 2 * (gaps % 2)) / gaps)
        factors[by] = (_positions(shape[by]) - (shape[by] - 1) / 2)[:, None] * factors[by]
        total -= generator[along, by] * functools.reduce(torch.kron, factors)
    return total


def _positions(size: int) -> Tensor:
    return torch.arange(size, dtype=torch.float64, device="cpu")
