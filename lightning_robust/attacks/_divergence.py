"""The search of TRADES (Zhang et al., 2019): for the inputs whose prediction is furthest from the clean one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, StepRule
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._pgd import PGD, PGDRule
from lightning_robust.core.probe.output_reader import OutputReader
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.noise import normal_from_uniform, uniform_per_sample
from lightning_robust.core.threat.per_feature import largest
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.tasks import Task

_START_NOISE = 0.001


def kl_divergence(logits: Tensor, other: Tensor) -> Tensor:
    """`KL(p || q)` for each sample, from the `(B, K)` logits of `p` and of `q`. Gradients flow through both."""
    log_p, log_q = _log_probabilities(logits), _log_probabilities(other)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)


def _log_probabilities(logits: Tensor) -> Tensor:
    log = at_least_float32(logits).log_softmax(dim=1)
    return log.clamp(min=torch.finfo(log.dtype).min)  # a class that is masked with -inf would give NaN


class DivergencePGD(PGD):
    """PGD on `KL(p || p')` between the predictions at the clean and the moved input. The labels do not steer it."""

    _needs_classes = True
    reader = OutputReader(form="classes", takes_gradients=True)
    """After a call: how it found that the model's outputs are to be read."""

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        self.reader, is_coarse = probed._reader, _rounds_small_changes_away(probed, x)

        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            return [_DivergenceRule(oracle, objective, self.steps, self.seed, self._step_length, is_coarse)]

        return self._search_ball(probed, x, y, plan)

    def _step_length(self, number: int) -> float:
        return 2 * largest(self.eps) / self.steps if self.norm == "l2" else super()._step_length(number)


def _rounds_small_changes_away(probed: ProbedModel, x: Tensor) -> bool:
    is_narrow = min(x.dtype.itemsize, probed.dtype.itemsize) < torch.float32.itemsize
    return is_narrow or torch.is_autocast_enabled(x.device.type) or probed.passes_gradient_cuts


class _Divergence(Task):
    """Its targets are the clean logits."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        # The top class's share of the gradient is a difference of two numbers near 1, which on a confident model is
        # all rounding. Measured from that class's logit, it comes out as minus the sum of the others' shares.
        top = y.argmax(dim=1, keepdim=True)
        return kl_divergence(y, (outputs - outputs.gather(1, top)).scatter(1, top, 0))


@dataclass
class _DivergenceRule(PGDRule):
    """The divergence has no gradient at the input itself, so the start has to change the model's outputs."""

    seed: int
    starts_anywhere: bool

    def start(self, active: ActiveSamples) -> None:
        feasible = active.feasible
        active.objective = Objective(self.oracle.logits(feasible.x, active.index), _Divergence())
        if self.starts_anywhere:
            active.delta = feasible.random_start(self.seed)
            return
        noise = normal_from_uniform(uniform_per_sample(feasible.x, feasible.lower.shape[1], self.seed))
        # A radius above 1 means larger units, such as pixels up to 255.
        active.delta = feasible.project(noise.to(feasible.lower.dtype) * (_START_NOISE * max(1, feasible.eps)))
