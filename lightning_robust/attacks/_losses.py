"""Surrogate losses for classifiers, each positive where the model is wrong or prefers the rival class."""

import torch
from torch import Tensor

from lightning_robust.attacks._objective import Objective
from lightning_robust.core.labels import main_classes
from lightning_robust.core.logits import log_odds_against, other_logits
from lightning_robust.core.speculation import can_skip

CLASSES_FOR_DLR = 4
"""With a rival."""


def margin(objective: Objective, logits: Tensor) -> Tensor:
    """The logit of the rival, or of the likeliest other class, less that of the label."""
    logits, classes = unmasked(logits), main_classes(objective.y)
    rival = other_logits(logits, classes).amax(dim=1) if objective.rivals is None else pick(logits, objective.rivals)
    return rival - pick(logits, classes)


def logit_ratio(objective: Objective, logits: Tensor) -> Tensor:
    """DLR: the margin over the spread of the largest logits, so that their scale does not matter."""
    top, classes = unmasked(logits).topk(3 if objective.rivals is None else 4, dim=1)
    spread = top[:, 0] - top[:, 2:].mean(dim=1) + 1e-12
    # With the label in third place the ratio is constant, which would leave no gradient.
    spread = torch.where(classes[:, 2] == main_classes(objective.y), spread.detach(), spread)
    return margin(objective, logits) / spread


def rival_likelihood(objective: Objective, logits: Tensor) -> Tensor:
    """Rises as the rival's cross-entropy falls."""
    assert objective.rivals is not None
    return -log_odds_against(unmasked(logits), objective.rivals)


def likeliest_rivals(logits: Tensor, labels: Tensor, count: int) -> list[Tensor]:
    """The wrong class of each sample with the highest logit, then those with the second highest, and so on."""
    classes = main_classes(labels)
    ranks = other_logits(logits, classes).argsort(dim=1, descending=True, stable=True)[:, :count]
    return list((ranks + (ranks >= classes.unsqueeze(1))).unbind(dim=1))


def pick(scores: Tensor, classes: Tensor) -> Tensor:
    """From `(..., B, K)` scores, that of each sample's class."""
    return scores.gather(-1, classes.unsqueeze(1).expand(*scores.shape[:-1], 1)).squeeze(-1)


def unmasked(logits: Tensor) -> Tensor:
    """Classes that minus infinity rules out come last by a finite distance."""
    masked = logits.isneginf()
    if can_skip(masked):
        return logits
    return torch.where(masked, logits.detach().masked_fill(masked, torch.inf).amin(dim=-1, keepdim=True) - 1, logits)
