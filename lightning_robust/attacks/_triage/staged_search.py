"""The part of Triage that follows gradients."""

from contextlib import nullcontext
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._diagnostics.gradient_check import CHECKS, GradientCheck
from lightning_robust.attacks._ensemble.majority import (
    is_decided_by_majority,
    margin_against_label,
    margins_of_majorities,
)
from lightning_robust.attacks._ensemble.member_tap import tap_members
from lightning_robust.attacks._ensemble.mora import member_scores
from lightning_robust.attacks._loop import StepRule
from lightning_robust.attacks._losses import CLASSES_FOR_DLR, likeliest_rivals, logit_ratio, margin
from lightning_robust.attacks._objective import Objective, Surrogate
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import outputs_to_choose_by
from lightning_robust.attacks._triage.descent import Deepening, StageRuns
from lightning_robust.attacks._triage.leads import Leads
from lightning_robust.attacks._triage.schedule import CLASSES, PASSES_IN_A_ROUND, stages_of_round
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.noise import derive_seed

_DEEPENING_STEPS = 20
_PASSES_ON_A_VOTE, _PASSES_ON_ITS_MEMBERS = 9, 264


class StagedSearch(BallAttack):
    """Has the settings of a `Triage`. It is stuck on a sample where it gains nothing, or the gradient's check fails.

    Attributes:
        members: The path of an ensemble, to steer by its members and not by the model's output.
    """

    effort: int
    members: str | None = None
    _blurs = True

    def __init__(self, settings: BallAttack) -> None:
        vars(self).update(vars(settings))

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        if self.eps == 0:
            return Outcome(x)
        probed = probed.with_fixed_choices()  # the other options get searches of their own
        budget, is_transformed = PASSES_IN_A_ROUND, probed.gradient_transform.inputs is not None
        is_noisy, is_checked = is_transformed or not probed.repeatable, not is_transformed
        if is_decided_by_majority(probed, x):  # the gradient of a vote says little, so its members get the passes
            budget = _PASSES_ON_A_VOTE if self.members is None else _PASSES_ON_ITS_MEMBERS
            is_checked &= self.members is not None
        entries = free_entries(self.eps, self.space, x).size
        suspects = torch.empty(len(x), dtype=torch.bool, device=x.device)

        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            suspects.fill_(True)
            classes = torch.stack(likeliest_rivals(scores, objective.y, CLASSES), dim=1)
            surrogates = [margin] if tap is None else margins_of_majorities(tap)
            has_ratio = probed.num_classes >= CLASSES_FOR_DLR
            detour = (logit_ratio if has_ratio else None) if tap is None else margin_against_label(tap)
            aims = [(objective.with_surrogate(surrogate), Leads(classes, x, entries)) for surrogate in surrogates]
            first, *later = (
                [rule for aim in aims for rule in self._round(number, oracle, detour, *aim, budget)]
                for number in range(self.effort)
            )
            if is_checked:
                (aim, leads), seeds = aims[-1], (derive_seed(self.seed, number) for number in range(CHECKS))
                first += [GradientCheck(oracle, aim, leads.gains, seed, suspects) for seed in seeds]
            if is_noisy or not self.early_stop:
                first.append(Deepening(oracle, objective, _DEEPENING_STEPS, None))
            return list(chain(first, *later))

        with nullcontext() if self.members is None else tap_members(probed, x, self.members) as tap:
            scores = outputs_to_choose_by(probed, x) if tap is None else member_scores(probed, tap, x)
            outcome = self._search_ball(probed, x, y, plan)
        # Noise passes for a gain, so there a dead gradient counts by itself.
        stuck = cast(Tensor, outcome.stuck) if is_noisy else torch.full_like(suspects, probed.is_partly_opaque)
        return outcome._replace(stuck=stuck if is_transformed else suspects | stuck)

    def _round(
        self, number: int, oracle: GradientOracle, detour: Surrogate | None, aim: Objective, leads: Leads, budget: int
    ) -> list[StepRule]:
        runs = (
            StageRuns(
                oracle, detour, aim, leads, stage, derive_seed(self.seed, number, place), None if place else budget
            )
            for place, stage in enumerate(stages_of_round(number, self.norm))
        )
        return [rule for stage_runs in runs for rule in stage_runs.rules()]
