"""The task of an attack that was given none."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from lightning_robust.core.shadowing import set_inside
from lightning_robust.core.step_task import StepTask, TaskKind, current_step_task
from lightning_robust.tasks._base import Task
from lightning_robust.tasks._classification import Classification
from lightning_robust.tasks._multi_label import MultiLabel
from lightning_robust.tasks._regression import Regression
from lightning_robust.tasks._segmentation import Segmentation
from lightning_robust.tasks._step_loss import StepLoss

KINDS: dict[type[Task], TaskKind] = {
    Classification: "classification",
    Segmentation: "segmentation",
    MultiLabel: "multi-label classification",
    Regression: "regression",
}
"""The targets of each can look like those of the ones before it."""

_CLASSIFICATION = Classification()  # a step's ignored samples never reach an attack

_chosen: ContextVar[Task | None] = ContextVar("default_task", default=None)


def default_task() -> Task:
    """That of the step which is being followed, and otherwise classification."""
    return _chosen.get() or task_for(current_step_task() or StepTask())


def with_default_task(task: Task) -> AbstractContextManager[None]:
    """Inside, it comes before that of the step."""
    return set_inside(_chosen, task)


def task_for(step: StepTask) -> Task:
    if step.doubt is not None:
        raise ValueError(step.doubt)
    match step.kind:
        case "classification":
            return _CLASSIFICATION
        case "segmentation":
            return Segmentation(step.ignore_index)
        case "multi-label classification":
            return MultiLabel()
        case "regression":
            return Regression(step.loss)
    return StepLoss()
