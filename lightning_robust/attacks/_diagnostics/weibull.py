"""The upper end of a distribution, estimated from the maxima of batches."""

import math

import torch
from torch import Tensor

from lightning_robust.core.precision import in_float64

# From the largest value to the end, in ranges of the values.
_GAPS = torch.logspace(-3, 1, 81, dtype=torch.float64, device="cpu")
_SHAPES = (0.05, 1000.0)
_BISECTION_STEPS = 25
_VALUES_AT_ONCE = 2**20


def weibull_endpoint(maxima: Tensor) -> Tensor:
    """For each row, the upper end of the reverse Weibull distribution that fits it best, by maximum likelihood.

    The likelihood is profiled over a fixed grid of ends, so that all rows are fitted at once and rounding in the data
    does not send an optimiser elsewhere. A row whose likelihood has no peak on the grid gives its largest value.
    """
    rows = in_float64(maxima).reshape(-1, maxima.shape[-1])
    parts = rows.split(max(1, _VALUES_AT_ONCE // (len(_GAPS) * rows.shape[1])))
    return torch.cat([_fit(part) for part in parts]).view(maxima.shape[:-1])


def _fit(rows: Tensor) -> Tensor:
    largest, gaps = rows.amax(dim=1, keepdim=True), _GAPS.to(rows.device)
    spread = largest - rows.amin(dim=1, keepdim=True)
    likelihood = _profile_likelihood(((largest - rows) / spread)[:, None, :] + gaps[:, None])
    inner = likelihood[:, 1:-1]
    is_peak = (inner > likelihood[:, :-2]) & (inner >= likelihood[:, 2:])  # never for the NaN of equal values
    gap = gaps[1:-1][inner.where(is_peak, -math.inf).argmax(dim=1)]
    return largest[:, 0] + torch.where(is_peak.any(dim=1), gap * spread[:, 0], 0)


def _profile_likelihood(distances: Tensor) -> Tensor:
    """Up to a constant, the mean log-likelihood of the best Weibull distribution for each row of distances."""
    logs = distances.log()
    mean = logs.mean(dim=-1, keepdim=True)
    centred = logs - mean
    low, high = (torch.full_like(mean, shape) for shape in _SHAPES)
    for _ in range(_BISECTION_STEPS):
        shape = (low * high).sqrt()
        is_small = 1 / shape > ((shape * centred).softmax(dim=-1) * centred).sum(dim=-1, keepdim=True)
        low, high = torch.where(is_small, shape, low), torch.where(is_small, high, shape)
    return (shape.log() - (shape * centred).logsumexp(dim=-1, keepdim=True) - mean).squeeze(-1)
