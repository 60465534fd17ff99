"""What an attack wants: the loss that it climbs, and when it has won."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_robust._labels import is_soft, main_classes
from lightning_robust._logits import is_correct, is_invalid, other_logits


@dataclass(frozen=True)
class Goal:
    """Away from `labels`, or towards them if `targeted`."""

    labels: Tensor
    targeted: bool = False

    def __getitem__(self, index: Tensor | slice) -> "Goal":
        return replace(self, labels=self.labels[index])

    def loss(self, logits: Tensor) -> Tensor:
        """A value for each sample, whose gradient points where that of the cross-entropy does.

        For hard labels the cross-entropy is the softplus of this margin. The softplus only scales the gradient, and on
        a confident model it scales it to zero, which would pass for robustness.
        """
        if is_soft(self.labels):
            loss = -torch.where(self.labels > 0, self.labels * logits.log_softmax(dim=1), 0).sum(dim=1)
        else:
            own = logits.gather(1, self.labels.unsqueeze(1)).squeeze(1)
            loss = other_logits(logits, self.labels).logsumexp(dim=1) - own
        return -loss if self.targeted else loss

    def reached(self, logits: Tensor) -> Tensor:
        matches = is_correct(logits, main_classes(self.labels))
        return matches if self.targeted else ~matches

    def merit(self, logits: Tensor) -> Tensor:
        """Ranks candidates by loss, with every success above every failure."""
        # The margins of successes and failures overlap by less than log K.
        bonus = 0.0 if is_soft(self.labels) else math.log(logits.shape[1]) * self.reached(logits)
        merit = (self.loss(logits) + bonus).nan_to_num()
        return merit.masked_fill(is_invalid(logits), torch.finfo(merit.dtype).min if self.targeted else math.inf)
