"""Telling the task from the attack, the step, the metric and the shapes."""

import torch
from torch import Tensor

from lightning_robust.core.step_task import TaskKind, current_step_task, kind_from_shapes, kind_of_binary_targets
from lightning_robust.metrics._any_metric.traits import MetricTraits
from lightning_robust.tasks import Task
from lightning_robust.tasks.internal import KINDS

MULTI_LABEL: TaskKind = "multi-label classification"
UNKNOWN: TaskKind = "a loss of its own"


def stated_kind(traits: MetricTraits, named: Task | None = None, way_out: str | None = "") -> TaskKind | None:
    """That of the attack's own task, or else the step's.

    A step that does not show its task is refused, unless the metric says what is missing or `way_out` is `None`.
    """
    if named is not None:
        return next((kind for base, kind in KINDS.items() if isinstance(named, base)), UNKNOWN)
    if (step := current_step_task()) is None or step.doubt is None:
        return None if step is None else step.kind
    says_what_counts = traits.family == "multilabel" or (traits.family != "values" and traits.ignore_index is not None)
    if way_out is None or says_what_counts:
        return None
    raise ValueError(f"{step.doubt} {way_out}".strip())


def kind_of(traits: MetricTraits, stated: TaskKind | None, shape: torch.Size, y: Tensor) -> TaskKind:
    """For outputs of this `shape` for each sample. What a metric of classes takes comes before what is `stated`."""
    entries = y.shape[1:].numel()
    match traits.family:
        case "unknown":
            return stated or kind_from_shapes(shape, y) or UNKNOWN
        case "values":
            return stated or "regression"
        case "multilabel":
            return MULTI_LABEL
        case "binary" if entries == shape.numel() > 1:
            return kind_of_binary_targets(shape)
        case "overlap" if entries == shape.numel() and kind_of_binary_targets(shape) == MULTI_LABEL:
            # A mask for each class: they may exclude each other, or overlap and leave gaps.
            found = stated if stated in ("segmentation", MULTI_LABEL) else kind_from_shapes(shape, y)
            return "segmentation" if found == "segmentation" else MULTI_LABEL
        case "overlap":
            return "segmentation"
    return "segmentation" if shape[1:].numel() > 1 else "classification"
