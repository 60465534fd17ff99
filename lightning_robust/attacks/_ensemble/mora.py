"""The model-reweighing attack on ensembles (Yu et al., 2022)."""

import math
from functools import partial

import torch
from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._ensemble.member_tap import MemberTap, checked_combination, tap_members
from lightning_robust.attacks._loop import ActiveSamples, AscentRule, StepRule
from lightning_robust.attacks._losses import likeliest_rivals, pick, rival_likelihood, unmasked
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import outputs_to_choose_by
from lightning_robust.core.ensemble import log_mean_softmax
from lightning_robust.core.errors import MOST_STEPS, check_count
from lightning_robust.core.labels import main_classes
from lightning_robust.core.logits import log_odds_against
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace

_MEMBER_SHARES = (0.5, 0.0, 0.25, 0.75, 1.0)
_INVERSE_TEMPERATURES = {"logits": 0.0, "probabilities": 0.2, "vote": 0.8}
_SMALLEST_GAP = 1e-6


class MORA(BallAttack):
    """Attacks an ensemble through the members that still hold out, which averaging and voting hide from a gradient.

    Five runs mix the ensemble's output with a reweighed mean of its members in different shares. Then there is one
    run towards each of the likeliest wrong classes. The model's own output gives every verdict.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        steps: Steps in each run.
        norm: `"linf"` or `"l2"`.
        targets: The number of runs towards a wrong class.
        combine: `"logits"`, `"probabilities"` or `"vote"`. By default that of the model's `Ensemble`, or else what its
            outputs suggest.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.

    The other arguments are those of `APGD`.

    Example:
        >>> from lightning_robust import Ensemble
        >>> model = Ensemble([torch.nn.Linear(8, 3) for _ in range(3)], combine="vote")
        >>> MORA(eps=0.1, steps=5)(model, torch.rand(2, 8), torch.tensor([0, 1])).shape
        torch.Size([2, 8])
    """

    _needs_classes = True

    def __init__(
        self,
        eps: Values,
        steps: int = 100,
        norm: str = "linf",
        *,
        targets: int = 9,
        combine: str | None = None,
        members: str | None = None,
        early_stop: bool = True,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        precision: str = "float32",
    ) -> None:
        super().__init__(eps, norm, False, space, seed, tuned, precision)
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.targets = check_count("targets", targets, at_least=0)
        self.combine = checked_combination(combine)
        self.members = members
        self.early_stop = early_stop

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            # A vote gives most classes the same score, so the members rank them.
            scores = member_scores(probed, tap, x) if tap.combine == "vote" else outputs_to_choose_by(probed, x)
            aims = [objective.with_surrogate(partial(_reweighed_loss, tap, share)) for share in _MEMBER_SHARES]
            rivals = likeliest_rivals(scores, objective.y, self.targets)
            aims += [objective.with_surrogate(partial(_rival_loss, tap), rival) for rival in rivals]
            return [_MORARule(oracle, aim, self.steps, derive_seed(self.seed, run)) for run, aim in enumerate(aims)]

        with tap_members(probed, x, self.members, self.combine) as tap:
            return self._search_ball(probed, x, y, plan)


class _MORARule(AscentRule):
    keeps_best = True

    def step(self, active: ActiveSamples, number: int) -> None:
        length = active.feasible.eps * (1 + math.cos(math.pi * number / self.steps))
        moved = active.feasible.step_with_momentum(active.delta, active.previous, active.gradient, length)
        active.previous, active.delta = active.delta, moved


@torch.no_grad()
def member_scores(probed: ProbedModel, tap: MemberTap, x: Tensor) -> Tensor:
    def scores(chunk: slice) -> Tensor:
        return log_mean_softmax(tap.logits(len(probed.padded_forward(x[chunk]))))

    return torch.cat(probed.chunks.map(scores, len(x)))


def _reweighed_loss(tap: MemberTap, share: float, objective: Objective, logits: Tensor) -> Tensor:
    members, classes = unmasked(tap.logits(len(logits))), main_classes(objective.y)
    mixed = reweighed_logits(members, _ensemble_output(tap, members, logits), classes, tap.combine, share)
    return log_odds_against(mixed, classes)


def _rival_loss(tap: MemberTap, objective: Objective, logits: Tensor) -> Tensor:
    return rival_likelihood(objective, _ensemble_output(tap, unmasked(tap.logits(len(logits))), logits))


def _ensemble_output(tap: MemberTap, members: Tensor, logits: Tensor) -> Tensor:
    return log_mean_softmax(members / _gap(members)) if tap.combine == "vote" else unmasked(logits)


def reweighed_logits(members: Tensor, ensemble: Tensor, classes: Tensor, combine: str, share: float) -> Tensor:
    """`share` of a weighted mean of the `(members, B, K)` logits, and the rest from the `(B, K)` ensemble output."""
    with torch.no_grad():
        (rivals,) = likeliest_rivals(ensemble, classes, 1)
        softened = (_INVERSE_TEMPERATURES[combine] * members).log_softmax(dim=-1)
        own, rival = pick(softened, classes), pick(softened, rivals)
        # How much each member's lead over the rival moves with the rival's logit. In logarithms, as it can underflow.
        log_weights = rival + (1 + own.exp() - rival.exp()).clamp(min=_SMALLEST_GAP).log()
        holds_out = pick(members, classes) > pick(members, rivals)
        weights = log_weights.masked_fill(~holds_out & holds_out.any(dim=0), -math.inf).softmax(dim=0)
    mean = (weights.unsqueeze(2) * members).sum(dim=0)
    return share * mean / _gap(mean) + (1 - share) * ensemble / _gap(ensemble)


def _gap(logits: Tensor) -> Tensor:
    """The lead of the largest logit, as a constant."""
    top = logits.detach().topk(2, dim=-1).values
    return (top[..., :1] - top[..., 1:]).clamp(min=_SMALLEST_GAP)
