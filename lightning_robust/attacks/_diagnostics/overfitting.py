"""Catastrophic overfitting: a model learns to withstand one gradient step, and falls to several."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.attacks._fgsm import FGSM
from lightning_robust.attacks._noisy_fgsm import NoisyFGSM
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._pgd import PGD
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import main_classes, read_labels
from lightning_robust.core.logits import Model, class_logits, is_invalid
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.per_feature import Radius, largest
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Classification, Task
from lightning_robust.tasks.internal import ManyDecisions

COMPARISON_SHAPE = 3, 4

_PGD_STEPS = 5
_WIDE = 0.2
_NEAR_BEST = 0.05
_CHECKS_TO_BE_SURE = 4
_LEAST_SHARE_OF_RISE = 0.25


def compare_attacks(model: Model, x: Tensor, y: Tensor, eps: Radius, space: InputSpace, task: Task) -> Tensor:
    """Sums over the samples for `read_comparison`, of shape `COMPARISON_SHAPE`. Each kind of task has a row."""
    if isinstance(task, Classification):
        return _in_row(0, count_survivors(model, x, y, eps, space))
    # The first is the step that training takes.
    attacks = NoisyFGSM(eps, 0, space)._replace(task=task), PGD(eps, _PGD_STEPS, space=space, task=task)
    moved = [attack.for_training(0, 0)(model, x, y) for attack in attacks]
    with evaluation_guard(model, x, y, *moved) as (x, y, *moved), torch.no_grad():
        probed = ProbedModel(model, x, form=task._output_form, forward_only=True, afresh=True)
        if isinstance(task, ManyDecisions):
            y = task._read_targets(y, probed.output_shape)
            one_step, multi_step = (_share_right(task, probed.logits(inputs), y) for inputs in moved)
            void = task._lacks_targets(y)
            counts = torch.ones_like(one_step) if void is None else ~void
            return _in_row(1, torch.stack([counts, one_step, one_step.minimum(multi_step)]).sum(dim=1))
        objective = Objective.reading(y, probed, task)
        clean, one_step, multi_step = (objective.loss(probed.logits(inputs)) for inputs in (x, *moved))
        return _in_row(
            2, torch.stack([torch.ones_like(clean), clean, one_step, one_step.maximum(multi_step)]).sum(dim=1)
        )


def read_comparison(sums: Tensor) -> "Accuracies | Losses | None":
    """`None` if there were no samples."""
    for row, (samples, *values) in enumerate(sums.tolist()):
        if samples:
            first, second, third = (value / samples for value in values)
            return (
                Losses(round(samples), first, second, third)
                if row == 2
                else Accuracies(round(samples), first, second, row == 1)
            )
    return None


def _in_row(row: int, sums: Tensor) -> Tensor:
    rows, columns = COMPARISON_SHAPE
    return nn.functional.pad(sums.float()[None], (0, columns - len(sums), row, rows - row - 1))


def _share_right(task: ManyDecisions, outputs: Tensor, y: Tensor) -> Tensor:
    is_right, counted = task._margins(outputs, y) > 0, task._counted(y)
    return task._mean((is_right if counted is None else is_right & counted).float(), y)


def count_survivors(model: Model, x: Tensor, y: Tensor, eps: Radius, space: InputSpace) -> Tensor:
    """Three numbers: the samples, those that withstand FGSM, and those that withstand PGD too."""

    def logits_at(inputs: Tensor) -> Tensor:
        with evaluation_guard(model, inputs) as (inputs,), torch.no_grad():
            return class_logits(model(inputs), len(inputs))

    def withstands(attack: FGSM | PGD) -> Tensor:
        # As in training, but with the early stop that `for_training` would take away. A search through a
        # canonicaliser's poses after both attacks would close the gap between them.
        logits = logits_at(attack._replace(_is_for_training=True)(model, x, classes))
        return (logits.argmax(dim=1) == classes) & ~is_invalid(logits)

    # Both attacks get hard labels, since one that follows soft labels is weaker for that reason alone.
    are_classes = y.ndim == 1 and y.dtype == torch.long
    classes = (y if are_classes else main_classes(read_labels(y, len(x), logits_at(x).shape[1]))).to(x.device)
    one_step = withstands(FGSM(eps, space=space, task=Classification()))
    multi_step = one_step & withstands(PGD(eps, _PGD_STEPS, space=space, task=Classification()))
    return torch.stack([torch.ones_like(one_step), one_step, multi_step]).sum(dim=1)


class Losses(NamedTuple):
    """Means, for a task without accuracies."""

    samples: int
    clean: float
    one_step: float
    multi_step: float

    @property
    def is_hollow(self) -> bool:
        """Whether one step finds little of the rise that several find, and these add half to its loss."""
        is_missed = self.one_step - self.clean < _LEAST_SHARE_OF_RISE * (self.multi_step - self.clean)
        return is_missed and self.multi_step - self.one_step > abs(self.one_step) / 2


class Accuracies(NamedTuple):
    """Of the samples, or the mean of that of each one's pixels or labels."""

    samples: int
    one_step: float
    multi_step: float
    are_means: bool = False
    """Those vary less from sample to sample than a yes or no does."""

    @property
    def gap(self) -> float:
        return self.one_step - self.multi_step

    @property
    def margin(self) -> float:
        """The least change that counts. On few samples it is four standard errors, so that chance does not."""
        return max(_WIDE, (1 if self.are_means else 2) / math.sqrt(self.samples))

    @property
    def is_hollow(self) -> bool:
        """Whether most of the one-step accuracy, and much in all, is lost to more steps."""
        return self.gap >= self.margin and self.multi_step < self.one_step / 2


