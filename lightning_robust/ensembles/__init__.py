"""Losses for training ensembles, and the decomposition of their diversity, as plain functions."""

from lightning_robust.ensembles._adp import ADPTerms, adp_terms
from lightning_robust.ensembles._adveoap import AdvEOAPTerms, adveoap_loss, adveoap_terms
from lightning_robust.ensembles._decomposition import Decomposition, diversity_decomposition
from lightning_robust.ensembles._dverge import dverge_inputs, dverge_layers, dverge_loss
from lightning_robust.ensembles._gal import gal_penalty
from lightning_robust.ensembles._igat import IGATTerms, igat_terms
from lightning_robust.ensembles._input_gradients import input_gradients
from lightning_robust.ensembles._lotos import lotos_penalty, pair_layers
from lightning_robust.ensembles._pdd import PDDTerms, pdd_keep_probabilities, pdd_terms
from lightning_robust.ensembles._trs import TRSTerms, trs_inputs, trs_terms

__all__ = [
    "ADPTerms",
    "AdvEOAPTerms",
    "Decomposition",
    "IGATTerms",
    "PDDTerms",
    "TRSTerms",
    "adp_terms",
    "adveoap_loss",
    "adveoap_terms",
    "diversity_decomposition",
    "dverge_inputs",
    "dverge_layers",
    "dverge_loss",
    "gal_penalty",
    "igat_terms",
    "input_gradients",
    "lotos_penalty",
    "pair_layers",
    "pdd_keep_probabilities",
    "pdd_terms",
    "trs_inputs",
    "trs_terms",
]
