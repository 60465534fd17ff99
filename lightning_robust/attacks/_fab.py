"""The targeted fast adaptive boundary attack (Croce and Hein, 2020)."""

import math

import torch
from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, AscentRule, StepRule
from lightning_robust.attacks._losses import likeliest_rivals, margin
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import outputs_to_choose_by
from lightning_robust.core.errors import MOST_STEPS, check_count
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace

_OVERSHOOT = 1.05
_MOST_PULL_TO_INPUT = 0.1
_RETREAT = 0.9
_MOST_NEWTON_STEPS = 30


class FAB(BallAttack):
    """Walks along the boundary to a wrong class, towards the input. It succeeds if it gets within `eps`.

    It draws no random numbers, so `seed` has no effect.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        steps: Steps in each run. Each costs two forward passes and a backward pass.
        norm: `"linf"`, `"l2"` or `"l1"`.
        targets: There is a run towards each of this many likeliest wrong classes. `y` holds the true labels.

    The other arguments are those of `APGD`.

    Example:
        >>> x, y = torch.tensor([[0.6, 0.4]]), torch.tensor([0])
        >>> FAB(eps=0.25)(lambda x: 3 * x, x, y)  # just past the boundary
        tensor([[0.4950, 0.5050]])
    """

    _norms = ("linf", "l2", "l1")
    _needs_classes = True

    def __init__(
        self,
        eps: Values,
        steps: int = 100,
        norm: str = "linf",
        *,
        targets: int = 9,
        early_stop: bool = True,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
    ) -> None:
        super().__init__(eps, norm, False, space, seed, tuned, "float32")
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.targets = check_count("targets", targets)
        self.early_stop = early_stop

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            rivals = likeliest_rivals(outputs_to_choose_by(probed, x), objective.y, self.targets)
            return [_FABRule(oracle, objective.with_surrogate(margin, rival), self.steps, None) for rival in rivals]

        return self._search_ball(probed, x, y, plan)


class _FABRule(AscentRule):
    """Its iterates are the points just past the linearised boundary. It takes gradients where it retreats to."""

    keeps_best = True

    def start(self, active: ActiveSamples) -> None:
        super().start(active)
        active.nearest, active.distance = active.delta, torch.full_like(active.delta[:, :1], math.inf)
        active.delta = self._across_boundary(active, active.delta)

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor:
        active.size = active.feasible.size(active.delta)
        return self.oracle.logits(inputs, active.index)

    def is_feasible(self, active: ActiveSamples) -> Tensor:
        return active.size.squeeze(1) <= active.feasible.eps

    def step(self, active: ActiveSamples, number: int) -> None:
        feasible, crossed = active.feasible, active.objective.is_reached(active.outputs).unsqueeze(1)
        nearer = crossed & (active.size < active.distance)
        active.distance = torch.where(nearer, active.size, active.distance)
        active.nearest = torch.where(nearer | active.distance.isinf(), active.delta, active.nearest)
        if number + 1 < self.steps:
            active.delta = self._across_boundary(active, active.delta * torch.where(crossed, _RETREAT, 1.0))
        else:  # the nearest error may lie just outside the ball, and still be one on the ball's surface
            factor = (feasible.eps / feasible.size(active.nearest)).nan_to_num(1, 1).clamp(min=1)
            active.delta = feasible.project(active.nearest * factor)

    def _across_boundary(self, active: ActiveSamples, delta: Tensor) -> Tensor:
        inputs = active.feasible.rough_inputs(delta)
        logits, gradient = self.oracle.logits_and_gradient(inputs, active.objective, active.index)
        return _towards_boundary(active.feasible, delta, active.objective.loss(logits), gradient)


