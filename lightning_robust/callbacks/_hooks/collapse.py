"""Noticing that adversarial training has made a model predict one class for everything."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.errors import warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import main_classes, read_labels
from lightning_robust.core.logits import class_logits

_BATCHES_KEPT = 8
_SAMPLES_PER_BATCH = 32
_FEWEST_SAMPLES = 16
_COLLAPSED_SHARE = 0.99
_VARIED_LABELS_SHARE = 0.95


class CollapseCheck:
    """Keeps the start of the latest clean batches, and asks the model about them."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Any, int]] = deque(maxlen=_BATCHES_KEPT)

    def keep(self, batch: Any, batch_idx: int, view: BatchView) -> None:
        size = len(view.inputs)
        if view.needs_whole_batch and size > _SAMPLES_PER_BATCH:
            while len(self._batches) * size >= _BATCHES_KEPT * _SAMPLES_PER_BATCH:
                self._batches.popleft()
        rows = slice(None if view.needs_whole_batch else _SAMPLES_PER_BATCH)
        self._batches.append((take_rows(batch, size, rows), batch_idx))

    def run(self, follower: StepFollower) -> float | None:
        """Warn if need be, and return the share of the most predicted class. The kept batches are used up."""
        predictions, classes = [], []
        while self._batches:
            view = follower.follow(*self._batches.popleft())
            rows, are_stand_ins = view.rows_to_run()
            if not view.count(rows):
                continue
            with view.samples(rows) as (x, y), evaluation_guard(view.model, x) as (x,), torch.no_grad():
                logits = class_logits(view.model(x), len(x))
            if not are_stand_ins:
                predictions.append(logits.argmax(dim=1))
                classes.append(main_classes(read_labels(y, len(x), logits.shape[1])))
        if not predictions:
            return None
        share = _top_share(torch.cat(predictions))
        labels = torch.cat(classes)
        if share >= _COLLAPSED_SHARE and len(labels) >= _FEWEST_SAMPLES and _top_share(labels) <= _VARIED_LABELS_SHARE:
            warn(
                "Predictions have collapsed to one class. Such a model looks robust on that class and is useless. "
                "If it lasts beyond the first epochs, lower eps or the learning rate, or set warmup_epochs=. "
                "AdversarialTraining also has clean_share=."
            )
        return share


def _top_share(classes: Tensor) -> float:
    return int(classes.unique(return_counts=True)[1].max()) / len(classes)
