"""The common part of attacks that follow gradients inside an eps-ball."""

from abc import abstractmethod

import torch
from torch import Tensor

from lightning_robust._errors import check_choice, check_count, check_number, warn
from lightning_robust._labels import read_labels
from lightning_robust._space import InputSpace
from lightning_robust.attacks._base import Attack, Outcome
from lightning_robust.attacks._engine import Engine
from lightning_robust.attacks._goal import Goal
from lightning_robust.attacks._norms import NORMS, norm_name
from lightning_robust.attacks._region import Region, check_radius_fits, checked_space
from lightning_robust.attacks._subject import PROBE_SIZE, Subject

# Input values times passes. Below this, planning and checking the tuned path takes longer than it saves.
_TUNING_THRESHOLD = 2**17
_DTYPE_NAMES = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}


class GradientAttack(Attack):
    def __init__(
        self, eps: float, norm: str, targeted: bool, space: InputSpace | None, seed: int, tuned: bool, precision: str
    ) -> None:
        self.eps = check_number("eps", eps)
        self.norm = norm_name(norm)
        self.targeted = targeted
        self.space = checked_space(space)
        self.seed = check_count("seed", seed, at_least=0)
        self.tuned = tuned
        self.precision = _DTYPE_NAMES[check_choice("precision", str(precision).removeprefix("torch."), _DTYPE_NAMES)]
        if self.norm == "linf":
            self._check_eps_fits(dimensions=1)

    @abstractmethod
    def _search(self, subject: Subject, region: Region, goal: Goal) -> Outcome:
        """Adversarial inputs from `region.inputs`."""

    def _check_inputs(self, x: Tensor) -> None:
        self.space.check(x)
        self._check_eps_fits(x.shape[1:].numel())

    def _perturb(self, subject: Subject, x: Tensor, y: Tensor) -> Outcome:
        goal = Goal(read_labels(y, len(x), subject.num_classes), self.targeted)
        if self.eps == 0:
            return Outcome(x)
        subject.warn_if_gradient_is_hidden()
        region = Region.around(x, self.eps, NORMS[self.norm], self.space)
        if region.is_coarse():
            warn(
                f"eps is close to the rounding step of {x.dtype} inputs, so the attack cannot use its whole budget "
                "and the figure may be too good. Keep inputs in float32, as mixed precision does, or in float64."
            )
        outcome = self._search(subject, region, goal)
        region.check(outcome.inputs)
        return outcome

    def _fastest_engine(self, subject: Subject, region: Region, goal: Goal, passes: int) -> Engine:
        engine = Engine(subject)
        tune = self.tuned and region.x.numel() * passes >= _TUNING_THRESHOLD
        if subject.divisible and (tune or self.precision == "bfloat16"):
            first = torch.arange(min(PROBE_SIZE, len(region.x)), device=region.x.device)
            # Noise breaks the ties that flat backgrounds cause in max-pooling, where either gradient is right.
            probe = region[first].inputs(region[first].random_start(self.seed))
            if tune:
                engine.tune(probe, goal[first], winograd=self.precision == "float32")
            if self.precision == "bfloat16":
                engine.use_bfloat16(probe, goal[first])
        return engine

    def _prepare_for_training(self, strength: float) -> None:
        self.eps *= strength

    def _check_eps_fits(self, dimensions: int) -> None:
        check_radius_fits("eps", self.eps, self.norm, self.space, dimensions)
