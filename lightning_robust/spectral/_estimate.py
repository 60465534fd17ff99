"""The top singular values and vectors of an operator, from products with it and its transpose alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.errors import check_count
from lightning_robust.core.precision import without_tf32
from lightning_robust.spectral._operator import LayerOperator, Snapshot

_MOST_ITERATIONS = 4000


class SingularEstimate(NamedTuple):
    values: Tensor
    """`(k,)`, largest first. They come from below, so they prove nothing: see `norm_upper_bound`."""
    vectors: Tensor
    """`(k, *input_shape)` orthonormal right singular vectors."""


def estimate_singular(
    operator: LayerOperator, k: int = 1, *, start: Tensor | None = None, iterations: int = 40, seed: int = 0
) -> SingularEstimate:
    """Estimate the `k` largest singular values by block Lanczos. Weights that are not finite give NaN.

    Args:
        operator: The layer.
        k: At most the size of its input.
        start: The vectors of an earlier estimate, with which fewer iterations are enough.
        iterations: Up to 4,000. Each applies the layer and its transpose to `k` vectors, and keeps them in memory.
        seed: Of a private generator.

    Example:
        >>> layer = torch.nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")
        >>> _ = torch.nn.init.ones_(layer.weight)  # as a matrix, this kernel has the norm 1.73
        >>> round(estimate_singular(LayerOperator(layer, (1, 100))).values.item(), 2)
        3.0
    """
    if check_count("k", k) > operator.input_size:
        raise ValueError(f"k={k} exceeds the {operator.input_size} values in the layer's input. Lower k.")
    check_count("iterations", iterations, at_most=_MOST_ITERATIONS)
    with without_tf32(), operator.snapshot() as snapshot:
        shape = (k, *operator.input_shape)
        start = snapshot.weight.new_zeros(shape) if start is None else checked_vectors(operator, start, k)
        if operator.is_matrix and k > 1 and snapshot.weight.isfinite().all():
            return top_of_matrix(snapshot.weight, k)
        return lanczos(snapshot, start, iterations, torch.Generator().manual_seed(seed))


def top_of_matrix(matrix: Tensor, k: int) -> SingularEstimate:
    """For many vectors an SVD is far cheaper than the iteration. Rows of zeros supply those beyond the rank."""
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, max(k - len(matrix), 0)))
    _, values, right = torch.linalg.svd(padded, full_matrices=False)
    return SingularEstimate(values[:k].clone(), right[:k].clone())


def refine_singular(operator: LayerOperator, vectors: Tensor) -> SingularEstimate:
    """One step of the power method, which follows the top vectors while training moves the weights.

    The values are those that the given `(k, *input_shape)` orthonormal vectors reach, and the vectors are the next.
    """
    with operator.snapshot() as snapshot:
        return power_step(snapshot, checked_vectors(operator, vectors, len(vectors)))


def refine_together(layers: Sequence[tuple[LayerOperator, Tensor]]) -> list[SingularEstimate]:
    """`refine_singular` for layers with the same number of vectors, with one trip to the host for all of them."""
    passes = []
    for operator, vectors in layers:
        with operator.snapshot() as snapshot:
            passes.append(_Pass.through(snapshot, vectors))
    rotations = _sorting_rotations([one.images for one in passes]) if passes else []
    return [one.estimate(rotation) for one, rotation in zip(passes, rotations, strict=True)]


def power_step(snapshot: Snapshot, vectors: Tensor) -> SingularEstimate:
    one = _Pass.through(snapshot, vectors)
    return one.estimate(*_sorting_rotations([one.images]))


class _Pass(NamedTuple):
    """Vectors as rows, with `A v` and `Aᵀ A v` for each."""

    shape: torch.Size
    rows: Tensor
    images: Tensor
    pulled_back: Tensor

    @classmethod
    def through(cls, snapshot: Snapshot, vectors: Tensor) -> "_Pass":
        rows = vectors.detach().to(snapshot.weight, copy=True).flatten(1)
        return cls(vectors.shape, rows, *_forward_and_adjoint(snapshot, rows, vectors.shape[1:]))

    def estimate(self, rotation: Tensor | None) -> SingularEstimate:
        pulled_back = _rotated(self.pulled_back, rotation)
        moved = pulled_back.norm() > 0  # not for a layer of zeros, or one with NaN
        vectors = _orthonormal(torch.where(moved, pulled_back, self.rows)).reshape(self.shape)
        return SingularEstimate(_rotated(self.images, rotation).norm(dim=1), vectors)


def checked_vectors(operator: LayerOperator, vectors: Tensor, k: int) -> Tensor:
    if vectors.shape != (k, *operator.input_shape):
        raise ValueError(f"Expected vectors of shape {(k, *operator.input_shape)}, got {tuple(vectors.shape)}.")
    return vectors


def lanczos(snapshot: Snapshot, start: Tensor, iterations: int, generator: torch.Generator) -> SingularEstimate:
    """The best vectors in the span of all iterates. On a clipped layer's flat spectrum the last one alone lags."""
    k, shape, size = len(start), start.shape[1:], start[0].numel()
    weight = snapshot.weight
    if size <= k * iterations:
        rows = torch.eye(size, dtype=weight.dtype, device=weight.device)
    else:
        # Without noise, a start inside an invariant subspace would never find a larger value outside it.
        noise = _orthonormal(torch.randn(k, size, generator=generator, dtype=torch.float32, device="cpu").to(weight))
        block = _orthonormal(start.detach().to(weight).flatten(1) + 0.5 * noise)
        rows = _orthonormal(_ritz_vectors(snapshot, block, shape, iterations))
    images = snapshot.apply(rows.reshape(-1, *shape), weight).flatten(1)
    (rotation,) = _sorting_rotations([images])
    vectors = rows if rotation is None else rotation[:k] @ rows
    return SingularEstimate(_rotated(images, rotation).norm(dim=1)[:k], vectors.reshape(start.shape))


