"""Layers as linear operators at their input size: estimated singular values, a proved bound, and clipping."""

from lightning_robust.spectral._bound import norm_upper_bound
from lightning_robust.spectral._clip import clip_norm, deflate_top
from lightning_robust.spectral._estimate import SingularEstimate, estimate_singular, refine_singular
from lightning_robust.spectral._layers import find_operators
from lightning_robust.spectral._operator import LayerOperator

__all__ = [
    "LayerOperator",
    "SingularEstimate",
    "clip_norm",
    "deflate_top",
    "estimate_singular",
    "find_operators",
    "norm_upper_bound",
    "refine_singular",
]
