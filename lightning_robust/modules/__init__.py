"""Ready-made LightningModules. `forward(x)` takes pixels and gives logits."""

from lightning_robust.modules._architectures import ResNet, StandardCNN
from lightning_robust.modules._classifier import Classifier, EnsembleClassifier
from lightning_robust.modules._ensembles import AdvEOAPEnsemble, LOTOSEnsemble

__all__ = ["AdvEOAPEnsemble", "Classifier", "EnsembleClassifier", "LOTOSEnsemble", "ResNet", "StandardCNN"]
