"""Transferability-reduced smooth ensembles (Yang et al., 2021)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.attacks.internal import ActiveSamples, StepRule, last_iterate
from lightning_robust.core.errors import MOST_STEPS, check_count
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.rows import on_rows
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.ensembles._input_gradients import input_gradients, pair_cosines
from lightning_robust.ensembles._linf import linf_feasible_set
from lightning_robust.ensembles._outputs import checked_members


class TRSTerms(NamedTuple):
    """The two parts of the regulariser, each a mean over the batch."""

    similarity: Tensor
    """The absolute cosine between input gradients, as a mean over pairs of members."""
    smoothness: Tensor
    """The squared length of the input gradient, as a mean over the members."""

    def penalty(self, similarity_weight: float = 10.0, smoothness_weight: float = 1.2e-3) -> Tensor:
        return similarity_weight * self.similarity + smoothness_weight * self.smoothness


def trs_terms(members: Iterable[nn.Module], x: Tensor, y: Tensor, steep_inputs: Tensor | None = None) -> TRSTerms:
    """The terms of the regulariser.

    Args:
        members: An `Ensemble`, or a list of classifiers.
        x: The inputs.
        y: Their labels.
        steep_inputs: Where the smoothness is taken, if not at `x`. See `trs_inputs`.
    """
    members = checked_members(members)
    gradients = input_gradients(members, x, y)
    cosines = pair_cosines(gradients)
    steep = gradients if steep_inputs is None else input_gradients(members, steep_inputs, y)
    return TRSTerms(cosines.abs().sum() / max(cosines.numel(), 1), _smoothness(steep))


@torch.compiler.disable
def trs_inputs(
    members: Iterable[nn.Module],
    x: Tensor,
    y: Tensor,
    eps: Values,
    steps: int = 6,
    *,
    space: InputSpace | None = None,
    seed: int = 0,
) -> Tensor:
    """`x`, with its second half moved within the linf radius `eps` to where the members' gradients are longest.

    It takes up to 1,000,000 sign steps of `eps / 3` from a random start, in eval mode and without a trace.
    """
    ensemble, half = nn.ModuleList(checked_members(members)), len(x) // 2
    with evaluation_guard(ensemble, x[half:], y[half:]) as (moving, labels), on_rows(slice(half, None)):
        rule = _SteepeningRule(ensemble, labels, check_count("steps", steps, at_most=MOST_STEPS), seed)
        return torch.cat([x[:half].detach(), last_iterate(linf_feasible_set(moving, eps, space), rule)])


@dataclass
class _SteepeningRule(StepRule):
    members: nn.ModuleList
    labels: Tensor
    steps: int
    seed: int

    def start(self, active: ActiveSamples) -> None:
        active.delta = active.feasible.random_start(self.seed)

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> None:
        gradients = input_gradients(self.members, inputs.requires_grad_(), self.labels)
        (active.gradient,) = torch.autograd.grad(_smoothness(gradients), inputs)

    def step(self, active: ActiveSamples, number: int) -> None:
        active.delta = active.feasible.step(active.delta, active.gradient.nan_to_num(), active.feasible.eps / 3)


def _smoothness(gradients: Tensor) -> Tensor:
    return gradients.square().sum(dim=-1).mean()