def _towards_boundary(feasible: FeasibleSet, delta: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
    """Mixes the moves onto the linearised boundary from `delta` and from the clean input."""
    normal = feasible.per_pixel(gradient)
    scale = normal.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(normal.dtype).tiny)
    normal, gain = normal / scale, (-value.unsqueeze(1).to(normal) / scale).nan_to_num(0, 0, 0)
    order = feasible.norm.order
    from_here = shortest_move(normal, gain, feasible.lower - delta, feasible.upper - delta, order)
    gain_from_input = gain + (normal * delta).sum(dim=1, keepdim=True)
    from_input = shortest_move(normal, gain_from_input, feasible.lower, feasible.upper, order)
    here, there = feasible.size(from_here), feasible.size(from_input)
    pull = (here / (here + there)).nan_to_num(0).clamp(max=_MOST_PULL_TO_INPUT)
    mixed = torch.lerp(delta + _OVERSHOOT * from_here, _OVERSHOOT * from_input, pull)
    return mixed.clamp_(feasible.lower, feasible.upper)


def shortest_move(normal: Tensor, gain: Tensor, lower: Tensor, upper: Tensor, order: float) -> Tensor:
    """The shortest move in the box whose product with `normal` is `gain`; if there is none, the one that comes nearest.

    Coordinates move by `t` for linf, or by `t` times their entry of `normal` for l2, until they meet the box. The
    product is then concave and piecewise linear in `t`. Newton's method ends exactly, and on a CPU sooner than a sort.
    """
    toward = normal * gain.sign()
    if order == 1:
        return _steepest_first(toward, gain.abs(), lower, upper)
    rate = toward.sign() if order == math.inf else toward
    solve = _move_by_newton if normal.is_cpu else _move_by_sorting
    return solve(toward, rate, gain.abs(), lower, upper)


def _move_by_newton(toward: Tensor, rate: Tensor, wanted: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    weight, limits = toward * rate, torch.finfo(toward.dtype)
    t = (wanted / weight.sum(dim=1, keepdim=True).clamp(min=limits.tiny)).clamp(max=limits.max)
    for _ in range(_MOST_NEWTON_STEPS):
        free_move = t * rate
        move = free_move.clamp(lower, upper)
        missing = wanted - torch.linalg.vecdot(toward, move).unsqueeze(1)
        slope = torch.linalg.vecdot(weight, torch.eq(move, free_move, out=free_move)).unsqueeze(1)
        unfinished = (missing > 100 * limits.eps * wanted) & (slope > 0)
        if not unfinished.any():
            break
        t = torch.where(unfinished, t + missing / slope, t).clamp(max=limits.max)
    return move


def _move_by_sorting(toward: Tensor, rate: Tensor, wanted: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """A concave function is the least of its linear pieces, so `t` is the largest that any piece asks for."""
    limits = torch.finfo(toward.dtype)
    whole = (toward.sign() * limits.max).clamp_(lower, upper)
    order = (whole / rate).nan_to_num_(0).argsort(dim=1)  # in which coordinates meet the box
    gained = torch.nn.functional.pad((toward * whole).gather(1, order)[:, :-1].cumsum(dim=1), (1, 0))
    slopes = (toward * rate).gather(1, order).flip(1).cumsum(dim=1).flip(1)
    t = ((wanted - gained) / slopes.clamp_(min=limits.tiny)).nan_to_num_(0).amax(dim=1, keepdim=True)
    return (t * rate).clamp_(lower, upper)


def _steepest_first(toward: Tensor, wanted: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The shortest move in l1: the steepest coordinates go to the box in turn, until the product is `wanted`."""
    slopes, order = toward.abs().sort(dim=1, descending=True, stable=True)
    limits = torch.finfo(toward.dtype)
    whole = (toward.sign() * limits.max).clamp_(lower, upper).gather(1, order)
    gains = (slopes * whole.abs()).clamp_(max=wanted)
    missing = (wanted - gains.cumsum(dim=1)).add_(gains).clamp_(min=0)
    needed = missing.div_(slopes.clamp_(min=limits.tiny))
    return torch.zeros_like(toward).scatter_(1, order, whole.clamp_(-needed, needed))
