"""One run: descent on the margin to one wrong class, in a ball whose radius follows the boundary."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.attacks._loop import ActiveSamples, StepRule
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._row_updates import update_rows
from lightning_robust.core.speculation import can_skip
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.norms import _bound_ahead as bound_ahead
from lightning_robust.core.threat.norms import unit_length


class Tuning(NamedTuple):
    blur: float
    """The first width of the ReLUs' gradients."""
    length: float
    """Of the first step, as a multiple of the radius."""


TUNINGS = {math.inf: Tuning(0.3, 2), 2: Tuning(0.3, 2), 1: Tuning(0.4, 0.7)}
"""By the order of the norm."""
_BLURRED_SHARE_OF_RUN = 0.7
_MOMENTUM = 0.25
_MOST_GROWTH = 2


class Lead(NamedTuple):
    """For each sample, a wrong class and a point near the boundary to it. All but `classes` have two axes."""

    classes: Tensor
    clean_margin: Tensor
    """How far the label is ahead of that class at the input. A run from there sets it."""
    delta: Tensor
    distance: Tensor
    """Where the boundary seems to be along `delta`. Infinite if nothing has been gained."""


@dataclass
class BoundaryDescent(StepRule):
    """Each step moves along the gradient, and sets the radius to where the linearised margin is 0.

    Attributes:
        first: Where it starts. From the input it takes the steepest step, as a linear model needs.
        farthest: A column of the largest radii.
        gradients: How many it takes.
        lead: After the run, its nearest error, or its last iterate if that promises a nearer one.
    """

    oracle: GradientOracle
    objective: Objective
    first: Lead
    farthest: Tensor
    gradients: int
    lead: Lead = field(init=False)

    def __post_init__(self) -> None:
        self.steps, self._number = self.gradients + 1, 0  # the last iterate needs no gradient

    def start(self, active: ActiveSamples) -> None:
        active.objective, active.momentum = self.objective.towards(self.first.classes), None
        active.delta, active.error = self.first.delta, self.first.delta.clone()
        active.error_size = torch.full_like(self.farthest, math.inf)

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor:
        if self._number < self.gradients:
            left = max(1 - self._number / self.gradients / _BLURRED_SHARE_OF_RUN, 0)
            blur = TUNINGS[active.feasible.norm.order].blur * left
            outputs, loss, active.gradient = self.oracle.loss_and_gradient(inputs, active.objective, None, blur)
        else:
            outputs, loss = self.oracle.logits_and_loss(inputs, active.objective)
        active.margin = -loss.to(self.farthest).unsqueeze(1)
        return outputs

    def step(self, active: ActiveSamples, number: int) -> None:
        size, self._number = active.feasible.size(active.delta), number + 1
        if number == 0:
            active.clean_margin = torch.where(size == 0, active.margin, self.first.clean_margin)
        nearer = active.objective.is_reached(active.outputs) & (size < active.error_size).squeeze(1)
        update_rows(nearer, (active.error, active.delta), (active.error_size, size))
        if number < self.gradients:
            active.delta = self._next(active, size, (1 + math.cos(math.pi * number / self.gradients)) / 2)
            return
        gain = active.clean_margin - active.margin
        distance = torch.where((gain > 0) & (size > 0), size * active.clean_margin / gain, math.inf)
        distance = distance.nan_to_num(math.inf, math.inf).clamp_(min=size / _MOST_GROWTH)
        delta = torch.where(active.error_size < distance, active.error, active.delta)
        self.lead = Lead(self.first.classes, active.clean_margin, delta, distance.minimum(active.error_size))

    def _next(self, active: ActiveSamples, size: Tensor, decay: float) -> Tensor:
        feasible, has_moved = active.feasible, size > 0
        norm, box, gradient = feasible.norm, (feasible.lower, feasible.upper), feasible.per_pixel(active.gradient)
        missing = way_to_boundary(feasible, active.delta, active.margin, gradient)
        radius = torch.where(has_moved, (size + missing).clamp(size / _MOST_GROWTH, size * _MOST_GROWTH), missing)
        radius = radius.clamp_(min=0).minimum(self.farthest)
        direction, tuning = unit_length(gradient, 2), TUNINGS[norm.order]
        active.momentum = direction if active.momentum is None else direction.add_(active.momentum, alpha=_MOMENTUM)
        if can_skip(has_moved):
            return norm.project(norm.steepest(gradient, radius, *box), radius, *box)
        moved = norm.direction(active.momentum, active.delta, *box).mul_(tuning.length * decay * radius)
        moved.addcmul_(active.delta, radius / size)
        if not can_skip(~has_moved):
            moved = torch.where(has_moved, moved, norm.steepest(gradient, radius, *box))
        return norm.project(moved, radius, *box)


def way_to_boundary(feasible: FeasibleSet, delta: Tensor, margin: Tensor, gradient: Tensor) -> Tensor:
    """The margin over the dual norm of its gradient in pixel units, less the entries that push against a bound."""
    free = bound_ahead(gradient, feasible.lower, feasible.upper).ne_(delta).mul_(gradient).abs_()
    if feasible.norm.order == 2:
        slope = torch.linalg.vector_norm(free, dim=1, keepdim=True)
    else:
        slope = free.amax(dim=1, keepdim=True) if feasible.norm.order == 1 else free.sum(dim=1, keepdim=True)
    return (margin / slope).nan_to_num(math.inf, math.inf, -math.inf)
