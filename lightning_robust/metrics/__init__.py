"""Metrics whose `update` takes `(model, x, y)`. The model is never stored. `ADE` and `FDE` are plain ones."""

from lightning_robust.metrics._accuracy import AdversarialAccuracy, CleanAccuracy
from lightning_robust.metrics._base import RobustnessMetric
from lightning_robust.metrics._clever import CLEVER
from lightning_robust.metrics._corruption import CorruptionAccuracy
from lightning_robust.metrics._curve import AccuracyCurve
from lightning_robust.metrics._displacement import ADE, FDE
from lightning_robust.metrics._distance import AdversarialDistance
from lightning_robust.metrics._diversity import DiversityDecomposition
from lightning_robust.metrics._geometric import GeometricRobustness
from lightning_robust.metrics._masking import MaskingChecks
from lightning_robust.metrics._sweep import Sweep, softness_sweep
from lightning_robust.metrics._symmetry import EquivarianceError, TransformedAccuracy
from lightning_robust.metrics._transfer import TransferRate
from lightning_robust.metrics._under_attack import UnderAttack
from lightning_robust.metrics._under_transform import UnderTransform

__all__ = [
    "ADE",
    "CLEVER",
    "FDE",
    "AccuracyCurve",
    "AdversarialAccuracy",
    "AdversarialDistance",
    "CleanAccuracy",
    "CorruptionAccuracy",
    "DiversityDecomposition",
    "EquivarianceError",
    "GeometricRobustness",
    "MaskingChecks",
    "RobustnessMetric",
    "Sweep",
    "TransferRate",
    "TransformedAccuracy",
    "UnderAttack",
    "UnderTransform",
    "softness_sweep",
]
