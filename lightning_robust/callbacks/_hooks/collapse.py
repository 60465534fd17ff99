"""Noticing that adversarial training has made a model predict one class for everything."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.callbacks._hooks.fixed_batch import affordable_samples
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.errors import warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import main_classes, read_labels
from lightning_robust.core.logits import Model, class_logits
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.tasks import Classification, MultiLabel, Segmentation, Task

_BATCHES_KEPT = 8
_SAMPLES_PER_BATCH = 32
_FEWEST_SAMPLES = 16
_COLLAPSED_SHARE = 0.99
_VARIED_LABELS_SHARE = 0.95
_FEWEST_OF_THE_RARE = 0.05


class CollapseCheck:
    """Keeps the start of the latest clean batches, and asks the model about them."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Any, int]] = deque(maxlen=_BATCHES_KEPT)

    def keep(self, batch: Any, batch_idx: int, view: BatchView, task: Task) -> None:
        """Only in a task that has classes."""
        if not isinstance(task, Classification | Segmentation | MultiLabel):
            return
        size, in_all = len(view.inputs), affordable_samples(view, _BATCHES_KEPT * _SAMPLES_PER_BATCH)
        kept = size if view.needs_whole_batch else min(size, max(in_all // _BATCHES_KEPT, 1))
        while self._batches and len(self._batches) * kept >= in_all:
            self._batches.popleft()
        self._batches.append((take_rows(batch, size, slice(kept)), batch_idx))

    def run(self, follower: StepFollower, attack: Attack) -> float | None:
        """Warn if need be, and return the share of the most predicted class. The kept batches are used up."""
        predictions, classes, has_many = [], [], False
        while self._batches:
            view = follower.follow(*self._batches.popleft())
            rows, are_stand_ins = view.rows_to_run()
            if not view.count(rows):
                continue
            with view.samples(rows) as (x, y), evaluation_guard(view.model, x) as (x,), torch.no_grad():
                has_many |= not isinstance(attack.task, Classification)
                predicted, true = _predicted_and_true(view.model, x, y, attack.task)
            if len(true) and not are_stand_ins:
                predictions.append(predicted)
                classes.append(true)
        if not predictions:
            return None
        labels = torch.cat(classes)
        share, true_share = _top_share(torch.cat(predictions)), _top_share(labels)
        # Most pixels may well be background, and most labels absent.
        misses_the_rare = has_many and 1 - share < _FEWEST_OF_THE_RARE * (1 - true_share)
        is_varied = true_share <= _VARIED_LABELS_SHARE or misses_the_rare
        if share >= _COLLAPSED_SHARE and len(labels) >= _FEWEST_SAMPLES and is_varied:
            warn(
                "Predictions have collapsed to one class. Such a model looks robust on that class and is useless. "
                "If it lasts beyond the first epochs, lower eps or the learning rate, or set warmup_epochs=. "
                "AdversarialTraining also has clean_share=."
            )
        return share


def _predicted_and_true(model: Model, x: Tensor, y: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """The class of each sample or of each pixel that counts, or a 0 or 1 for each label."""
    if not isinstance(task, Segmentation | MultiLabel):
        logits = class_logits(model(x), len(x))
        return logits.argmax(dim=1), main_classes(read_labels(y, len(x), logits.shape[1]))
    logits = ProbedModel(model, x, form=task._output_form, forward_only=True, afresh=True).logits(x)
    y = task._read_targets(y, logits.shape[1:])
    predicted = (logits > 0 if logits.numel() == y.numel() else logits.argmax(dim=1)).long().flatten()
    if isinstance(task, MultiLabel):
        return predicted, (y > 0.5).long().flatten()
    counted = task._counted(y).flatten()
    return predicted[counted], y.flatten()[counted]


def _top_share(classes: Tensor) -> float:
    return int(classes.unique(return_counts=True)[1].max()) / len(classes)
