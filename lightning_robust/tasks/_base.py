"""The base of all tasks."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lightning_robust.core.probe.output_kind import OutputForm


class Task(ABC):
    """What an attack aims at. Override `loss`, and `is_broken` if a sample can be said to have failed.

    Both get the tensor that the model returns, in float32 or wider, and the targets as they were given. They may be
    called on any part of a batch, so each sample's value must depend on that sample alone. For a classifier, derive
    from `Classification`, which gets logits and class numbers whatever form the model and the data give them.

    Example:
        >>> from lightning_robust.attacks import FGSM
        >>> class SquaredError(Task):
        ...     def loss(self, outputs, y):
        ...         return (outputs - y).square()
        >>> FGSM(eps=0.25, task=SquaredError())(lambda x: x.sum(dim=1), torch.full((1, 2), 0.5), torch.tensor([0.8]))
        tensor([[0.7500, 0.7500]])
    """

    _output_form: OutputForm = "values"

    @abstractmethod
    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """A differentiable value for each sample, of shape `(B,)`, which attacks raise."""

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Booleans of shape `(B,)`: on which samples an attack has succeeded and may stop. By default, on none."""
        return torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    # The hooks of the library's own tasks.

    def _read_targets(self, y: Tensor, shape: torch.Size) -> Tensor:
        """Checked, and in the form that the search takes, for outputs of this `shape` for each sample."""
        self._check_targets(y, shape)
        return y

    def _check_targets(self, y: Tensor, shape: torch.Size) -> None:
        return None

    def _lacks_targets(self, y: Tensor) -> Tensor | None:
        """If there can be any: the samples that have nothing to attack."""
        return None

    def _harm(self, outputs: Tensor, y: Tensor) -> Tensor:
        """By which a sample's inputs are ranked."""
        return self.loss(outputs, y)


def gives_verdicts(task: Task) -> bool:
    return type(task).is_broken is not Task.is_broken


def checked_task(task: Task) -> Task:
    if not isinstance(task, Task):
        raise TypeError(f"task must be an instance of a Task, such as Segmentation(); got {task!r}.")
    return task


def checked_ignore_index(ignore_index: int) -> int:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be a whole number such as -100, got {ignore_index!r}.")
    return ignore_index
