"""Bringing an operator's norm down to a limit, with little change to its other directions."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_robust.core.errors import check_number, warn
from lightning_robust.core.precision import without_tf32
from lightning_robust.spectral._estimate import SingularEstimate, checked_vectors, lanczos, power_step, top_of_matrix
from lightning_robust.spectral._operator import CONVOLUTIONS, LayerOperator, Snapshot

_TOLERANCE = 1.01
_ROUNDS = 10
_ITERATIONS_IN_ROUND = 8
_FINAL_ITERATIONS = 30


def clip_norm(
    operator: LayerOperator, max_norm: float = 1.0, *, start: Tensor | None = None, push_up: bool = False, seed: int = 0
) -> SingularEstimate:
    """Change `operator.parameter` in place, so that the estimated norm is at most `max_norm`.

    Args:
        operator: The layer. One that is within the limit is left exactly as it is.
        max_norm: The limit.
        start: The `(k, *input_shape)` vectors of an earlier estimate.
        push_up: Also scale a smaller layer up to the limit.
        seed: Of a private generator.

    Returns:
        The estimate for the clipped layer, with as many vectors as `start` has.

    Example:
        >>> layer = nn.Conv2d(3, 8, 3, padding=1)
        >>> round(clip_norm(LayerOperator(layer, (3, 16, 16)), max_norm=0.5).values.item(), 1)
        0.5
    """
    _check_clippable(operator, max_norm)
    generator = torch.Generator().manual_seed(seed)
    with without_tf32(), operator.snapshot() as snapshot:
        if start is None:
            start = snapshot.weight.new_zeros(1, *operator.input_shape)
        checked_vectors(operator, start, len(start))
        weight = _clamped(operator, snapshot, max_norm)
        vectors = start[:1]
        for _ in range(_ROUNDS):
            values, vectors = lanczos(snapshot._replace(weight=weight), vectors, _ITERATIONS_IN_ROUND, generator)
            if not _TOLERANCE * max_norm < values[0] < torch.inf:
                break
            weight = _deflated(snapshot._replace(weight=weight), vectors, max_norm)
        if operator.is_matrix and len(start) > 1 and weight.isfinite().all():
            # From before the clamp, which keeps the vectors but makes their values tie.
            values, vectors = top_of_matrix(snapshot.weight, len(start))
            values = values.clamp(max=max_norm)
        else:
            start = torch.cat([vectors, start[1:].to(vectors)])
            values, vectors = lanczos(snapshot._replace(weight=weight), start, _FINAL_ITERATIONS, generator)
        if not values[0].isfinite():
            warn("A layer's weights are NaN or infinite, so it cannot be clipped. Lower the learning rate.")
        elif values[0] > max_norm or (push_up and values[0] > 0):
            weight, values = weight * (max_norm / values[0]), values * (max_norm / values[0])
    operator.assign(weight)  # also when unchanged: on a sharded layer, all ranks have to take part
    return SingularEstimate(values, vectors)


def deflate_top(operator: LayerOperator, vectors: Tensor, max_norm: float = 1.0) -> SingularEstimate:
    """`refine_singular`, and then one round of deflation along the top vector, in place.

    It is cheap enough for every optimiser step, and keeps the norm near the limit between two calls of `clip_norm`.
    The values are those from before the deflation.
    """
    _check_clippable(operator, max_norm)
    with operator.snapshot() as snapshot:
        estimate = power_step(snapshot, checked_vectors(operator, vectors, len(vectors)))
        weight = _after_one_round(operator, snapshot, estimate.vectors[:1], max_norm)
    operator.assign(weight)
    return estimate


def deflate_along(operator: LayerOperator, vector: Tensor, max_norm: float) -> None:
    """The second half of `deflate_top`, for a `(1, *input_shape)` vector that has been refined already."""
    with operator.snapshot() as snapshot:
        weight = _after_one_round(operator, snapshot, vector, max_norm)
    operator.assign(weight)


def _after_one_round(operator: LayerOperator, snapshot: Snapshot, vector: Tensor, max_norm: float) -> Tensor:
    if isinstance(operator.layer, _BatchNorm):
        return _clamped(operator, snapshot, max_norm)
    return _deflated(snapshot, vector, max_norm)


def _check_clippable(operator: LayerOperator, max_norm: float) -> None:
    check_number("max_norm", max_norm, positive=True)
    if operator.parameter is None:
        raise ValueError("A batch norm with affine=False has no weight to clip. Give it one, or leave it out.")


def _deflated(snapshot: Snapshot, vector: Tensor, max_norm: float) -> Tensor:
    """The nearest weight for which `<u, A v>`, which is linear in the weight, is at most the limit."""
    weight = snapshot.weight.detach().requires_grad_()
    gain = snapshot.apply(vector, weight).norm()
    if gain.is_cpu and not max_norm < gain < torch.inf:  # elsewhere, asking would cost more than it saves
        return snapshot.weight
    (gradient,) = torch.autograd.grad(gain, weight)
    moved = snapshot.weight.addcmul(gradient, (max_norm - gain.detach()) / torch.linalg.vector_norm(gradient).square())
    return moved if gain.is_cpu else torch.where((gain > max_norm) & gain.isfinite(), moved, snapshot.weight)


def _clamped(operator: LayerOperator, snapshot: Snapshot, max_norm: float) -> Tensor:
    """A diagonal or a plain matrix has an exact answer, which moves all its large directions at once."""
    layer, weight = operator.layer, snapshot.weight
    if isinstance(layer, _BatchNorm):
        gains = snapshot.apply(weight.new_ones(1, len(weight)), weight)[0].abs()
        return torch.where(gains > max_norm, weight * max_norm / gains, weight)
    is_matrix = isinstance(layer, nn.Linear) or (
        isinstance(layer, CONVOLUTIONS) and layer.groups == 1 and set(layer.kernel_size) == {1}
    )
    if not (is_matrix and operator.is_stock and operator.batch_norm is None and weight.isfinite().all()):
        return weight
    left, values, right = torch.linalg.svd(weight.flatten(1), full_matrices=False)
    if values[0] <= max_norm:
        return weight
    return ((left * values.clamp(max=max_norm)) @ right).reshape(weight.shape)
