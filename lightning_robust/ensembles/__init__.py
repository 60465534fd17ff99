"""Losses for training ensembles, as plain functions."""

from lightning_robust.ensembles._adveoap import AdvEOAPTerms, adveoap_loss, adveoap_terms

__all__ = ["AdvEOAPTerms", "adveoap_loss", "adveoap_terms"]
