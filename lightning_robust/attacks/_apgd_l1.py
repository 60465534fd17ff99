"""The step rule of l1-APGD (Croce and Hein, 2021): sparse sign steps, in a ball that narrows to eps."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_robust.attacks._loop import ActiveSamples, AscentRule
from lightning_robust.attacks._row_updates import update_rows
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.noise import normal_from_uniform, uniform_per_sample

_CHANGED_PER_MOVED = 1.5
_SPARSER = 0.95
_DECAY = 1.5
_SHORTEST_STEP = 0.1
_FIRST_SHARE_MOVED = 0.2


class L1APGDRule(AscentRule):
    """Three phases search at 3, 2 and 1 times eps, each from the best point of the one before.

    A step moves two thirds as many entries as the best point has changed.
    """

    keeps_best = True

    def start(self, active: ActiveSamples) -> None:
        assert self.seed is not None
        feasible, active.objective = active.feasible, self.objective[active.index]
        entries = feasible.free.size
        normal = normal_from_uniform(uniform_per_sample(feasible.x, entries, self.seed))
        pixel_range = (feasible.upper - feasible.lower).nan_to_num_(posinf=1)
        _begin_phase(active, pixel_range.mul_(normal), _phase(0, self.steps)[0])
        # A dense first step finds more errors, but only if the wide phases have the steps to thin it out again.
        thinnings = min(2 * _wide_steps(self.steps), math.log(_FIRST_SHARE_MOVED * entries, _CHANGED_PER_MOVED))
        active.changed.clamp_(min=_CHANGED_PER_MOVED ** (thinnings + 1))

    def is_feasible(self, active: ActiveSamples) -> Tensor:
        return active.is_inside

    def step(self, active: ActiveSamples, number: int) -> None:
        width, phase = _phase(number, self.steps)
        _track_best(active, is_first=number == phase.start)
        if width > 1 and number + 1 == phase.stop:
            _begin_phase(active, active.best_delta, width - 1)
            return
        ball = _widened(active.feasible, width)
        if number in phase[:: max(4 * len(phase) // 100, 1)][1:]:
            _review(active, ball.eps)
        count = (active.changed / _CHANGED_PER_MOVED).long().clamp_(min=1)
        direction = _sparse_signs(active.gradient, count, ball)
        active.delta = ball.project(torch.addcmul(active.delta, direction, active.length))


def _wide_steps(steps: int) -> int:
    return 3 * steps // 10


def _phase(number: int, steps: int) -> tuple[int, range]:
    """The radius at this step as a multiple of eps, and all the steps that have it."""
    wide = _wide_steps(steps)
    phases = {3: range(wide), 2: range(wide, 2 * wide), 1: range(2 * wide, steps)}
    return next((width, phase) for width, phase in phases.items() if number in phase)


def _widened(feasible: FeasibleSet, width: int) -> FeasibleSet:
    return replace(feasible, eps=width * feasible.eps)


def _begin_phase(active: ActiveSamples, delta: Tensor, width: int) -> None:
    ball = _widened(active.feasible, width)
    active.delta = ball.project(delta)
    active.changed = _count_changed(active.delta)
    active.length = torch.full_like(active.changed, ball.eps)
    active.is_inside = torch.full_like(active.index, width == 1, dtype=torch.bool)


def _track_best(active: ActiveSamples, is_first: bool) -> None:
    loss = active.objective.progress(active.outputs).to(active.delta)
    active.gradient = active.feasible.per_pixel(active.gradient)
    if is_first:
        active.best_loss = torch.full_like(loss, -torch.inf)
        active.best_delta, active.best_gradient = active.delta.clone(), active.gradient.clone()
    pairs = (active.best_loss, loss), (active.best_delta, active.delta), (active.best_gradient, active.gradient)
    update_rows(loss > active.best_loss, *pairs)


def _review(active: ActiveSamples, radius: float) -> None:
    """Samples whose best point has become sparser go back to it, with a full step. The others take shorter steps."""
    changed = _count_changed(active.best_delta)
    sparser = changed < _SPARSER * active.changed
    active.length = torch.where(sparser, radius, (active.length / _DECAY).clamp(min=_SHORTEST_STEP * radius))
    active.changed = changed
    update_rows(sparser.squeeze(1), (active.delta, active.best_delta), (active.gradient, active.best_gradient))


def _count_changed(delta: Tensor) -> Tensor:
    return delta.sign().abs_().sum(dim=1, keepdim=True)


def _sparse_signs(gradient: Tensor, count: Tensor, feasible: FeasibleSet) -> Tensor:
    """The signs of each row's `count` largest entries, at an l1 length of 1.

    Entries that the bounds leave no room are passed over, or a sparse step could consist of nothing else.
    """
    signs = gradient.clamp(feasible.lower, feasible.upper).sign_()
    sizes = gradient * signs
    most = int(count.max()) if count.is_cpu else sizes.shape[1]  # a GPU sorts sooner than it answers
    least = sizes.topk(most, dim=1).values.gather(1, count - 1)
    signs *= sizes.ge_(least)
    return signs.div_(_count_changed(signs).clamp_(min=1))
