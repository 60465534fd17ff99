"""Losses for training ensembles, and the decomposition of their diversity, as plain functions."""

from lightning_robust.ensembles._adveoap import AdvEOAPTerms, adveoap_loss, adveoap_terms
from lightning_robust.ensembles._decomposition import Decomposition, diversity_decomposition
from lightning_robust.ensembles._lotos import lotos_penalty, pair_layers

__all__ = [
    "AdvEOAPTerms",
    "Decomposition",
    "adveoap_loss",
    "adveoap_terms",
    "diversity_decomposition",
    "lotos_penalty",
    "pair_layers",
]
