"""From a model's outputs and a batch's targets to a metric's arguments, and to the task that harms it."""

import math
from collections.abc import Collection
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.discovery.step_runner import Point
from lightning_robust.core.discovery.watch.dataflow import logit_of
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, is_invalid
from lightning_robust.core.probe.output_kind import OutputForm, OutputKind
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.speculation import rarely
from lightning_robust.core.step_task import TORCH_IGNORE_INDEX, StepTask, TaskKind, current_step_task
from lightning_robust.metrics._any_metric.aimed_tasks import (
    AimedClassification,
    AimedMultiLabel,
    AimedSegmentation,
    Decision,
    LabelScores,
    PixelScores,
)
from lightning_robust.metrics._any_metric.task_kind import MULTI_LABEL, UNKNOWN
from lightning_robust.metrics._any_metric.traits import MetricTraits
from lightning_robust.tasks import Classification, MultiLabel, Regression, Segmentation, Task

_FORMS: dict[TaskKind, OutputForm] = {"classification": "classes", "segmentation": "maps", MULTI_LABEL: "labels"}
_CERTAIN = 100.0  # as a logit


class _StepScores(NamedTuple):
    """A followed step's model gives `sign * (logits - threshold)`, so that it decides at 0 where the step does.

    Attributes:
        squash: What the model does to the logits before it returns them. `"either"` is a softmax over classes, and
            otherwise a sigmoid.
        is_for_all: The step applies the threshold itself. Otherwise it is the setting of one of its metrics.
    """

    threshold: float = 0.0
    sign: int = 1
    squash: Literal["sigmoid", "either"] | None = None
    is_for_all: bool = True

    @classmethod
    def of(cls, model: Model) -> "_StepScores":
        if not isinstance(model, StepModel) or model.replay.plan.findings.combiner is not None:
            return cls()
        (scores, use, *_), metrics = model.replay.plan.prediction, model.replay.plan.runner.silencer.metrics
        settings = [value for metric in metrics if isinstance(value := getattr(metric, "threshold", None), float)]
        is_for_all = all(_logit(setting) != scores.threshold for setting in settings)
        # A module that returns between the scores and their use has squashed them.
        is_squashed = use is not None and any(isinstance(each, Point) for each in use.sources - scores.origin.sources)
        if scores.is_probability or (is_squashed and use is not None and use.function == "binary_cross_entropy"):
            return cls(scores.threshold, scores.sign, "sigmoid", is_for_all)
        return cls(scores.threshold, scores.sign, "either" if is_squashed else None, is_for_all)

    def undone(self, outputs: Tensor, has_classes: bool = False) -> Tensor:
        """As the user's model returns them."""
        logits = self.sign * outputs + self.threshold
        if self.squash is None:
            return logits
        return logits.softmax(dim=1) if has_classes and self.squash == "either" else logits.sigmoid()


