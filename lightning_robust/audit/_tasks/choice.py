"""The task of an audit: the one that was given, or the step's, or the one that the shapes leave no doubt about."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.choice.step_labels import Labels, without_ignored
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import first_rows
from lightning_robust.core.step_task import StepTask, kind_from_shapes
from lightning_robust.tasks import Classification, MultiLabel, Task
from lightning_robust.tasks.internal import KINDS, checked_task, task_for

_FIX = "Give the audit task=Regression(), task=MultiLabel() or task=Segmentation(), whichever the model is for."
_MOST_CODES = 3  # yes, no and unknown


def auditable(task: Task) -> Task:
    if type(checked_task(task)) not in KINDS:
        raise ValueError(
            f"An audit knows the metrics of {', '.join(kind.__name__ for kind in KINDS)}, and none for {task!r}. Give "
            "it one of those, with your task on an attack in extra_attacks, or use UnderAttack(metric, attack)."
        )
    return task


def labels_for(given: Task | None, view: BatchView) -> Labels:
    """Without the samples that a given `Classification` ignores."""
    if not isinstance(given, Classification):
        return view.labels
    values, labelled = without_ignored(view.labels.values, given.ignore_index)
    if labelled is None:
        return view.labels
    return Labels(values, labelled if view.labels.labelled is None else labelled & view.labels.labelled)


def find_task(view: BatchView, x: Tensor, y: Tensor) -> Task:
    """From the first batch, inside the guard."""
    found = _task_of(view, x, y)
    if view.task is None and found.kind == "regression" and _may_be_labels(y):
        raise ValueError(
            f"The targets, from {float(y.min()):g} to {float(y.max()):g}, may be real numbers to predict or may be "
            f"labels, and no step shows which. {_FIX}"
        )
    if view.task is None and found.kind == KINDS[MultiLabel] and y.shape[2:].numel() > 1 and y.sum(dim=1).max() <= 1:
        raise ValueError(f"The masks may be one-hot with ignored pixels, or may hold several labels. {_FIX}")
    with in_terms_of_the_audit():
        return task_for(found)


def confirm_task(task: Task, view: BatchView, x: Tensor, y: Tensor) -> None:
    """A later batch may show that the first one only looked like this task's."""
    order, kind = list(KINDS.values()), KINDS[type(task)]
    if kind != order[-1] and (found := _task_of(view, x, y).kind) not in order[: order.index(kind) + 1]:
        raise ValueError(f"The first batch looked like {kind}, and a later one looks like {found}. {_FIX}")


@contextmanager
def in_terms_of_the_audit() -> Iterator[None]:
    """For the errors of tasks and of the input space, which are written for the user of an attack."""
    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub("the attack (?=task=|space=|no mean)", "the audit ", str(error))) from None


def _task_of(view: BatchView, x: Tensor, y: Tensor) -> StepTask:
    if view.task is not None:
        return view.task
    if y.numel() == len(y) and not y.is_floating_point():
        return StepTask()
    with first_rows(x) as first:
        shape = ProbedModel(view.model, first.clone(), form="values", forward_only=True).output_shape
    kind = kind_from_shapes(shape, y)
    if kind is None and shape[1:].numel() > 1:
        raise ValueError(
            f"The model gives {tuple(shape)} for a sample, and the targets have {tuple(y.shape[1:])}, which fits no "
            "task. A segmenter needs (classes, height, width) for masks of (height, width): upsample its logits."
        )
    fits = kind != "regression" or y.shape[1:].numel() == shape.numel()
    return StepTask(kind) if kind is not None and fits else StepTask()  # whose checks say what is wrong


def _may_be_labels(y: Tensor) -> bool:
    """Soft ones, or such codes as -1 and 1, or 0 and 255."""
    if not y.is_floating_point():
        return True
    y = y.cpu()
    return bool(((y >= 0) & (y <= 1)).all()) or (y.equal(y.round()) and len(y.unique()) <= _MOST_CODES)
