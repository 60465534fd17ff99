"""Noticing that adversarial training has made a model predict one class for everything."""

from collections import deque

import torch
from torch import Tensor

from lightning_robust._discovery import Model
from lightning_robust._errors import warn
from lightning_robust._guard import evaluation_guard
from lightning_robust._labels import main_classes, read_labels
from lightning_robust._logits import class_logits

_BATCHES_KEPT = 8
_SAMPLES_PER_BATCH = 32
_FEWEST_SAMPLES = 16
_COLLAPSED_SHARE = 0.99
_VARIED_LABELS_SHARE = 0.95


class CollapseCheck:
    """Keeps the start of the latest clean batches, and asks the model about them."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Tensor, Tensor]] = deque(maxlen=_BATCHES_KEPT)

    def keep(self, x: Tensor, y: Tensor) -> None:
        self._batches.append((x[:_SAMPLES_PER_BATCH].detach().clone(), y[:_SAMPLES_PER_BATCH].clone()))

    def run(self, model: Model) -> float | None:
        """Warn if need be, and return the share of the most predicted class. The kept batches are used up."""
        if not self._batches:
            return None
        predictions, classes = [], []
        with evaluation_guard(model, self._batches[0][0]), torch.no_grad():
            while self._batches:
                x, y = self._batches.popleft()
                logits = class_logits(model(x), len(x))
                predictions.append(logits.argmax(dim=1))
                classes.append(main_classes(read_labels(y, len(x), logits.shape[1])))
        share = _top_share(torch.cat(predictions))
        labels = torch.cat(classes)
        if share >= _COLLAPSED_SHARE and len(labels) >= _FEWEST_SAMPLES and _top_share(labels) <= _VARIED_LABELS_SHARE:
            warn(
                "Predictions have collapsed to one class. Such a model looks robust on that class and is useless. "
                "If it lasts beyond the first epochs, lower eps or the learning rate, or set warmup_epochs= or "
                "clean_share= on AdversarialTraining."
            )
        return share


def _top_share(classes: Tensor) -> float:
    return int(classes.unique(return_counts=True)[1].max()) / len(classes)
