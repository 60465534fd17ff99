"""How a group acts on one feature: a matrix for each of its generators."""

import functools
import math
import operator
import re

import torch
from torch import Tensor

from lightning_robust.core.errors import check_count
from lightning_robust.symmetry._grid import grid_generators
from lightning_robust.symmetry._group import Element, Group, Matrices, as_group, as_matrices, identity_matrix

LARGEST_SIZE = 4096
_NAMES = '"S", "V", "T2", "V*V", "2S+V" or "grid(7, 7)"'


class Representation:
    """`a + b` is the direct sum, with `a` first, and `a * b` the tensor product, flattened row by row.

    Args:
        group: The group, or its name.
        lie_matrices: One for each of its Lie generators.
        finite_matrices: One for each of its finite generators.
        name: For reports.

    Example:
        >>> vector = as_representation("SO(3)", "V")
        >>> (vector * vector + vector).size
        12
    """

    grid_shape: tuple[int, ...] = ()
    """For a grid of pixels, its shape."""

    def __init__(
        self, group: Group | str, lie_matrices: Matrices = (), finite_matrices: Matrices = (), name: str = "custom"
    ) -> None:
        self.group, self.name = as_group(group), name
        self.lie_matrices, self.finite_matrices = as_matrices(lie_matrices), as_matrices(finite_matrices)
        sizes = {len(matrix) for matrix in (*self.lie_matrices, *self.finite_matrices)}
        wanted = len(self.group.lie_generators), len(self.group.finite_generators)
        if len(sizes) != 1 or (len(self.lie_matrices), len(self.finite_matrices)) != wanted:
            raise ValueError(f"{self.group} needs {wanted[0]} Lie and {wanted[1]} finite matrices, all of one size.")
        self.size = sizes.pop()

    def __repr__(self) -> str:
        return self.name

    @property
    def generators(self) -> list[Tensor]:
        """The Lie matrices, and then the forward differences of the finite ones."""
        pairs = zip(self.finite_matrices, self.group.angles, strict=True)
        return [*self.lie_matrices, *((matrix - identity_matrix(self.size)) / angle for matrix, angle in pairs)]

    @functools.cached_property
    def is_orthogonal(self) -> bool:
        identity = identity_matrix(self.size)
        gaps = [m + m.T for m in self.lie_matrices] + [m @ m.T - identity for m in self.finite_matrices]
        return all(gap.abs().max() < 1e-9 for gap in gaps)

    def matrix(self, element: Element) -> Tensor:
        result = identity_matrix(self.size)
        if element.coordinates:
            terms = [t * matrix for t, matrix in zip(element.coordinates, self.lie_matrices, strict=True)]
            result = torch.linalg.matrix_exp(torch.stack(terms).sum(dim=0))
        return functools.reduce(torch.matmul, (self.finite_matrices[index] for index in element.word), result)

    def __add__(self, other: "Representation") -> "Representation":
        lie, finite = self._paired(other, self.size + other.size)
        blocks = ([torch.block_diag(*pair) for pair in pairs] for pairs in (lie, finite))
        return Representation(self.group, next(blocks), next(blocks), f"{self}+{other}")

    def __mul__(self, other: "Representation") -> "Representation":
        lie, finite = self._paired(other, self.size * other.size)
        products = [kron(a, identity_matrix(other.size)) + kron(identity_matrix(self.size), b) for a, b in lie]
        name = "*".join(f"({part})" if "+" in part.name else part.name for part in (self, other))
        return Representation(self.group, products, [kron(*pair) for pair in finite], name)

    def _paired(self, other: "Representation", size: int) -> list[list[tuple[Tensor, Tensor]]]:
        as_representation(self.group, other)
        _check_size(size)
        kinds = (self.lie_matrices, other.lie_matrices), (self.finite_matrices, other.finite_matrices)
        return [list(zip(*kind, strict=True)) for kind in kinds]


def as_representation(group: Group | str, representation: Representation | str) -> Representation:
    """The representation itself, or the one with this name.

    `"S"` is a scalar, `"V"` a vector, `"T2"` a tensor of rank 2 and `"grid(7, 7)"` a grid of pixels. They combine as in
    `"V*V"` and `"2S+V"`.
    """
    group = as_group(group)
    if isinstance(representation, str):
        with torch.inference_mode(False):
            return _named(group, re.sub(r"\s", "", representation.lower()).replace("⊗", "*").replace("⊕", "+"))
    if not isinstance(representation, Representation):
        raise TypeError(f"Expected a Representation or a name such as {_NAMES}; got {representation!r}.")
    if representation.group != group:
        raise ValueError(f"{representation} is a representation of {representation.group}, and not of {group}.")
    return representation


def grid(group: Group, shape: tuple[int, ...]) -> Representation:
    return as_representation(group, f"grid({','.join(map(str, shape))})")


def kron(first: Tensor, second: Tensor) -> Tensor:
    return torch.kron(first.contiguous(), second.contiguous())


@functools.lru_cache(maxsize=64)
def _named(group: Group, name: str) -> Representation:
    if "+" in name:
        return functools.reduce(operator.add, (_named(group, part) for part in name.split("+")))
    if match := re.fullmatch(r"([1-9]\d*)\*?(\D.*)", name):
        part = _named(group, match[2])
        _check_size(int(match[1]) * part.size)
        copies = identity_matrix(int(match[1]))
        lie, finite = ([kron(copies, m) for m in matrices] for matrices in (part.lie_matrices, part.finite_matrices))
        return Representation(group, lie, finite, f"{match[1]}{part}")
    if "*" in name:
        return functools.reduce(operator.mul, (_named(group, part) for part in name.split("*")))
    if name in ("s", "scalar", "t0"):
        return Representation(group, [[[0.0]]] * len(group.lie_generators), [[[1.0]]] * len(group.angles), "S")
    if name in ("v", "vector"):
        return Representation(group, group.lie_generators, group.finite_generators, "V")
    if match := re.fullmatch(r"t([1-9])", name):
        return _named(group, "*".join("v" * int(match[1])))
    if match := re.fullmatch(r"grid\(((?:\d+[,x])*\d+)\)", name):
        shape = tuple(check_count("A grid's size", int(size)) for size in re.findall(r"\d+", match[1]))
        _check_size(math.prod(shape))
        pixels = Representation(group, *grid_generators(group, shape), f"grid({', '.join(map(str, shape))})")
        pixels.grid_shape = shape
        return pixels
    raise ValueError(f"Unknown representation {name!r}. Use a name such as {_NAMES}, or a Representation.")


def _check_size(size: int) -> None:
    if size > LARGEST_SIZE:
        raise ValueError(
            f"A representation may have {LARGEST_SIZE} dimensions, and this one has {size}. For many copies of one "
            "feature, name just one: channels are counted from the layer's size."
        )
