"""The common part of the attacks that search an eps-ball in the search loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_robust.attacks._aims import Purpose, aims_of
from lightning_robust.attacks._base import Attack, Outcome, is_in_training
from lightning_robust.attacks._loop import StepRule, search
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import DeadGradients, GradientOracle
from lightning_robust.attacks._search_state import SearchState
from lightning_robust.core.errors import check_choice
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.repeated_passes import speculate
from lightning_robust.core.rows import PROBE_SIZE, on_rows
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.noise import sample_keys
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.per_feature import Radius, Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import checked_eps
from lightning_robust.tasks import Task
from lightning_robust.tasks.internal import StepLoss

Plan = Callable[[GradientOracle, Objective], Sequence[StepRule]]

# Input values times passes. Below this, planning and checking the fast path takes longer than it saves.
_FAST_PATH_THRESHOLD = 2**17
_DTYPE_NAMES = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}


class BallAttack(Attack):
    eps: Radius
    _uses_oracle = True
    _norms: tuple[str, ...] = ("linf", "l2")
    _iterates = True
    _blurs = False
    """Whether its step rules ask for blurred gradients."""

    def __init__(
        self,
        eps: Values,
        norm: str,
        targeted: bool,
        space: InputSpace | None,
        seed: int,
        tuned: bool,
        precision: str,
        task: Task | None = None,
    ) -> None:
        super().__init__(checked_eps(eps, norm), norm, targeted=targeted, space=space, seed=seed, task=task)
        if self.norm not in self._norms:
            raise ValueError(
                f"{type(self).__name__} works in {' and '.join(self._norms)}. For {self.norm}, use Triage."
            )
        self.tuned = tuned
        self.precision = _DTYPE_NAMES[check_choice("precision", str(precision).removeprefix("torch."), _DTYPE_NAMES)]

    @property
    def _radius(self) -> Radius:
        """Of the ball that its results are in."""
        return self.eps

    @property
    def _purpose(self) -> Purpose:
        return "training" if is_in_training(self) else "first error" if self.early_stop else "strongest"

    def _search_ball(self, probed: ProbedModel, x: Tensor, y: Tensor, plan: Plan) -> Outcome:
        """`plan` gives the step rule of each run. It is called for each aim, and again if the search starts over."""
        objective = Objective.reading(y, probed, self.task, self.targeted)
        if self.eps == 0:
            return Outcome(x)
        if probed.gradient_transform.scores is not None:
            objective = replace(objective, keys=sample_keys(x))
        return speculate(partial(self._search_once, probed, x, objective, plan), probed.model, x, type(self))

    def _search_once(self, probed: ProbedModel, x: Tensor, objective: Objective, plan: Plan) -> Outcome:
        feasible = FeasibleSet.around(x, self._radius, NORMS[self.norm], self.space)
        oracle = GradientOracle(probed, feasible.free)
        if self._blurs:
            oracle.allow_blur(x)
        aims = aims_of(
            objective, oracle, feasible, self._purpose, uses_gradients=self._needs_follow_up, iterates=self._iterates
        )
        rules = [rule for aim in aims for rule in plan(oracle, aim)]
        self._speed_up(oracle, feasible, aims[0], passes=sum(rule.steps for rule in rules))
        state = SearchState(oracle, x, objective, self.early_stop)
        done = state.best.is_reached if state.stops_early else torch.zeros_like(state.best.is_reached)
        oracle.dead_gradients = dead = DeadGradients(done)
        logits = search(feasible, rules, state)
        feasible.check(state.best.inputs)
        stuck = dead.mask() | probed.is_partly_opaque
        return Outcome(state.best.inputs, logits, stuck if self._needs_follow_up else None)

    def _speed_up(self, oracle: GradientOracle, feasible: FeasibleSet, objective: Objective, passes: int) -> None:
        # On a step's own loss, each pass of the check would cost as much as one of the search.
        is_worth_it = self.tuned and not isinstance(objective.task, StepLoss)
        is_worth_it &= feasible.x.numel() * passes >= _FAST_PATH_THRESHOLD
        if oracle.probed.allows_fast_path and (is_worth_it or self.precision == "bfloat16"):
            first = torch.arange(min(PROBE_SIZE, len(feasible.x)), device=feasible.x.device)
            # Noise breaks the ties that flat backgrounds cause in max-pooling, where either gradient is right.
            probe = feasible[first].inputs(feasible[first].random_start(self.seed))
            with on_rows(first):
                if is_worth_it:
                    oracle.try_fast_path(probe, objective[first], compiles=self.precision == "float32", user=self)
                if self.precision == "bfloat16":
                    oracle.try_bfloat16(probe, objective[first])
