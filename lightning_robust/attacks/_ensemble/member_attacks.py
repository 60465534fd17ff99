"""The adaptive attacks of AdvEOAP's evaluation. Each changes the gradient, and the whole ensemble gives the verdict."""

from abc import abstractmethod

import torch
from torch import Tensor

from lightning_robust.attacks._base import Attack, Outcome
from lightning_robust.attacks._ensemble.member_tap import tap_members
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._losses import unmasked
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.core.ensemble import log_mean_softmax
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.noise import derive_seed, uniform_from_keys
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Classification, Task


class _MemberAttack(AttackWrapper):
    _fewest_members = 1
    _needs_classes = True

    def __init__(
        self,
        attack: Attack,
        *,
        members: str | None = None,
        space: InputSpace | None = None,
        seed: int | None = None,
        task: Task | None = None,
    ) -> None:
        """
        Args:
            attack: A gradient attack of this library, such as `PGD`.
            members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
            space: Replaces that of `attack`.
            seed: Replaces that of `attack`.
            task: Replaces that of `attack`. It has to be a `Classification`.
        """
        super().__init__(attack, space, seed, task)
        self._require_oracle()
        self._check_task()
        self.members = members

    def _check_task(self) -> None:
        if not isinstance(self.task, Classification):
            raise ValueError(f"{type(self).__name__} is for ensembles of classifiers. Use its attack alone.")

    @abstractmethod
    def _scores(self, logits: Tensor, drawn: Tensor, combine: str) -> Tensor:
        """From the `(members, B, K)` logits, and a `(members, B, 1)` mask of one random member for each sample."""

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        name = type(self).__name__
        if probed.gradient_transform.scores is not None:
            raise ValueError(f"{name} is inside another attack that picks members. List them in a WorstCase instead.")
        with tap_members(probed, x, self.members) as tap:
            if tap.count < self._fewest_members:
                raise ValueError(f"{name} needs at least {self._fewest_members} members. Use its attack alone.")

            def scores(keys: Tensor, draw: int) -> Tensor:
                chosen = (uniform_from_keys(keys, 1, derive_seed(self.seed, draw)) * tap.count).long()
                drawn = torch.arange(tap.count, device=keys.device).view(-1, 1, 1) == chosen
                return self._scores(unmasked(tap.logits(len(keys))), drawn, tap.combine)

            return run_attack(self._seeded(), probed.with_gradient_transform(scores=scores), x, y)


class SummedLogits(_MemberAttack):
    """Runs `attack` on the sum of the members' logits, however the model combines them."""

    def _scores(self, logits: Tensor, drawn: Tensor, combine: str) -> Tensor:
        return logits.sum(dim=0)


class RandomMember(_MemberAttack):
    """Runs `attack` with the gradient of one member, drawn anew for each step and sample."""

    def _scores(self, logits: Tensor, drawn: Tensor, combine: str) -> Tensor:
        return logits.masked_fill(~drawn, 0).sum(dim=0)


class DropOne(_MemberAttack):
    """Runs `attack` with the gradient of all members but one, drawn anew for each step and sample.

    The others are averaged as logits if the model does so, and otherwise as probabilities.
    """

    _fewest_members = 2

    def _scores(self, logits: Tensor, drawn: Tensor, combine: str) -> Tensor:
        others = drawn.byte().argsort(dim=0, stable=True)[:-1]
        kept = logits.gather(0, others.expand(-1, -1, logits.shape[2]))
        return kept.mean(dim=0) if combine == "logits" else log_mean_softmax(kept)
