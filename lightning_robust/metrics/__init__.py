"""Metrics whose `update` takes `(model, x, y)`. The model is never stored."""

from lightning_robust.metrics._accuracy import AdversarialAccuracy, CleanAccuracy

__all__ = ["AdversarialAccuracy", "CleanAccuracy"]
