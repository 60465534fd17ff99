"""What the tasks share in which a sample holds many decisions: one for each pixel, or for each label."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from lightning_robust.tasks._base import Task

# Below this range of mean margins, decisions out of reach steer a step as much as near ones. Above it, too few steer.
_LEAST_MEAN_MARGIN, _LARGEST_MEAN_MARGIN = 6, 10
_LEAST_MARGIN_TO_SCALE = 1e-12
# A decision that is let go at the boundary turns right again in the next step.
_HELD_UNTIL = 0.5


class ManyDecisions(Task):
    """Tensors of decisions have the shape `(B, N)`."""

    @abstractmethod
    def _margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Below 0 where a decision is wrong, and infinite where it does not count."""

    @abstractmethod
    def _cross_entropies(self, outputs: Tensor, y: Tensor, temperature: Tensor | float = 1) -> Tensor:
        """0 where a decision does not count. A `temperature` is a column with one for each sample."""

    def _counted(self, y: Tensor) -> Tensor | None:
        """Which decisions count, or `None` for all."""
        return None

    def _mean(self, values: Tensor, y: Tensor) -> Tensor:
        counted = self._counted(y)
        return values.mean(dim=1) if counted is None else values.sum(dim=1) / counted.sum(dim=1).clamp(min=1)

    def _lacks_targets(self, y: Tensor) -> Tensor | None:
        return None if (counted := self._counted(y)) is None else ~counted.any(dim=1)

    def _harm(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The number of wrong decisions, and up to a half for how near the others are."""
        margins = self._margins(outputs.detach(), y)
        is_wrong = margins < 0
        distance = math.log(margins.shape[1]) - margins.masked_fill(is_wrong, math.inf).neg_().logsumexp(dim=1)
        return is_wrong.sum(dim=1) + 0.5 / (1 + distance.clamp(min=0))

    def _losses_to_climb(self, outputs: Tensor, y: Tensor, iterates: bool = True) -> tuple[Tensor, Tensor]:
        """The cross-entropies, at a temperature that keeps the logits' scale from mattering, and which to work on.

        Those are the right ones and, for an attack that `iterates`, those that are barely wrong. If none is right, they
        are all: a gradient of zero would pass for a masked one.
        """
        margins = self._margins(outputs.detach(), y)
        is_right = (margins >= 0) & margins.isfinite()
        count = is_right.sum(dim=1, keepdim=True)
        mean_margin = margins.where(is_right, 0).sum(dim=1, keepdim=True) / count.clamp(min=1)
        wanted_margin = mean_margin.clamp(_LEAST_MEAN_MARGIN if iterates else 0, _LARGEST_MEAN_MARGIN)
        temperature = (mean_margin / wanted_margin).where(mean_margin > _LEAST_MARGIN_TO_SCALE, 1)
        is_wanted = margins >= -_HELD_UNTIL * temperature if iterates else is_right
        return self._cross_entropies(outputs, y, temperature), is_wanted | (count == 0)


def binary_margins(outputs: Tensor, y: Tensor) -> Tensor:
    """Each logit, with the sign of its label."""
    logits = outputs.reshape(len(y), -1)
    return torch.where(y.reshape(len(y), -1) > 0.5, logits, -logits)
