"""Ready-made LightningModules. `forward(x)` takes pixels and gives logits."""

# ruff: noqa: E402
from lightning_robust.core.frameworks import import_lightning

import_lightning()

from lightning_robust.modules._architectures import ResNet, StandardCNN
from lightning_robust.modules._canonicalized import CanonicalizedClassifier
from lightning_robust.modules._classifier import Classifier, EnsembleClassifier
from lightning_robust.modules._ensembles import AdvEOAPEnsemble, LOTOSEnsemble
from lightning_robust.modules._equivariant import (
    CascadedGCNN,
    EquivariantCNN,
    GroupResNet,
    ParallelGCNN,
    ScaleEquivariantCNN,
    WeightedParallelGCNN,
)

__all__ = [
    "AdvEOAPEnsemble",
    "CanonicalizedClassifier",
    "CascadedGCNN",
    "Classifier",
    "EnsembleClassifier",
    "EquivariantCNN",
    "GroupResNet",
    "LOTOSEnsemble",
    "ParallelGCNN",
    "ResNet",
    "ScaleEquivariantCNN",
    "StandardCNN",
    "WeightedParallelGCNN",
]
