"""Metrics whose `update` takes `(model, x, y)`. The model is never stored."""

from lightning_robust.metrics._accuracy import AdversarialAccuracy, CleanAccuracy
from lightning_robust.metrics._clever import CLEVER
from lightning_robust.metrics._diversity import DiversityDecomposition
from lightning_robust.metrics._sweep import Sweep, softness_sweep
from lightning_robust.metrics._symmetry import EquivarianceError, TransformedAccuracy
from lightning_robust.metrics._transfer import TransferRate

__all__ = [
    "CLEVER",
    "AdversarialAccuracy",
    "CleanAccuracy",
    "DiversityDecomposition",
    "EquivarianceError",
    "Sweep",
    "TransferRate",
    "TransformedAccuracy",
    "softness_sweep",
]
