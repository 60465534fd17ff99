"""Auto-PGD (Croce and Hein, 2020 and 2021)."""

from functools import cache

import torch
from torch import Tensor

from lightning_robust.attacks._apgd_l1 import L1APGDRule
from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, AscentRule, StepRule
from lightning_robust.attacks._losses import likeliest_rivals, logit_ratio, margin, rival_likelihood
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import outputs_to_choose_by
from lightning_robust.core.errors import MOST_STEPS, check_choice, check_count, check_restarts
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Classification, Task

_LOSS_NAMES = {"ce": "ce", "cross_entropy": "ce", "cross-entropy": "ce", "dlr": "dlr", "margin": "margin"}
_LEAST_SHARE_OF_GAINS = 0.75


class APGD(BallAttack):
    """PGD with momentum, and a step size for each sample that halves whenever the loss stalls.

    In l1 it takes sparse steps without momentum, and spends its first 60% of steps at 3 and 2 times eps. Only inputs
    from the rest count.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        steps: Steps in each run.
        norm: `"linf"`, `"l2"` or `"l1"`.
        loss: `"ce"` (cross-entropy, or the task's own loss), `"dlr"` or `"margin"`.
            By default `"ce"`, and `"dlr"` with `targets`.
        targets: Make a run towards each of this many likeliest wrong classes. `y` still holds the true labels, and
            any error counts. `targets=9` is AutoAttack's APGD-T.
        restarts: How often all runs are made, from new random starts.
        early_stop: Give each sample its first misclassified input. Otherwise it gets the strongest of all steps.
        targeted: `y` holds the wanted classes.

    The other arguments are those of `PGD`.

    Example:
        >>> x, y = torch.tensor([[0.75, 0.25]]), torch.tensor([0])
        >>> APGD(eps=0.125)(lambda x: 3 * x, x, y)
        tensor([[0.6250, 0.3750]])
    """

    targets, loss = 0, "ce"
    _norms = ("linf", "l2", "l1")

    def __init__(
        self,
        eps: Values,
        steps: int = 100,
        norm: str = "linf",
        *,
        loss: str | None = None,
        targets: int = 0,
        restarts: int = 1,
        early_stop: bool = True,
        targeted: bool = False,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        precision: str = "float32",
        task: Task | None = None,
    ) -> None:
        super().__init__(eps, norm, targeted, space, seed, tuned, precision, task)
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.targets = check_count("targets", targets, at_least=0)
        self.loss = _LOSS_NAMES[check_choice("loss", loss or ("dlr" if targets else "ce"), _LOSS_NAMES)]
        self.restarts = check_restarts(restarts, self.steps, MOST_STEPS)
        self.early_stop = early_stop
        if targets and targeted:
            raise ValueError("targets= picks wrong classes itself, and targeted=True reads them from y. Give one.")
        if task is not None:
            self._check_task()

    @property
    def _needs_classes(self) -> bool:  # type: ignore[override]
        return bool(self.targets) or self.loss != "ce"

    def _check_task(self) -> None:
        if self._needs_classes and not isinstance(task := self.task, Classification):
            raise ValueError(f"targets= and loss= need classes. Leave them out to raise {type(task).__name__}'s loss.")
        super()._check_task()

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        fewest, classes = 4 if self.targets else 3, probed.num_classes
        if self.loss == "dlr" and classes < fewest:
            raise ValueError(f'This DLR loss needs {fewest} classes, and the model has {classes}. Use loss="margin".')
        surrogate = {"ce": rival_likelihood, "dlr": logit_ratio, "margin": margin}[self.loss]

        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            aims = [objective if self.loss == "ce" else objective.with_surrogate(surrogate)]
            if self.targets:
                rivals = likeliest_rivals(outputs_to_choose_by(probed, x), objective.y, self.targets)
                aims = [objective.with_surrogate(surrogate, rival) for rival in rivals]
            rule, runs = L1APGDRule if self.norm == "l1" else APGDRule, enumerate(aims * self.restarts)
            return [rule(oracle, aim, self.steps, derive_seed(self.seed, run)) for run, aim in runs]

        return self._search_ball(probed, x, y, plan)


class APGDRule(AscentRule):
    keeps_best = True

    def step(self, active: ActiveSamples, number: int) -> None:
        take_apgd_step(active, active.feasible, number, self.steps)


def take_apgd_step(active: ActiveSamples, ball: FeasibleSet, number: int, steps: int) -> None:
    _track_loss(active, ball, is_first=number == 0)
    if (interval := _reviews(steps).get(number)) is not None:
        _review(active, interval)
    moved = ball.step_with_momentum(active.delta, active.previous, active.gradient, active.length)
    active.previous, active.delta = active.delta, moved


def _track_loss(active: ActiveSamples, ball: FeasibleSet, is_first: bool) -> None:
    loss, gradient = active.objective.progress(active.outputs).unsqueeze(1), ball.free.of(active.gradient)
    if is_first:
        active.length = torch.full_like(active.delta[:, :1], 2 * ball.eps)
        active.gains, active.was_halved = torch.zeros_like(loss), torch.ones_like(loss, dtype=torch.bool)
        active.best_loss, active.reviewed_loss = loss, loss
        active.best_delta, active.best_gradient = active.delta, gradient
    else:
        active.gains = active.gains + (loss > active.loss)
        better = loss > active.best_loss
        active.best_loss = torch.where(better, loss, active.best_loss)
        active.best_delta = torch.where(better, active.delta, active.best_delta)
        active.best_gradient = torch.where(better, gradient, active.best_gradient)
    active.loss, active.gradient = loss, gradient


@cache
def _reviews(steps: int) -> dict[int, int]:
    """The steps at which step sizes are reviewed, each with the number of steps since the review before."""
    interval, shrink, shortest = (max(percent * steps // 100, 1) for percent in (22, 3, 6))
    reviews, step = {}, interval
    while step < steps:
        reviews[step] = interval
        interval = max(interval - shrink, shortest)
        step += interval
    return reviews


def _review(active: ActiveSamples, interval: int) -> None:
    """Samples whose loss has stalled go back to their best point, with half the step."""
    no_better = ~active.was_halved & (active.best_loss <= active.reviewed_loss)
    stalled = (active.gains <= _LEAST_SHARE_OF_GAINS * interval) | no_better
    active.length = torch.where(stalled, active.length / 2, active.length)
    active.delta = torch.where(stalled, active.best_delta, active.delta)
    active.gradient = torch.where(stalled, active.best_gradient, active.gradient)
    active.was_halved, active.reviewed_loss, active.gains = stalled, active.best_loss, torch.zeros_like(active.gains)
