"""Telling a step's task from its loss, or else from the shapes of its scores and targets."""

import torch
from torch import Tensor

from lightning_robust.core.discovery.choice.prediction import Prediction
from lightning_robust.core.discovery.watch.score_uses import ABSOLUTE_LOSSES, BINARY_LOSSES, CLASS_LOSSES, Use
from lightning_robust.core.host_copies import on_host
from lightning_robust.core.labels import are_distributions
from lightning_robust.core.step_task import (
    TORCH_IGNORE_INDEX,
    StepTask,
    TaskKind,
    kind_from_shapes,
    kind_of_binary_targets,
)

_MULTI_LABEL: TaskKind = "multi-label classification"


class TaskReader:
    """For the batches of one step.

    Classifiers are trained with a binary cross-entropy too, so a batch with one label in each row does not show that
    other batches may have more.
    """

    def __init__(self, has_multi_label_metric: bool) -> None:
        self.is_multi_label = has_multi_label_metric
        self._has_measured_classes = False

    def read(self, step: str, prediction: Prediction, targets: Tensor, is_training: bool) -> StepTask:
        use, shape = prediction.use, prediction.scores.sample_shape(len(targets))
        if prediction.is_partial:
            return _in_doubt(step, "gives its loss only a part of each sample's targets")
        if use is not None and use.kind == "regression":
            if use.function == "poisson_nll_loss":
                return _in_doubt(step, "has a Poisson loss, whose outputs need not be the predictions")
            return StepTask("regression", loss="absolute" if use.function in ABSOLUTE_LOSSES else "squared")
        kind = _kind_of(use, shape, targets)
        if kind is None:
            return _in_doubt(step, f"has scores of shape {tuple(shape)} for targets of {tuple(targets.shape[1:])}")
        if kind == "classification" and targets.shape[1:].numel() > 1 and not _has_loss(use, CLASS_LOSSES):
            kind = _MULTI_LABEL if self.is_multi_label else kind
            self._has_measured_classes |= not (self.is_multi_label or is_training)
        elif kind == _MULTI_LABEL:
            self.is_multi_label = True
            if self._has_measured_classes:
                doubt = f"{step} has several labels for a sample, and its first batches had one for each."
                return StepTask(kind, doubt=f"{doubt} Give the attack task=MultiLabel().")
        return StepTask(kind, TORCH_IGNORE_INDEX if use is None or use.ignore_index is None else use.ignore_index)


def _kind_of(use: Use | None, shape: torch.Size, targets: Tensor) -> TaskKind | None:
    if use is None or (use.kind == "prediction" and not _has_a_target_for_each(shape, targets)):
        return kind_from_shapes(shape, targets)
    if targets.shape[1:].numel() == 1:
        return "classification"
    if use.kind == "loss" and not _has_loss(use, BINARY_LOSSES):
        return "segmentation" if shape[1:].numel() > 1 else "classification"
    if use.kind == "prediction":
        return kind_from_shapes(shape, targets.where(targets != use.ignore_index, 0) if use.ignore_index else targets)
    is_flat = shape[1:].numel() == 1
    if is_flat and are_distributions(on_host(targets).flatten(1)):
        return "classification"
    return kind_of_binary_targets(shape)


def _has_a_target_for_each(shape: torch.Size, targets: Tensor) -> bool:
    return targets.shape[1:].numel() == shape.numel() > 1


def _has_loss(use: Use | None, functions: tuple[str, ...]) -> bool:
    return use is not None and use.function in functions


def _in_doubt(step: str, reason: str) -> StepTask:
    return StepTask(
        "a loss of its own",
        doubt=f"{step} {reason}, so its task is not known. Give the attack task=, such as "
        "Segmentation(ignore_index=255), Regression() or a Task of your own.",
    )
