"""A yes or no for each of several labels."""

import torch
from torch import Tensor, nn

from lightning_robust.core.speculation import rarely
from lightning_robust.tasks._many_decisions import ManyDecisions, binary_margins


class MultiLabel(ManyDecisions):
    """A label is predicted where its logit is above 0, and a sample is broken when any label is wrong.

    Its methods get logits, also from a model that ends in a sigmoid, and targets of 0 and 1 in the same shape. An
    attack that stops early looks for one wrong label. Otherwise, as in training, it flips as many as it can.

    Example:
        >>> MultiLabel().is_broken(torch.tensor([[2.0, -1.0], [2.0, 1.0]]), torch.tensor([[1, 0], [1, 0]]))
        tensor([False,  True])
    """

    _output_form = "labels"

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """`logsumexp(-m)`, where a label's margin `m` is its logit if it is present, and else minus that."""
        return (-self._margins(outputs, y)).logsumexp(dim=1)

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether any label is wrong."""
        return ((outputs.reshape(len(y), -1) > 0) != (y.reshape(len(y), -1) > 0.5)).any(dim=1)

    def _margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        return binary_margins(outputs, y)

    def _cross_entropies(self, outputs: Tensor, y: Tensor, temperature: Tensor | float = 1) -> Tensor:
        return nn.functional.softplus(-self._margins(outputs, y) / temperature)

    def _check_targets(self, y: Tensor, shape: torch.Size) -> None:
        if y.shape[1:].numel() != shape.numel():
            raise ValueError(
                f"MultiLabel needs a 0 or 1 for each output. The model gives {tuple(shape)} for a sample, and the "
                f"targets have {tuple(y.shape[1:])}. For one class for each sample, use Classification."
            )
        if rarely(~((y >= 0) & (y <= 1))):
            raise ValueError(
                f"MultiLabel needs targets from 0 to 1, and these span {float(y.min()):g} to {float(y.max()):g}. If "
                "some labels are unknown, give the attack a task= of your own whose loss skips them."
            )
