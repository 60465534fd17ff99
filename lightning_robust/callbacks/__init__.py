"""Callbacks for a Trainer from `lightning` or from `pytorch_lightning`."""

# ruff: noqa: E402
from lightning_robust.core.frameworks import import_lightning

import_lightning()

from lightning_robust.callbacks._adp import ADP
from lightning_robust.callbacks._adveoap import AdvEOAP
from lightning_robust.callbacks._adversarial_training import AdversarialTraining
from lightning_robust.callbacks._awp import AWP
from lightning_robust.callbacks._dverge import DVERGE
from lightning_robust.callbacks._ensemble_penalty import EnsemblePenalty
from lightning_robust.callbacks._fast_adversarial_training import FastAdversarialTraining
from lightning_robust.callbacks._gal import GAL
from lightning_robust.callbacks._igat import IGAT
from lightning_robust.callbacks._lotos import LOTOS
from lightning_robust.callbacks._monitor.monitor import RobustnessMonitor
from lightning_robust.callbacks._pdd import PDD
from lightning_robust.callbacks._soft_equivariance import SoftEquivariance
from lightning_robust.callbacks._spectral_clip import SpectralClip
from lightning_robust.callbacks._trades import TRADES
from lightning_robust.callbacks._training import TrainingCallback
from lightning_robust.callbacks._trs import TRS

__all__ = [
    "ADP",
    "AWP",
    "DVERGE",
    "GAL",
    "IGAT",
    "LOTOS",
    "PDD",
    "TRADES",
    "TRS",
    "AdvEOAP",
    "AdversarialTraining",
    "EnsemblePenalty",
    "FastAdversarialTraining",
    "RobustnessMonitor",
    "SoftEquivariance",
    "SpectralClip",
    "TrainingCallback",
]
