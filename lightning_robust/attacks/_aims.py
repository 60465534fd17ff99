"""The runs that a task needs. One climb of its loss is not always enough, and not always the best."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.tasks import MultiLabel, Regression, Segmentation
from lightning_robust.tasks.internal import ManyDecisions

Purpose = Literal["one run", "training", "first error", "strongest"]

_LABELS_SCREENED = 128
_LABELS_TRIED = 5


def aims_of(
    objective: Objective,
    oracle: GradientOracle,
    feasible: FeasibleSet,
    purpose: Purpose,
    *,
    uses_gradients: bool,
    iterates: bool,
) -> list[Objective]:
    """What to climb, in turn. A subclass that has a loss of its own gets that alone."""
    loss = type(objective.task).loss
    if loss is Regression.loss and oracle.probed.num_classes == 1 and purpose != "one run":
        return [objective.with_surrogate(_output), objective.with_surrogate(_negated_output)]
    if loss is Segmentation.loss or (loss is MultiLabel.loss and purpose in ("one run", "training")):
        return [_flipping_many(objective, iterates)]
    if loss is MultiLabel.loss:
        singly = _nearest_labels(objective, oracle, feasible, uses_gradients)
        return [*([_flipping_many(objective, iterates)] if purpose == "strongest" else []), objective, *singly]
    return [objective]


def _flipping_many(objective: Objective, iterates: bool) -> Objective:
    return replace(objective, surrogate=partial(_masked_cross_entropy, iterates=iterates), gauge=_mean_cross_entropy)


def decisions_of(objective: Objective) -> ManyDecisions:
    assert isinstance(objective.task, ManyDecisions)
    return objective.task


def _output(objective: Objective, outputs: Tensor) -> Tensor:
    return outputs.flatten()


def _negated_output(objective: Objective, outputs: Tensor) -> Tensor:
    return -outputs.flatten()


def _masked_cross_entropy(objective: Objective, outputs: Tensor, iterates: bool) -> Tensor:
    losses, is_wanted = decisions_of(objective)._losses_to_climb(outputs, objective.y, iterates)
    return losses.where(is_wanted, 0).mean(dim=1)


def _mean_cross_entropy(objective: Objective, outputs: Tensor) -> Tensor:
    task = decisions_of(objective)
    return task._mean(task._cross_entropies(outputs, objective.y), objective.y)


def _against_label(objective: Objective, outputs: Tensor) -> Tensor:
    assert objective.rivals is not None
    return -decisions_of(objective)._margins(outputs, objective.y).gather(1, objective.rivals[:, None])[:, 0]


def _nearest_labels(
    objective: Objective, oracle: GradientOracle, feasible: FeasibleSet, uses_gradients: bool
) -> list[Objective]:
    """A run for each of the labels whose margin is least or, with gradients, a linear model would use up first."""
    margins = decisions_of(objective)._margins(oracle.logits(feasible.x), objective.y)
    margins = margins.masked_fill(margins < 0, math.inf)  # those that are wrong already come last
    labels = margins.argsort(dim=1, stable=True)[:, : _LABELS_SCREENED if uses_gradients else _LABELS_TRIED]
    if labels.shape[1] > _LABELS_TRIED:
        shares = []
        for label in labels.unbind(dim=1):
            _, loss, gradient = oracle.loss_and_gradient(feasible.x, objective.with_surrogate(_against_label, label))
            gain = (feasible.per_pixel(gradient) * feasible.steepest(gradient)).sum(dim=1)
            shares.append((-loss / gain.clamp(min=torch.finfo(gain.dtype).tiny)).masked_fill(loss > 0, math.inf))
        labels = labels.gather(1, torch.stack(shares, dim=1).argsort(dim=1, stable=True)[:, :_LABELS_TRIED])
    return [objective.with_surrogate(_against_label, label) for label in labels.unbind(dim=1)]
