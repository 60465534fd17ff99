"""Real numbers for each sample."""

from typing import Literal

import torch
from torch import Tensor

from lightning_robust.core.errors import check_choice
from lightning_robust.core.speculation import rarely
from lightning_robust.tasks._base import Task


class Regression(Task):
    """Attacks raise each sample's error, and never stop early. With one output they try both directions.

    Outputs and targets may have any shape, with as many numbers for each sample.

    Args:
        loss: `"squared"` or `"absolute"`.

    Example:
        >>> Regression().loss(torch.tensor([[1.0, 3.0]]), torch.tensor([[0.0, 0.0]]))
        tensor([5.])
    """

    error = "squared"

    def __init__(self, loss: Literal["squared", "absolute"] = "squared") -> None:
        self.error = check_choice("loss", loss, ("squared", "absolute"))

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean of the squared or absolute errors of a sample's outputs."""
        errors = outputs.reshape(len(y), -1) - y.reshape(len(y), -1).to(outputs.dtype)
        return (errors.square() if self.error == "squared" else errors.abs()).mean(dim=1)

    def __repr__(self) -> str:
        return f"Regression(loss={self.error!r})" if type(self) is Regression else super().__repr__()

    def _check_targets(self, y: Tensor, shape: torch.Size) -> None:
        if [size for size in y.shape[1:] if size > 1] != [size for size in shape if size > 1]:
            raise ValueError(
                f"Regression needs a target for each output. The model gives {tuple(shape)} for a sample, and the "
                f"targets have {tuple(y.shape[1:])}. Give them the same shape."
            )
        if rarely(~y.isfinite()):
            raise ValueError(
                "Some targets are NaN or infinite. Leave out those samples, or give the attack a task= of your own "
                "whose loss skips those entries."
            )
