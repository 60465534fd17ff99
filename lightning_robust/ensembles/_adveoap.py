"""The AdvEOAP objective, from "On the Diversity of Adversarial Ensemble Learning" (ICML 2025)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust._labels import main_classes, read_labels
from lightning_robust._logits import class_logits, other_logits
from lightning_robust._space import at_least_float32

_JITTER = 1e-6
_ENTROPY_OFFSET = 1e-6
_MASKED_GAP = 100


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
    if logits.ndim != 3:
        raise ValueError(f"Expected logits of shape (members, batch, classes), got {tuple(logits.shape)}.")
    with torch.autocast(logits.device.type, enabled=False):
        logits = torch.stack([class_logits(member, logits.shape[1]) for member in at_least_float32(logits)])
        members, batch_size, num_classes = logits.shape
        labels = read_labels(labels, batch_size, num_classes)
        cross_entropy = torch.stack([nn.functional.cross_entropy(member, labels) for member in logits]).sum()
        # A softmax of the remaining logits keeps its precision however far ahead the true class is.
        log_wrong = _unmasked(other_logits(logits, main_classes(labels))).log_softmax(dim=-1)
        log_mean = log_wrong.logsumexp(dim=0) - math.log(members)
        entropy = -((log_mean.exp() + _ENTROPY_OFFSET) * log_mean).sum(dim=-1).mean()
        logdet = _gram_logdet(log_wrong.exp().transpose(0, 1)).mean()
    return AdvEOAPTerms(cross_entropy, logdet, entropy)


def adveoap_loss(logits: Tensor, labels: Tensor, logdet_weight: float = 0.5, entropy_weight: float = 10.0) -> Tensor:
    """`cross_entropy - logdet_weight * logdet - entropy_weight * entropy`, with the terms of `adveoap_terms`.

    Example:
        >>> logits = torch.tensor([[[2.0, 1.0, -1.0]], [[2.0, -1.0, 1.0]]])  # two members, one sample
        >>> round(adveoap_loss(logits, torch.tensor([0])).item(), 3)
        -5.961
    """
    return adveoap_terms(logits, labels).loss(logdet_weight, entropy_weight)


def _unmasked(logits: Tensor) -> Tensor:
    """Classes masked with minus infinity get a finite logit, too low to have any probability."""
    floor = logits.detach().amax(dim=-1, keepdim=True).nan_to_num(neginf=0) - _MASKED_GAP
    return torch.where(logits.isneginf(), floor, logits)


def _gram_logdet(rows: Tensor) -> Tensor:
    """`log det(Q Qᵀ + jitter I)` for a batch of matrices Q.

    With Qᵀ stacked on `sqrt(jitter) I`, the determinant is the squared product of R's diagonal. Forming Q Qᵀ would
    lose the jitter to float32 rounding, and the jitter is all that is left when members agree or outnumber classes.
    """
    batch_size, count, _ = rows.shape
    ridge = math.sqrt(_JITTER) * torch.eye(count, dtype=rows.dtype, device=rows.device)
    triangle = torch.linalg.qr(torch.cat([rows.mT, ridge.expand(batch_size, -1, -1)], dim=1)).R
    return 2 * triangle.diagonal(dim1=1, dim2=2).abs().log().sum(dim=1)
