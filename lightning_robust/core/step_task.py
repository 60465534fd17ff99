"""What the step that is being followed does, for the attacks and metrics that run on its batch."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.host_copies import on_host
from lightning_robust.core.labels import are_distributions, are_real_targets
from lightning_robust.core.shadowing import set_inside

TORCH_IGNORE_INDEX = -100

TaskKind = Literal["classification", "segmentation", "multi-label classification", "regression", "a loss of its own"]


class StepTask(NamedTuple):
    """The settings of a `Task`, which the core cannot build.

    Attributes:
        doubt: If the step does not show its task, the error for whatever would rely on `kind`.
    """

    kind: TaskKind = "classification"
    ignore_index: int = TORCH_IGNORE_INDEX
    loss: Literal["squared", "absolute"] = "squared"
    doubt: str | None = None


_current: ContextVar[StepTask | None] = ContextVar("step_task", default=None)


def current_step_task() -> StepTask | None:
    """`None` outside a step, and where the model is called without one."""
    return _current.get()


def in_step_with(task: StepTask | None) -> AbstractContextManager[None]:
    return set_inside(_current, task)


def kind_from_shapes(shape: torch.Size, targets: Tensor) -> TaskKind | None:
    """For outputs of this `shape` for each sample, where no loss says more. `None` if the targets do not fit them."""
    entries = targets.shape[1:].numel()
    if entries == 1:
        is_beyond_two_classes = shape.numel() == 1 and targets.is_floating_point() and not _within_unit(targets)
        return "regression" if is_beyond_two_classes or are_real_targets(targets) else "classification"
    if len(shape) > 1 and shape[0] > 1 and entries == shape[1:].numel():
        return "segmentation"
    if entries != shape.numel():
        return None
    seen = on_host(targets).reshape(len(targets), *shape).float()
    if are_distributions(seen.movedim(1, -1).flatten(0, -2)):
        return "classification" if shape[1:].numel() == 1 else "segmentation"
    return kind_of_binary_targets(shape) if ((seen == 0) | (seen == 1)).all() else "regression"


def kind_of_binary_targets(shape: torch.Size) -> TaskKind:
    """With a yes or no for each of several outputs."""
    is_one_map = len(shape) == 2 or (len(shape) > 2 and shape[0] == 1)
    return "segmentation" if is_one_map and shape[1:].numel() > 1 else "multi-label classification"


def _within_unit(targets: Tensor) -> bool:
    seen = on_host(targets)
    return bool((((seen >= 0) & (seen <= 1)) | (seen == TORCH_IGNORE_INDEX)).all())
