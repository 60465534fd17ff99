"""The Segmentation Ensemble Attack (Croce, Singh and Hein, 2024)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_robust.attacks._aims import decisions_of
from lightning_robust.attacks._apgd import APGDRule, take_apgd_step
from lightning_robust.attacks._apgd_l1 import L1APGDRule
from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import DefaultTask, Outcome
from lightning_robust.attacks._loop import ActiveSamples, StepRule
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._row_updates import update_rows
from lightning_robust.core.errors import MOST_STEPS, check_count
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.step_task import current_step_task
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Classification, Segmentation, Task


class _SegmentationByDefault(DefaultTask):
    def __get__(self, attack: object, owner: type | None = None) -> Task:
        task = super().__get__(attack, owner)
        return Segmentation() if type(task) is Classification and current_step_task() is None else task


class SEA(BallAttack):
    """The strong evaluation of a segmenter: each image's least pixel accuracy in three runs of APGD.

    The runs climb the cross-entropy of the pixels that are still right, the same with each class weighted by one over
    its pixels in that image, and the Jensen-Shannon divergence. Each spends 30% of its steps at twice eps and 30% at
    1.5 times eps. Only inputs from the rest count. In l1 the runs are those of `APGD`.

    Args:
        eps: The radius of the ball, in pixel units.
        steps: Steps in each run.
        norm: `"linf"`, `"l2"` or `"l1"`.
        task: A `Segmentation`. By default that of the step, and without a step `Segmentation()`.

    The other arguments are those of `PGD`.

    Example:
        >>> x, mask = torch.tensor([[[0.75, 0.5], [0.25, 0.375]]]), torch.tensor([[0, 0]])
        >>> SEA(eps=0.125, steps=10)(lambda x: 3 * x, x, mask).argmax(dim=1)
        tensor([[0, 1]])
    """

    task = _SegmentationByDefault()
    _norms = ("linf", "l2", "l1")

    def __init__(
        self,
        eps: Values,
        steps: int = 300,
        norm: str = "linf",
        *,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        precision: str = "float32",
        task: Task | None = None,
    ) -> None:
        super().__init__(eps, norm, False, space, seed, tuned, precision, task)
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self._check_task()

    def _check_task(self) -> None:
        if type(self.task).loss is not Segmentation.loss:
            raise ValueError(
                f"SEA is for segmentation, and the task is {self.task!r}. Use APGD, or Triage for a classifier."
            )

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        def plan(oracle: GradientOracle, masked: Objective) -> list[StepRule]:
            aims = [masked, *map(masked.with_surrogate, (_balanced_cross_entropy, _jensen_shannon))]
            rule = L1APGDRule if self.norm == "l1" else _NarrowingRule
            return [rule(oracle, aim, self.steps, derive_seed(self.seed, run)) for run, aim in enumerate(aims)]

        return self._search_ball(probed, x, y, plan)


def _balanced_cross_entropy(objective: Objective, outputs: Tensor) -> Tensor:
    task, y = objective.task, objective.y
    assert isinstance(task, Segmentation)
    losses, is_wanted = task._losses_to_climb(outputs, y)
    # Ignored pixels get a bin of their own, after those of the classes.
    bins = y.reshape(len(y), -1).clamp(0, outputs.shape[1]).where(task._counted(y), outputs.shape[1] + 1)
    pixels = bins.new_zeros(len(y), outputs.shape[1] + 2).scatter_add_(1, bins, torch.ones_like(bins))
    return (losses / pixels.gather(1, bins)).where(is_wanted, 0).sum(dim=1)


def _jensen_shannon(objective: Objective, outputs: Tensor) -> Tensor:
    """Between a pixel's prediction and its label. It levels off once the pixel is wrong, so it needs no mask."""
    log_q = -decisions_of(objective)._losses_to_climb(outputs, objective.y)[0].clamp(max=80)
    q = log_q.exp()
    return (math.log(2) + (q * log_q - (1 + q) * q.log1p()) / 2).mean(dim=1)


class _NarrowingRule(APGDRule):
    """Each phase is a run of APGD, from the most harmful point of the one before."""

    def start(self, active: ActiveSamples) -> None:
        assert self.seed is not None
        active.objective = self.objective[active.index]
        self._begin_phase(active, self._ball(active, 0).random_start(self.seed), 0)

    def is_feasible(self, active: ActiveSamples) -> Tensor:
        return active.is_inside

    def step(self, active: ActiveSamples, number: int) -> None:
        width, phase = self._phase(number)
        if width > 1:
            harm = active.objective.merit(active.outputs).to(active.harm)
            update_rows(harm > active.harm, (active.harm, harm), (active.most_harmful, active.delta))
        if width > 1 and number + 1 == phase.stop:
            self._begin_phase(active, active.most_harmful, number + 1)
        else:
            take_apgd_step(active, self._ball(active, number), number - phase.start, len(phase))

    def _begin_phase(self, active: ActiveSamples, delta: Tensor, number: int) -> None:
        active.delta, active.previous = self._ball(active, number).project(delta), None
        active.harm, active.most_harmful = torch.full_like(delta[:, 0], -math.inf), active.delta.clone()
        active.is_inside = torch.full_like(active.index, self._phase(number)[0] == 1, dtype=torch.bool)

    def _phase(self, number: int) -> tuple[float, range]:
        """The radius at this step as a multiple of eps, and all the steps that have it."""
        wide = 3 * self.steps // 10
        phases = {2: range(wide), 1.5: range(wide, 2 * wide), 1: range(2 * wide, self.steps)}
        return next((width, phase) for width, phase in phases.items() if number in phase)

    def _ball(self, active: ActiveSamples, number: int) -> FeasibleSet:
        return replace(active.feasible, eps=self._phase(number)[0] * active.feasible.eps)
