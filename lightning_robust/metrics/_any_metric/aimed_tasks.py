"""The library's tasks, for a metric that decides in its own way. An attack on the usual decision would flatter."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.metrics._displacement import displacements
from lightning_robust.tasks import Classification, MultiLabel, Regression, Segmentation

_LARGEST_MEAN_MARGIN = 3  # for a metric of scores


class Decision(NamedTuple):
    """An answer is yes above the logit `threshold`, and a class counts as found among the `top_k`."""

    threshold: float = 0.0
    top_k: int = 1

    def shifted(self, logits: Tensor, y: Tensor) -> Tensor:
        """So that the threshold is at 0, for a logit for each target, or one for no and one for yes."""
        if logits.numel() == y.numel():
            return logits - self.threshold
        return torch.stack([logits[:, 0], logits[:, 1] - self.threshold], dim=1) if self.threshold else logits

    def leads(self, logits: Tensor, y: Tensor) -> Tensor:
        """`(B, top_k, N)`: how far the strongest rivals are ahead of the class, at each of `N` places."""
        logits = logits.reshape(*logits.shape[:2], -1)
        classes = y.reshape(len(y), 1, -1).clamp(0, logits.shape[1] - 1)
        return logits.scatter(1, classes, -math.inf).topk(self.top_k, dim=1).values - logits.gather(1, classes)

    def push(self, logits: Tensor, y: Tensor) -> Tensor:
        """Minus the distance to where all those rivals lead. A cross-entropy would help only the strongest."""
        leads = self.leads(logits, y)
        return leads[:, -1].clamp(min=0) - leads.clamp(max=0).norm(dim=1)


class AimedClassification(Classification):
    def __init__(self, decision: Decision) -> None:
        self.decision = decision

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.decision.top_k > 1:
            return self.decision.push(outputs, y)[:, 0]
        return super().loss(self.decision.shifted(outputs, y), y)

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.decision.top_k > 1:
            return self.decision.leads(outputs, y)[:, -1, 0] > 0
        return super().is_broken(self.decision.shifted(outputs, y), y)


class AimedSegmentation(Segmentation):
    def __init__(self, decision: Decision, ignore_index: int) -> None:
        self.decision, self.ignore_index = decision, ignore_index

    def _margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.decision.top_k > 1:
            return (-self.decision.leads(outputs, y)[:, -1]).where(self._counted(y), math.inf)
        return super()._margins(self.decision.shifted(outputs, y), y)

    def _cross_entropies(self, outputs: Tensor, y: Tensor, temperature: Tensor | float = 1) -> Tensor:
        if self.decision.top_k > 1:
            return nn.functional.softplus(self.decision.push(outputs, y) / temperature).where(self._counted(y), 0)
        return super()._cross_entropies(self.decision.shifted(outputs, y), y, temperature)


class AimedMultiLabel(MultiLabel):
    """Labels may also be unknown, which torchmetrics marks with `ignore_index`."""

    def __init__(self, decision: Decision, ignore_index: int) -> None:
        self.decision, self.ignore_index = decision, ignore_index

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        is_yes = self.decision.shifted(outputs, y).reshape(len(y), -1) > 0
        return ((is_yes != (y.reshape(len(y), -1) > 0.5)) & self._counted(y)).any(dim=1)

    def _counted(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), -1) != self.ignore_index

    def _margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        margins, counted = super()._margins(self.decision.shifted(outputs, y), y), self._counted(y)
        # A run against an unknown label goes for the nearest known one. Without a gradient it would pass for masked.
        nearest = margins.where(counted, math.inf).amin(dim=1, keepdim=True).nan_to_num()
        return margins.where(counted, nearest - nearest.detach() + math.inf)

    def _check_targets(self, y: Tensor, shape: torch.Size) -> None:
        super()._check_targets(y.masked_fill(y == self.ignore_index, 0), shape)


class PixelScores(AimedSegmentation):
    """For a metric of scores, such as AUROC, which a pixel can harm further once it is wrong."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return _cross_entropy(self._margins(outputs, y))


class LabelScores(AimedMultiLabel):
    """The same for labels."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return _cross_entropy(self._margins(outputs, y))


def _cross_entropy(margins: Tensor) -> Tensor:
    """With the gradient of a model that is less sure. A confident one's would leave out all that is still right."""
    sizes = margins.detach().abs().where(margins.isfinite(), math.nan)
    temperature = (sizes.nanmean(dim=1, keepdim=True).nan_to_num() / _LARGEST_MEAN_MARGIN).clamp(min=1)
    own, tempered = (nn.functional.softplus(-each).mean(dim=1) for each in (margins.detach(), margins / temperature))
    return own + (tempered - tempered.detach())


class Displacement(Regression):
    """The loss is a trajectory's mean distance from its target, over these steps."""

    def __init__(self, steps: slice) -> None:
        self.steps = steps

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return displacements(outputs.reshape(y.shape), y, self.steps)