@dataclass
class OverfittingRule:
    """Judges a run's checks, one after another.

    A fall of multi-step accuracy alone is no collapse, since a bad epoch lowers both accuracies. Nor is a wide gap
    alone, which a model from plain training starts with.
    """

    best: float
    """The highest multi-step accuracy at the run's present level."""
    least_gap: float
    eps: float
    """At which `best` was measured. At a larger one accuracy is lower for that reason alone."""
    hollow_checks: int = 0
    low_checks: int = 0

    @classmethod
    def starting_from(cls, first: Accuracies, eps: Radius) -> "OverfittingRule":
        """The first look is at few samples, so both of its values get the benefit of the doubt."""
        error = math.sqrt(first.gap * (1 - first.gap) / first.samples)
        return cls(max(first.multi_step - first.margin, 0.0), first.gap + 2 * error, largest(eps))

    def judge(self, now: Accuracies, eps: Radius) -> Literal["sound", "doubtful", "collapsed"]:
        widening, fall, is_comparable = now.gap - self.least_gap, self.best - now.multi_step, largest(eps) == self.eps
        self.least_gap = min(self.least_gap, now.gap)
        is_wide, is_narrow = widening >= now.margin, widening < _WIDE / 2
        is_suspect = is_wide and now.is_hollow and fall > -_NEAR_BEST
        self.hollow_checks = self.hollow_checks + 1 if is_suspect else 0
        self.low_checks = self.low_checks + 1 if is_narrow and fall > _NEAR_BEST else 0
        if is_suspect:
            # A young run may pass through such a state, and has little to lose by going on.
            is_plain = widening >= 2 * now.margin or (is_comparable and fall >= now.margin / 2)
            return "collapsed" if is_plain or self.hollow_checks >= _CHECKS_TO_BE_SURE else "doubtful"
        # A best may be out of reach for good, as that of always predicting the most common class is.
        if not is_comparable or self.low_checks >= _CHECKS_TO_BE_SURE:
            self.best, self.eps, self.low_checks = now.multi_step, largest(eps), 0
            return "sound"
        if fall <= _NEAR_BEST:
            self.best = max(self.best, now.multi_step)
            return "sound"
        return "collapsed" if is_wide and fall >= now.margin else "doubtful"
