"""The task of a training step whose loss is none that the library knows."""

from torch import Tensor

from lightning_robust.tasks._base import Task


class StepLoss(Task):
    """The model is the step, and gives every sample the loss of the whole batch. The targets are not read."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs[:, 0]
