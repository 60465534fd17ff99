"""A task together with the targets of one batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_robust.core.errors import is_ours
from lightning_robust.core.labels import is_soft
from lightning_robust.core.logits import is_invalid
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.tasks import Classification, MultiLabel, Regression, Segmentation, Task

Surrogate = Callable[["Objective", Tensor], Tensor]

_BUILT_IN_LOSSES = (MultiLabel.loss, Regression.loss, Segmentation.loss)


@dataclass(frozen=True)
class Objective:
    """Away from `y`, or towards it if `targeted`. Indexing it selects samples.

    Attributes:
        surrogate: A loss to raise in place of the task's, from the objective and the logits.
        gauge: For a surrogate that jumps, a smooth loss that shows whether the search gains.
        rivals: For a surrogate that tries one wrong class, that class.
        keys: The samples' random keys, for a gradient that is drawn for each.
        blur: For a surrogate with kinks of its own, how far the gradient of this pass is blurred.
    """

    y: Tensor
    task: Task = field(default_factory=Classification)
    targeted: bool = False
    surrogate: Surrogate | None = None
    rivals: Tensor | None = None
    keys: Tensor | None = None
    blur: float = 0
    gauge: Surrogate | None = None

    @classmethod
    def reading(cls, y: Tensor, probed: ProbedModel, task: Task, targeted: bool = False) -> "Objective":
        """For targets in any form that the task accepts."""
        # A subclass with a loss of its own may read other targets. Classes have one form for all.
        is_read = isinstance(task, Classification) or is_ours(task.loss)
        return cls(task._read_targets(y, probed.output_shape) if is_read else y, task, targeted)

    def __getitem__(self, index: Tensor | slice) -> "Objective":
        rivals, keys = (None if rows is None else rows[index] for rows in (self.rivals, self.keys))
        return Objective(self.y[index], self.task, self.targeted, self.surrogate, rivals, keys, self.blur, self.gauge)

    def with_surrogate(self, surrogate: Surrogate, rivals: Tensor | None = None) -> "Objective":
        return replace(self, surrogate=surrogate, rivals=rivals)

    def towards(self, rivals: Tensor) -> "Objective":
        return replace(self, rivals=rivals)

    @property
    def has_soft_labels(self) -> bool:
        return isinstance(self.task, Classification) and is_soft(self.y)

    def loss(self, outputs: Tensor) -> Tensor:
        if self.surrogate is None:
            loss = self._per_sample("loss", self.task.loss(outputs, self.y))
        else:
            loss = self.surrogate(self, outputs)
        return -loss if self.targeted else loss

    def progress(self, outputs: Tensor) -> Tensor:
        """What a step rule watches."""
        return self.loss(outputs) if self.gauge is None else self.gauge(self, outputs)

    def without_void(self, samples: Tensor) -> Tensor:
        """A mask without the samples that have nothing to attack, such as an image whose pixels are all ignored."""
        void = self.task._lacks_targets(self.y) if self.has_built_in_search else None
        return samples if void is None else samples & ~void

    @property
    def has_built_in_search(self) -> bool:
        """Whether it is one of the library's tasks beyond classification, with its loss as it is."""
        return type(self.task).loss in _BUILT_IN_LOSSES

    def is_reached(self, outputs: Tensor) -> Tensor:
        """An output that is NaN is broken in any task, although every comparison with it is false."""
        broken = self._per_sample("is_broken", self.task.is_broken(outputs, self.y)).bool() | is_invalid(outputs)
        return ~broken if self.targeted else broken

    def merit(self, outputs: Tensor) -> Tensor:
        """The loss, or the task's measure of harm, in a form that always compares."""
        merit = (self.task._harm(outputs, self.y) if self.has_built_in_search else self.loss(outputs)).nan_to_num()
        return merit.masked_fill(is_invalid(outputs), torch.finfo(merit.dtype).min if self.targeted else math.inf)

    def _per_sample(self, method: str, values: Tensor) -> Tensor:
        if not isinstance(values, Tensor) or values.shape != self.y.shape[:1]:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(
                f"{type(self.task).__name__}.{method} must return one value for each sample, of shape "
                f"({len(self.y)},), but returned {found}. Reduce over every axis but the first."
            )
        return values
