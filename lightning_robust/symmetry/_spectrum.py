"""The singular values and vectors of the constraint `W -> W A_i - A'_i W`, by the dense or the Schur route."""

import cmath
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import scipy.linalg
import torch
from torch import Tensor

from lightning_robust.core.errors import check_choice
from lightning_robust.symmetry._group import generic_vector, identity_matrix
from lightning_robust.symmetry._representation import Representation, kron

LARGEST_DENSE = 4096
_ALWAYS_DENSE = 256
_ZERO = 1e-5
_TIE = 1e-8

BlockFilter = Callable[[Tensor], Tensor]


class Spectrum(ABC):
    """Filters act on float64 blocks of the shape `(n, size_out, size_in)`.

    Attributes:
        values: The singular values, ascending. Those that differ only by rounding are equal, and those near 0 are 0.
        levels: For each value, the index of its set of equal ones.
    """

    route: str

    def __init__(self, raw_values: Tensor) -> None:
        values, self._order = raw_values.flatten().sort()
        values = torch.where(values < _ZERO, 0, values)
        self.levels = (values.diff(prepend=values[:1]) > _TIE * values[-1].clamp(min=1)).cumsum(dim=0)
        self.values = self.mean_of_ties(values)

    def mean_of_ties(self, values: Tensor) -> Tensor:
        return (self.levels.bincount(values) / self.levels.bincount())[self.levels]

    def filter(self, gains: Tensor, device: torch.device) -> BlockFilter:
        """Scales each singular direction by its gain."""
        return self._filter(torch.empty_like(gains).scatter(0, self._order, gains), device)

    @abstractmethod
    def _filter(self, gains: Tensor, device: torch.device) -> BlockFilter: ...


class _Dense(Spectrum):
    route = "dense"

    def __init__(self, source: Representation, target: Representation) -> None:
        pairs = list(zip(source.generators, target.generators, strict=True))
        gram = torch.zeros(2 * [source.size * target.size], dtype=torch.float64, device="cpu")
        for a, b in pairs:
            mixed = kron(b, a)
            gram += kron(identity_matrix(len(b)), a @ a.T) + kron(b.T @ b, identity_matrix(len(a)))
            gram -= mixed + mixed.T
        squares, self._vectors = torch.linalg.eigh(gram)
        shape = -1, target.size, source.size
        # Squaring has lost half the digits near zero. So small values are told apart by an SVD, and all are measured.
        small = squares < 1e-3 * squares[-1]
        if (squares[small] > _ZERO**2).any():
            blocks = self._vectors[:, small].T.reshape(shape)
            images = torch.cat([(blocks @ a - on_the_left(b, blocks)).flatten(1) for a, b in pairs], dim=1)
            self._vectors[:, small] = self._vectors[:, small] @ torch.linalg.svd(images, full_matrices=False).U
        super().__init__(constraint_squares(self._vectors.T.reshape(shape), pairs).sqrt())

    def _filter(self, gains: Tensor, device: torch.device) -> BlockFilter:
        matrix = ((self._vectors * gains) @ self._vectors.T).to(device)
        return lambda blocks: (blocks.flatten(1) @ matrix).view_as(blocks)


class _Schur(Spectrum):
    """Commuting normal generators are diagonal in one unitary basis, and there the constraint acts entry by entry."""

    route = "schur"

    def __init__(self, source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> None:
        (self._source, source_values), (self._target, target_values) = source, target
        super().__init__(torch.linalg.vector_norm(target_values[:, :, None] - source_values[:, None], dim=0))

    def _filter(self, gains: Tensor, device: torch.device) -> BlockFilter:
        source, target = self._source.to(device), self._target.to(device)
        gains = gains.view(len(target), len(source)).to(device)
        return lambda blocks: (target @ ((target.mH @ blocks.to(source.dtype) @ source) * gains) @ source.mH).real


def constraint_squares(blocks: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """`|L w|^2` for each block."""
    squares = blocks.new_zeros(len(blocks))
    for a, b in pairs:
        squares += (blocks @ a - on_the_left(b, blocks)).square().sum(dim=(1, 2))
    return squares


def on_the_left(matrix: Tensor, blocks: Tensor) -> Tensor:
    """`matrix @ blocks` as one product, and not one for each block."""
    return (blocks.mT.flatten(0, 1) @ matrix.T).view(blocks.mT.shape).mT


@functools.lru_cache(maxsize=16)
def spectrum_of(source: Representation, target: Representation, route: str) -> Spectrum:
    route = check_choice("route", route, ("auto", "dense", "schur"))
    size = source.size * target.size
    prefers_dense = size <= _ALWAYS_DENSE or min(source.size, target.size) == 1
    if route == "schur" or (route == "auto" and not prefers_dense):
        if _can_be_diagonal(source) and _can_be_diagonal(target):
            return _Schur(_diagonalised(source), _diagonalised(target))
        if route == "schur":
            raise ValueError(
                f"The Schur route needs generators that are normal and commute, and those of {source.group} on "
                f'{source} and {target} are not. Use route="dense".'
            )
    if size > LARGEST_DENSE:
        raise ValueError(
            f"The dense route takes blocks of up to {LARGEST_DENSE} entries, and {source} -> {target} has {size}. Use "
            'smaller representations, or the Schur route, which takes groups such as "C4", "flips" and "SO(2)".'
        )
    return _Dense(source, target)


def _can_be_diagonal(representation: Representation) -> bool:
    generators = representation.generators
    probe = generic_vector(representation.size)
    tolerance = 1e-10 * max(1.0, *(a.abs().max().item() ** 2 for a in generators))
    return all((a @ (b.T @ probe) - b.T @ (a @ probe)).abs().max() < tolerance for a in generators for b in generators)


def _diagonalised(representation: Representation) -> tuple[Tensor, Tensor]:
    """The unitary basis, and each generator's eigenvalues in it."""
    generators = torch.stack(representation.generators).to(torch.complex128)
    # A generic mix has no repeated eigenvalue that the generators do not share.
    mix = generators.new_tensor([cmath.exp(complex(0.37, 1) * index**0.5) for index in range(len(generators))])
    basis = torch.from_numpy(scipy.linalg.schur((mix[:, None, None] * generators).sum(dim=0).numpy())[1])
    return basis, (basis.conj() * (generators @ basis)).sum(dim=1)
