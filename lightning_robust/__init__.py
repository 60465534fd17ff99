"""Robust training, and robustness figures you can trust, as plug-ins for PyTorch Lightning."""

from lightning_robust._ensemble import Ensemble
from lightning_robust._errors import RobustnessWarning
from lightning_robust._guard import evaluation_guard
from lightning_robust._space import InputSpace

__version__ = "0.1.0"

__all__ = ["Ensemble", "InputSpace", "RobustnessWarning", "evaluation_guard"]
