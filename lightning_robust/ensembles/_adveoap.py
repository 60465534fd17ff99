"""The AdvEOAP objective, from "On the Diversity of Adversarial Ensemble Learning" (ICML 2025)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.ensembles._outputs import read_logits, summed_cross_entropy
from lightning_robust.ensembles._wrong_classes import gram_logdet, log_wrong_shares

_ENTROPY_OFFSET = 1e-6


class AdvEOAPTerms(NamedTuple):
    """The parts of the objective, each a mean over the batch."""

    cross_entropy: Tensor
    """Summed over the members."""
    logdet: Tensor
    """Highest, at about 0, when the members put their wrong-class mass on different single classes."""
    entropy: Tensor
    """Of the members' mean distribution over the wrong classes."""

    def loss(self, logdet_weight: float = 0.5, entropy_weight: float = 10.0) -> Tensor:
        return self.cross_entropy - logdet_weight * self.logdet - entropy_weight * self.entropy


def adveoap_terms(logits: Tensor, labels: Tensor) -> AdvEOAPTerms:
    """The terms of the objective, in float32 at least, whatever autocast says.

    Args:
        logits: `(members, B, K)`: each member's logits on its own adversarial batch.
        labels: `(B,)` classes, or `(B, K)` soft labels, whose heaviest class counts as the true one in the regulariser.
    """
    with torch.autocast(logits.device.type, enabled=False):
        logits, labels = read_logits(logits, labels)
        cross_entropy, log_wrong = summed_cross_entropy(logits, labels), log_wrong_shares(logits, labels)
        log_mean = log_wrong.logsumexp(dim=0) - math.log(len(logits))
        entropy = -((log_mean.exp() + _ENTROPY_OFFSET) * log_mean).sum(dim=-1).mean()
        logdet = gram_logdet(log_wrong.exp().transpose(0, 1)).mean()
    return AdvEOAPTerms(cross_entropy, logdet, entropy)


def adveoap_loss(logits: Tensor, labels: Tensor, logdet_weight: float = 0.5, entropy_weight: float = 10.0) -> Tensor:
    """`cross_entropy - logdet_weight * logdet - entropy_weight * entropy`, with the terms of `adveoap_terms`.

    Example:
        >>> logits = torch.tensor([[[2.0, 1.0, -1.0]], [[2.0, -1.0, 1.0]]])  # two members, one sample
        >>> round(adveoap_loss(logits, torch.tensor([0])).item(), 3)
        -5.961
    """
    return adveoap_terms(logits, labels).loss(logdet_weight, entropy_weight)
