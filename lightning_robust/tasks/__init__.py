"""What a sample's loss is, and when an attack has broken it."""

from lightning_robust.tasks._base import Task
from lightning_robust.tasks._classification import Classification
from lightning_robust.tasks._multi_label import MultiLabel
from lightning_robust.tasks._regression import Regression
from lightning_robust.tasks._segmentation import Segmentation

__all__ = ["Classification", "MultiLabel", "Regression", "Segmentation", "Task"]
