"""Triage, the default attack for evaluation."""

from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._triage.staged_search import StagedSearch
from lightning_robust.attacks._wrappers.follow_up import FollowedUp
from lightning_robust.core.errors import check_count
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace

_MOST_EFFORT = 1000


class Triage(BallAttack):
    """Looks for an error in each sample's ball, and spends its effort on the samples that are near one.

    A few steps towards each likely wrong class show how near a sample is, and only near ones get long runs and
    restarts. While it searches, ReLUs have blurred gradients. An ensemble that votes or averages probabilities is also
    attacked through its members, and a sample whose gradient misleads gets `Square`. The model's own outputs decide.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        norm: `"linf"`, `"l2"` or `"l1"`.
        effort: A whole number up to 1,000. Each unit above 1 adds a round of restarts, and loses no error.
        early_stop: Give each sample its first misclassified input. Otherwise it gets the strongest of all steps.

    The other arguments are those of `PGD`.

    Example:
        >>> import torch
        >>> x, y = torch.tensor([[0.75, 0.25], [0.5, 0.375]]), torch.tensor([0, 0])
        >>> Triage(eps=0.125)(lambda x: 3 * x, x, y).argmax(dim=1)
        tensor([0, 1])
    """

    _norms = ("linf", "l2", "l1")
    _needs_follow_up = False
    _needs_classes = True

    def __init__(
        self,
        eps: Values,
        norm: str = "linf",
        effort: int = 1,
        *,
        early_stop: bool = True,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
    ) -> None:
        super().__init__(eps, norm, False, space, seed, tuned, "float32")
        self.effort = check_count("effort", effort, at_most=_MOST_EFFORT)
        self.early_stop = early_stop

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        followed = FollowedUp(StagedSearch(self))
        followed.early_stop = self.early_stop
        return followed._search(probed, x, y)
