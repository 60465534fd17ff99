"""The fast gradient sign method (Goodfellow et al., 2015), in any norm."""

from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, AscentRule
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Task


class FGSM(BallAttack):
    """One step of length `eps` in the steepest direction of the task's loss.

    It is cheap and weak: use `Triage` for results. The arguments mean what they do for `PGD`.

    Example:
        >>> import torch
        >>> x, y = torch.full((1, 2), 0.5), torch.tensor([0])
        >>> FGSM(eps=0.25)(lambda x: 2 * x, x, y)
        tensor([[0.2500, 0.7500]])
    """

    early_stop = _iterates = False
    _norms = ("linf", "l2", "l1")

    def __init__(
        self,
        eps: Values,
        norm: str = "linf",
        *,
        targeted: bool = False,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        precision: str = "float32",
        task: Task | None = None,
    ) -> None:
        super().__init__(eps, norm, targeted, space, seed, tuned, precision, task)

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        return self._search_ball(probed, x, y, lambda oracle, objective: [_FGSMRule(oracle, objective, 1, None)])


class _FGSMRule(AscentRule):
    def step(self, active: ActiveSamples, number: int) -> None:
        active.delta = active.feasible.steepest(active.gradient)
