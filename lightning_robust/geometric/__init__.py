"""Validation against every rotation, shift, zoom or change of light in a range, with forward passes only."""

from lightning_robust.geometric._affine import Affine
from lightning_robust.geometric._attack import GeometricAttack
from lightning_robust.geometric._box_search import BoxSearch
from lightning_robust.geometric._hilbert import hilbert_cells
from lightning_robust.geometric._holder_search import HolderSearch
from lightning_robust.geometric._inquiry import Verdict
from lightning_robust.geometric._photometric import BiasField, Blur, Brightness, Contrast
from lightning_robust.geometric._result import Validation
from lightning_robust.geometric._search import Search, SearchResult
from lightning_robust.geometric._transform import Compose, Transform
from lightning_robust.geometric._validate import validate

__all__ = [
    "Affine",
    "BiasField",
    "Blur",
    "BoxSearch",
    "Brightness",
    "Compose",
    "Contrast",
    "GeometricAttack",
    "HolderSearch",
    "Search",
    "SearchResult",
    "Transform",
    "Validation",
    "Verdict",
    "hilbert_cells",
    "validate",
]