class Reading:
    """One metric on one batch, inside the guard.

    Args:
        named: The attack's own task, whose `ignore_index` holds for the metric too.
        void_labels: They are ignored if they are no class of the model.

    Attributes:
        ignored: The labels that do not count.
    """

    def __init__(
        self,
        traits: MetricTraits,
        kind: TaskKind,
        model: Model,
        x: Tensor,
        y: Tensor,
        named: Task | None = None,
        void_labels: Collection[int | None] = (),
    ) -> None:
        self.traits, self.kind, self._named, self._step = traits, kind, named, _StepScores.of(model)
        self.ignored: list[int] = []
        if kind not in _FORMS:
            return
        probed = ProbedModel(model, x, y, form=_FORMS[kind], forward_only=True)
        self._output_kind, self._shape = probed.output_kind, probed.output_shape
        is_one_map = self._shape[:1] == (1,) or (len(self._shape) == 2 and y.shape[1:].numel() == self._shape.numel())
        self._classes = 2 if kind == MULTI_LABEL or is_one_map or not self._shape else self._shape[0]
        of_step = (current_step_task() or StepTask()).ignore_index
        void = [label for label in (of_step, *void_labels) if label is not None and not 0 <= label < self._classes]
        labels = {getattr(named, "ignore_index", None), traits.ignore_index, *void, TORCH_IGNORE_INDEX}
        self.ignored = sorted(
            (label for label in labels if label is not None), key=lambda n: (n == TORCH_IGNORE_INDEX, n)
        )

    # For the attack.

    def aim(self, y: Tensor) -> tuple[Task, Tensor]:
        """The task that harms the metric, and the targets for it. A task of the user's own stays as it is."""
        named, label = self._named, next(iter(self.ignored), TORCH_IGNORE_INDEX)
        wants_scores = named is None and self.traits.family != "unknown" and not self.traits.counts_decisions
        if self.kind == "classification" and (named is None or isinstance(named, Classification)):
            classes = self._targets(y, self._shape)[0]  # ignored samples are attacked too, so ranks stay in step
            if named is not None and type(named) is not Classification:
                return named, classes
            return Classification() if self._decision == Decision() else AimedClassification(self._decision), classes
        if self.kind == "segmentation" and (named is None or type(named) is Segmentation):
            classes, counted = self._targets(y, self._shape)
            classes = classes.where(counted, label).reshape(y.shape if y.numel() == classes.numel() else classes.shape)
            if wants_scores:
                return PixelScores(self._decision, label), classes
            is_usual = self._decision == Decision()
            return Segmentation(label) if is_usual else AimedSegmentation(self._decision, label), classes
        if self.kind == MULTI_LABEL and (named is None or type(named) is MultiLabel):
            labels, counted = self._targets(y, self._shape)
            labels = labels.where(counted, label).reshape(y.shape)
            task = (LabelScores if wants_scores else AimedMultiLabel)(self._decision, label)
            return task, labels.to(y.dtype) if y.is_floating_point() else labels
        if named is None and self.kind == UNKNOWN:
            raise ValueError(
                "Cannot tell the task from this metric and the shapes of the outputs and targets. Give the attack "
                "task=, such as Segmentation(), Regression() or a Task of your own."
            )
        return named or self.traits.regression or Regression((current_step_task() or StepTask()).loss), y

    @property
    def _shift(self) -> float:
        """Takes the step's threshold back, unless the metric decides and has none of its own."""
        step, traits = self._step, self.traits
        inherits = step.is_for_all and traits.counts_decisions and traits.threshold == 0.5
        return 0.0 if inherits or step.sign < 0 else step.threshold

    @property
    def _decision(self) -> Decision:
        threshold = _logit(self.traits.threshold) - self._shift if self.traits.counts_decisions else 0.0
        return Decision(threshold, min(self.traits.top_k, self._classes - 1))

    # For the metric.

    def arguments(self, outputs: Tensor, y: Tensor, in_frame: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For the model's own outputs. `in_frame` marks, for the last two axes, the only pixels that may count."""
        if self.kind not in _FORMS:
            return self._as_they_are(self._step.undone(outputs), y, in_frame)
        targets, counted = self._targets(y, outputs.shape[1:])
        outputs = self._wrong_where_invalid(outputs, targets)
        is_yes_or_no = outputs.numel() == targets.numel()
        if self.traits.takes_outputs:
            return self._as_they_are(self._step.undone(outputs, has_classes=not is_yes_or_no), y, in_frame)
        outputs = outputs.reshape(targets.shape if is_yes_or_no else (len(targets), -1, *targets.shape[1:]))
        if self.traits.family == "values":
            return self._as_they_are(self._probabilities(outputs, is_yes_or_no), y, in_frame)
        counted = counted if in_frame is None else counted & in_frame
        if self.traits.family == "overlap":
            return self._masks(outputs, targets, counted)
        ignore_index = TORCH_IGNORE_INDEX if self.traits.ignore_index is None else self.traits.ignore_index
        return self._predictions(outputs, is_yes_or_no), targets.where(counted, ignore_index)

    def _targets(self, y: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Class numbers, or zeros and ones, and which of them count. The others are 0."""
        y = y if y.is_floating_point() else y.long()
        if self.kind == "classification":
            counted = self._counted(y.flatten() if y.numel() == len(y) else y.argmax(dim=-1))
            y = y.flatten().where(counted, 0) if y.numel() == len(y) else y
            return hard_classes(y, len(y), self._classes), counted
        if self.kind == MULTI_LABEL:
            counted = self._counted(y)
            MultiLabel()._check_targets(y.where(counted, 0), shape)
            return ((y > 0.5) & counted).long().reshape(len(y), *shape), counted.reshape(len(y), *shape)
        for label in (label for label in self.ignored if not 0 <= label < self._classes):
            y = y.masked_fill(y == label, TORCH_IGNORE_INDEX)
        try:
            classes = Segmentation()._read_targets(y, shape)
        except ValueError as error:
            if "ignore_index" not in str(error):
                raise
            raise ValueError(f"{error} Or give that ignore_index to the metric, as JaccardIndex takes it.") from None
        is_without_class_axis = shape[0] > 1 and classes.shape[1:].numel() == shape.numel()
        classes = classes.reshape(len(y), *(shape if is_without_class_axis else shape[1:]))
        counted = self._counted(classes)
        return classes.where(counted, 0), counted

    def _counted(self, labels: Tensor) -> Tensor:
        return torch.stack([labels != label for label in self.ignored]).all(dim=0)

    def _wrong_where_invalid(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The largest of NaNs is the first, which may be the right class."""
        if not rarely(invalid := is_invalid(outputs)):
            return outputs
        if outputs.numel() == targets.numel():
            wrong = 1 - targets.reshape(outputs.shape).to(outputs)
        else:
            classes = targets.reshape(len(targets), 1, *outputs.shape[2:])
            wrong = torch.full_like(outputs, 1 / (outputs.shape[1] - 1)).scatter(1, classes, 0)
        if self._output_kind is OutputKind.LOGITS:
            wrong = _CERTAIN * (2 * wrong.ceil() - 1)
        return wrong.where(invalid.view(-1, *[1] * (outputs.ndim - 1)), outputs)

    def _probabilities(self, outputs: Tensor, is_yes_or_no: bool) -> Tensor:
        """Of anything else, torchmetrics would decide batch by batch whether it holds logits."""
        if self._output_kind is not OutputKind.LOGITS:
            return outputs
        return (outputs + self._shift).sigmoid() if is_yes_or_no else outputs.softmax(dim=1)

    def _predictions(self, outputs: Tensor, is_yes_or_no: bool) -> Tensor:
        if self.traits.family == "multiclass":
            if is_yes_or_no:
                yes = self._probabilities(outputs, is_yes_or_no)
                return torch.stack([1 - yes, yes], dim=1)
            # A softmax would round unlikely classes to a tie.
            return outputs if self.traits.counts_decisions else self._probabilities(outputs, is_yes_or_no)
        if is_yes_or_no:
            return self._probabilities(outputs, is_yes_or_no)
        if outputs.shape[1] != 2:
            raise ValueError(
                f"The metric is binary, and the model has {outputs.shape[1]} classes. Use its multiclass version."
            )
        if self._output_kind is OutputKind.DISTRIBUTIONS:
            return outputs[:, 1]
        return self._output_kind.to_logits(outputs).softmax(dim=1)[:, 1]

    def _masks(self, outputs: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """One-hot, where a pixel that does not count is in no class on either side."""
        is_yes_or_no = outputs.numel() == targets.numel()
        found = (self._probabilities(outputs, True) > 0.5).long() if is_yes_or_no else outputs.argmax(dim=1)
        if self.kind == MULTI_LABEL:
            return found * counted, targets * counted
        classes = torch.arange(self._classes, device=targets.device).view(-1, *[1] * (targets.ndim - 1))
        classes = classes[1:] if is_yes_or_no and self.traits.num_classes != 2 else classes
        predicted, true = ((mask[:, None] == classes) & counted[:, None] for mask in (found, targets))
        return predicted, true

    def _as_they_are(self, outputs: Tensor, y: Tensor, in_frame: Tensor | None) -> tuple[Tensor, Tensor]:
        if outputs.squeeze().shape == y.squeeze().shape:  # (B, 1) against (B,) would broadcast, or be refused
            outputs = outputs.reshape(y.shape)
        elif not self.traits.takes_outputs:
            raise ValueError(
                f"The metric needs a target for each output. The model gives {tuple(outputs.shape[1:])} for a sample, "
                f"and the targets have {tuple(y.shape[1:])}. Give them the same shape."
            )
        y = y if self.traits.takes_outputs else y.to(torch.promote_types(y.dtype, outputs.dtype))
        if in_frame is None:
            return outputs.contiguous(), y.contiguous()
        if self.traits.reads_neighbours:
            raise ValueError(
                "The metric needs whole images, and this group leaves corners of the frame empty. Use a group that "
                'fills it, such as "D4", or a metric of single pixels, such as PeakSignalNoiseRatio.'
            )
        if self.traits.ignore_index is not None and y.numel() == len(y) * in_frame.numel():
            return outputs, y.to(torch.promote_types(y.dtype, torch.int64)).where(in_frame, self.traits.ignore_index)
        return outputs[..., in_frame, None].contiguous(), y[..., in_frame, None].contiguous()


def _logit(probability: float) -> float:
    return logit_of(probability) if 0 < probability < 1 else math.copysign(_CERTAIN, probability - 0.5)
