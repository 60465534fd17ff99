"""Callbacks for a Trainer from `lightning` or from `pytorch_lightning`."""

from lightning_robust.callbacks._adveoap import AdvEOAP
from lightning_robust.callbacks._adversarial_training import AdversarialTraining
from lightning_robust.callbacks._monitor import RobustnessMonitor

__all__ = ["AdvEOAP", "AdversarialTraining", "RobustnessMonitor"]
