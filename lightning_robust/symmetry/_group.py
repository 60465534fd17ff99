"""Matrix groups, given by their generators."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.errors import check_number
from lightning_robust.core.precision import float64_on_cpu

Matrices = Sequence[Sequence[Sequence[float]]] | Sequence[Tensor]

LARGEST_ORDER = 4096
_LARGEST_DIMENSION = 64
_NAMES = '"C4", "D4", "flip", "vflip", "flips", "SO(2)", "O(5)", "shifts(8)" or "shifts(8, 8)"'


class Element(NamedTuple):
    """`exp(sum_i t_i A_i)` times a product of finite generators, which every representation can evaluate."""

    coordinates: tuple[float, ...] = ()
    word: tuple[int, ...] = ()


class Group:
    """A group of matrices. `as_group` makes the usual ones from their names.

    Args:
        lie_generators: Matrices of the Lie algebra.
        finite_generators: Matrices of the group itself. Each constrains by its forward difference `(g - I) / angle`.
        angles: One for each finite generator. By default 1.
        radius: For the bound of an infinite group: the length of the longest coordinate vector that is needed to reach
            an element, where a finite generator counts with its angle. Without it such a group has no bound.
        name: For reports.

    Example:
        >>> swap = Group(finite_generators=[[[0, 1], [1, 0]]], name="swap")
        >>> swap.order, as_group("d4").order, as_group("SO(3)").order
        (2, 8, None)
    """

    shift_sizes: tuple[int, ...] = ()
    """For cyclic shifts, the length of each axis."""

    def __init__(
        self,
        lie_generators: Matrices = (),
        finite_generators: Matrices = (),
        *,
        angles: Sequence[float] | None = None,
        radius: float | None = None,
        name: str = "custom",
    ) -> None:
        self.lie_generators, self.finite_generators = as_matrices(lie_generators), as_matrices(finite_generators)
        shapes = {tuple(matrix.shape) for matrix in (*self.lie_generators, *self.finite_generators)}
        if len(shapes) != 1:
            raise ValueError(f"A group needs one or more generators of one size, got the shapes {sorted(shapes)}.")
        if any(torch.linalg.matrix_rank(matrix) < len(matrix) for matrix in self.finite_generators):
            raise ValueError("A finite generator must be invertible. Matrices of a Lie algebra go in lie_generators.")
        angles = [1.0] * len(self.finite_generators) if angles is None else angles
        self.angles = tuple(check_number("Each angle", angle, positive=True) for angle in angles)
        if len(self.angles) != len(self.finite_generators):
            raise ValueError(f"Give one angle for each of the {len(self.finite_generators)} finite generators.")
        self.radius = None if radius is None else check_number("radius", radius, positive=True)
        self.dimension: int = shapes.pop()[0]
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Group) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        matrices = tuple(matrix.numpy().tobytes() for matrix in (*self.lie_generators, *self.finite_generators))
        return matrices, self.angles, self.radius, self.shift_sizes

    @property
    def order(self) -> int | None:
        """The number of elements, or `None` if there are more than 4,096."""
        return None if self.words is None else len(self.words)

    @functools.cached_property
    def words(self) -> list[tuple[int, ...]] | None:
        """For each element, the first of its shortest products of generators. Each part of a word is listed earlier."""
        if self.lie_generators:
            return None
        # Elements are told apart by what they do to one generic vector.
        probe = generic_vector(self.dimension)
        found: list[tuple[tuple[int, ...], Tensor]] = [((), probe)]
        seen = {_rounded(probe)}
        for word, image in found:
            for index, matrix in enumerate(self.finite_generators):
                if _rounded(moved := image @ matrix) not in seen:
                    seen.add(_rounded(moved))
                    found.append(((*word, index), moved))
            if len(found) > LARGEST_ORDER or not 1e-3 < image.norm() / probe.norm() < 1e3:
                return None
        return [word for word, _ in found]


def as_matrices(matrices: Matrices) -> tuple[Tensor, ...]:
    tensors = tuple(float64_on_cpu(matrix).detach().clone() for matrix in matrices)
    for tensor in tensors:
        if tensor.ndim != 2 or len(tensor) != tensor.shape[1] or not tensor.isfinite().all():
            raise ValueError(f"Give a list of finite square matrices. One entry has the shape {tuple(tensor.shape)}.")
    return tensors


def identity_matrix(size: int) -> Tensor:
    """Like all constants of a group, it is in float64 on the CPU, whatever the default device."""
    return torch.eye(size, dtype=torch.float64, device="cpu")


def generic_vector(size: int) -> Tensor:
    return torch.rand(size, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")


def for_grids(group: Group) -> Group:
    """SO(2) and O(2) with the 90° rotation as one more generator.

    On an even grid their flow leaves some patterns in place that this rotation negates. Adding it rules those out.
    """
    if group not in (as_group("SO(2)"), as_group("O(2)")):
        return group
    finite = [*group.finite_generators, *as_group("C4").finite_generators]
    radius = math.hypot(math.pi / 4, math.pi, *group.angles)  # two steps of 90° and one of 45° reach every angle
    return Group(group.lie_generators, finite, angles=[*group.angles, math.pi / 2], radius=radius, name=group.name)


def as_group(group: Group | str) -> Group:
    """The group itself, or the one with this name: `"C4"`, `"D4"`, `"flip"`, `"SO(2)"`, `"O(5)"`, `"shifts(8)"`."""
    if isinstance(group, Group):
        return group
    if not isinstance(group, str):
        raise TypeError(f"group must be a Group or a name such as {_NAMES}; got {group!r}.")
    match = re.fullmatch(r"([a-z]+)\(?((?:\d+[,x])*\d+)?\)?", re.sub(r"[\s_-]", "", group.lower()))
    with torch.inference_mode(False), torch.device("cpu"):
        named = match and _named(match[1], tuple(map(int, re.findall(r"\d+", match[2] or ""))))
    if not named:
        raise ValueError(f"Unknown group {group!r}. Use a name such as {_NAMES}, or a Group with your own generators.")
    return named


@functools.cache
def _named(family: str, sizes: tuple[int, ...]) -> Group | None:
    mirrors = {"flip": [0], "hflip": [0], "vflip": [1], "flips": [0, 1]}
    if family in mirrors and not sizes:
        matrices = [_mirror(2, axis) for axis in mirrors[family]]
        return Group((), matrices, angles=[math.pi] * len(matrices), name=family)
    if not sizes or min(sizes) < 1:
        return None
    if family in ("shift", "shifts"):
        return _shifts(sizes)
    if len(sizes) > 1 or (sizes[0] < 2 and family != "d"):
        return None
    (n,) = sizes
    if family in ("c", "d"):
        _check_size(f"{family.upper()}{n}", n if family == "c" else 2 * n, LARGEST_ORDER, "elements")
        cos, sin = (round(f(2 * math.pi / n), 0) if 4 % n == 0 else f(2 * math.pi / n) for f in (math.cos, math.sin))
        rotation = torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64)
        if family == "c":
            return Group((), [rotation], angles=[2 * math.pi / n], name=f"C{n}")
        return Group((), [_mirror(2, 0), rotation], angles=[math.pi, 2 * math.pi / n], name=f"D{n}")
    return _orthogonal(n, with_mirror=family == "o") if family in ("so", "o") else None


def _orthogonal(n: int, with_mirror: bool) -> Group:
    name = f"{'O' if with_mirror else 'SO'}({n})"
    _check_size(name, n, _LARGEST_DIMENSION, "dimensions")
    axes = identity_matrix(n)
    generators = [axes[b].outer(axes[a]) - axes[a].outer(axes[b]) for a, b in itertools.combinations(range(n), 2)]
    # A rotation acts in at most n // 2 planes, in each by at most pi.
    radius = math.sqrt(math.pi**2 * (n // 2) + with_mirror)
    return Group(generators, [_mirror(n, 0)] if with_mirror else [], radius=radius, name=name)


def _shifts(sizes: tuple[int, ...]) -> Group:
    name = f"shifts({', '.join(map(str, sizes))})"
    _check_size(name, math.prod(sizes), LARGEST_ORDER, "elements")
    places, identity = torch.arange(math.prod(sizes)).view(sizes), identity_matrix(math.prod(sizes))
    matrices = [identity[places.roll(1, axis).flatten()] for axis in range(len(sizes))]
    group = Group((), matrices, angles=[2 * math.pi / size for size in sizes], name=name)
    group.shift_sizes = sizes
    return group


def _mirror(dimension: int, axis: int) -> Tensor:
    matrix = identity_matrix(dimension)
    matrix[axis, axis] = -1
    return matrix


def _check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} {unit}, and the limit is {limit}. Use a smaller group.")


def _rounded(vector: Tensor) -> bytes:
    return (vector * 1e5).round().long().numpy().tobytes()
