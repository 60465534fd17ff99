"""Projected gradient descent (Madry et al., 2018)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, AscentRule, StepRule
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.core.errors import MOST_STEPS, check_count, check_restarts
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.per_feature import PerFeature, Values, is_multiple, largest
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import checked_eps, refuse_short_steps
from lightning_robust.tasks import Task


class PGD(BallAttack):
    """Steps of steepest ascent on the task's loss, each projected onto the eps-ball and the input bounds.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        steps: Steps in each run, up to a million.
        step_size: How far each pixel moves in a step for linf, and a step's Euclidean length for l2 and l1. By default
            `eps * max(1 / 4, 2.5 / steps)`; for l1 it falls geometrically from `eps` to `eps / 30`. With a radius for
            each feature, it is a multiple of `eps`, or the step of the feature with the largest radius.
        norm: `"linf"`, `"l2"` or `"l1"`.
        restarts: Runs from different random starts, up to 10,000. Each sample gets the strongest result.
        early_stop: Give each sample its first misclassified input, which may be the clean one, and spend no more on
            it. Otherwise every step is run and the last one counts.
        random_start: Start anywhere in the ball. Otherwise the first run starts at the input.
        targeted: Move towards the classes `y` instead of away from them.
        space: The input bounds, mask and normalisation. By default, pixels in [0, 1].
        seed: Together with a sample's own bytes, it fixes that sample's random start.
        tuned: Allow the fast path, which checks itself against the model.
        precision: `"bfloat16"` searches with gradients under autocast. The model itself still gives the verdict.
        task: What the loss is and when a sample is broken. By default that of the step, or `Classification()`.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(8, 3)
        >>> x, y = torch.rand(5, 8), torch.tensor([0, 1, 2, 0, 1])
        >>> adversarial = PGD(eps=8 / 255)(model, x, y)
        >>> bool((adversarial - x).abs().max() <= 8 / 255)
        True
    """

    _norms = ("linf", "l2", "l1")

    def __init__(
        self,
        eps: Values,
        steps: int = 20,
        step_size: Values | None = None,
        norm: str = "linf",
        restarts: int = 1,
        early_stop: bool = True,
        *,
        random_start: bool = True,
        targeted: bool = False,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        precision: str = "float32",
        task: Task | None = None,
    ) -> None:
        super().__init__(eps, norm, targeted, space, seed, tuned, precision, task)
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.step_size = None if step_size is None else self._checked_step_size(step_size)
        self.restarts = check_restarts(restarts, self.steps, MOST_STEPS)
        self.early_stop = early_stop
        self.random_start = random_start

    def _checked_step_size(self, step_size: Values) -> float:
        size = checked_eps(step_size, self.norm, "step_size", positive=bool(self.eps))
        if isinstance(size, PerFeature) and not is_multiple(size, self.eps):
            raise ValueError("Steps follow each feature's radius. Give a multiple of eps, as in step_size=eps / 4.")
        return largest(size)

    def _replace(self, strength: float = 1, **settings: Any) -> "PGD":
        if self.step_size is not None and strength != 1:
            settings["step_size"] = self.step_size * strength
        elif self.step_size is not None and "eps" in settings:
            old, new = largest(self.eps), largest(checked_eps(settings["eps"], self.norm))
            settings.setdefault("step_size", self.step_size * new / old if old else None)
        return super()._replace(strength, **settings)

    def _check_reach(self, dimensions: float) -> None:
        if self.step_size is not None:
            # In l1 a step has a Euclidean length, which goes furthest when all entries share it.
            stretch = math.sqrt(dimensions) if self.norm == "l1" else 1
            refuse_short_steps(type(self).__name__, "step_size", self.step_size, self.steps, largest(self.eps), stretch)

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            seeds = [derive_seed(self.seed, run) if run or self.random_start else None for run in range(self.restarts)]
            return [PGDRule(oracle, objective, self.steps, seed, self._step_length) for seed in seeds]

        return self._search_ball(probed, x, y, plan)

    def _step_length(self, number: int) -> float:
        if self.step_size or self.norm != "l1":
            return self.step_size or largest(self.eps) * max(0.25, 2.5 / self.steps)
        # Long steps find the pixels that matter, and short ones share the budget out between them.
        return largest(self.eps) / 30 ** (number / max(self.steps - 1, 1))


@dataclass
class PGDRule(AscentRule):
    length: Callable[[int], float]

    def __post_init__(self) -> None:
        self.keeps_best = self.objective.has_built_in_search

    def step(self, active: ActiveSamples, number: int) -> None:
        active.delta = active.feasible.step(active.delta, active.gradient, self.length(number))