def _ritz_vectors(snapshot: Snapshot, block: Tensor, shape: torch.Size, iterations: int) -> Tensor:
    k = len(block)
    basis = block.new_empty(k * iterations, block.shape[1])
    projected = block.new_zeros(len(basis), len(basis))
    for end in range(k, len(basis) + 1, k):
        basis[end - k : end] = block
        spanned = basis[:end]
        _, block = _forward_and_adjoint(snapshot, block, shape)
        overlaps = block @ spanned.T
        projected[end - k : end, :end] = overlaps
        fresh = _new_directions(block - overlaps @ spanned, spanned)
        if fresh is None:
            break
        block = fresh
    _, vectors = torch.linalg.eigh(projected[:end, :end].nan_to_num(0, 0, 0).cpu().double())
    return vectors[:, -k:].T.to(spanned) @ spanned


def _new_directions(remainder: Tensor, spanned: Tensor) -> Tensor | None:
    """The remainder may be mostly rounding error, so it is projected again until that takes nothing from it."""
    for _ in range(3):
        rows = _orthonormal(remainder)
        remainder = rows - (rows @ spanned.T) @ spanned
        if remainder.norm(dim=1).min() > 0.99:
            return _orthonormal(remainder)
    return None


def _forward_and_adjoint(snapshot: Snapshot, rows: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """`A v` and `Aᵀ A v` for each row."""
    inputs = rows.detach().reshape(-1, *shape).requires_grad_()
    images = snapshot.apply(inputs, snapshot.weight)
    (pulled_back,) = torch.autograd.grad(images, inputs, images.detach())
    return images.detach().flatten(1), pulled_back.flatten(1)


def _sorting_rotations(images: Sequence[Tensor]) -> list[Tensor | None]:
    """For matrices of equally many rows, the rotations that make those orthogonal, longest first. One needs none."""
    if len(images[0]) == 1:
        return [None] * len(images)
    grams = torch.stack([(rows @ rows.T).nan_to_num(0, 0, 0) for rows in images])
    rotations = torch.linalg.eigh(grams.cpu().double()).eigenvectors.flip(2).mT.to(grams)
    return [rotation.to(rows, copy=True) for rotation, rows in zip(rotations, images, strict=True)]


def _rotated(rows: Tensor, rotation: Tensor | None) -> Tensor:
    return rows if rotation is None else rotation @ rows


def _orthonormal(rows: Tensor) -> Tensor:
    if len(rows) == 1:
        return rows / rows.norm().clamp(min=torch.finfo(rows.dtype).tiny)
    return torch.linalg.qr(rows.T).Q.T
