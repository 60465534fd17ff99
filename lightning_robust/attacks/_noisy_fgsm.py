"""The inputs that N-FGSM trains on (de Jorge et al., 2022)."""

from dataclasses import dataclass

from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, AscentRule
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.core.errors import check_number
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.noise import uniform_per_sample
from lightning_robust.core.threat.per_feature import Radius, Values, largest
from lightning_robust.core.threat.space import InputSpace


class NoisyFGSM(BallAttack):
    """Uniform noise of up to `noise * eps`, and from there a sign step of `eps`, cut only by the input bounds.

    It leaves the eps-ball, so it is for training alone and is not public.
    """

    early_stop = _iterates = False
    _purpose = "one run"

    def __init__(self, eps: Values, noise: float, space: InputSpace | None = None, seed: int = 0) -> None:
        super().__init__(eps, "linf", targeted=False, space=space, seed=seed, tuned=True, precision="float32")
        self.noise = check_number("noise", noise)

    @property
    def _radius(self) -> Radius:
        return (1 + self.noise) * self.eps

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        def plan(oracle: GradientOracle, objective: Objective) -> list[_NoisyRule]:
            return [_NoisyRule(oracle, objective, 1, self.seed, largest(self.eps), self.noise)]

        return self._search_ball(probed, x, y, plan)


@dataclass
class _NoisyRule(AscentRule):
    seed: int
    eps: float
    noise: float

    def start(self, active: ActiveSamples) -> None:
        feasible = active.feasible
        uniform = uniform_per_sample(feasible.x, feasible.lower.shape[1], self.seed).to(feasible.lower.dtype)
        active.objective, active.noise = self.objective[active.index], (2 * uniform - 1) * (self.noise * self.eps)
        active.delta = feasible.project(active.noise)

    def step(self, active: ActiveSamples, number: int) -> None:
        active.delta = active.feasible.step(active.noise, active.gradient, self.eps)
