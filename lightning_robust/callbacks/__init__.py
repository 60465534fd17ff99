"""Callbacks for a Trainer from `lightning` or from `pytorch_lightning`."""

from lightning_robust.callbacks._adveoap import AdvEOAP
from lightning_robust.callbacks._adversarial_training import AdversarialTraining
from lightning_robust.callbacks._lotos import LOTOS
from lightning_robust.callbacks._monitor import RobustnessMonitor
from lightning_robust.callbacks._soft_equivariance import SoftEquivariance
from lightning_robust.callbacks._spectral_clip import SpectralClip

__all__ = ["LOTOS", "AdvEOAP", "AdversarialTraining", "RobustnessMonitor", "SoftEquivariance", "SpectralClip"]
