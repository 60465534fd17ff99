"""One batch as its step sees it: the model, the inputs, the labels, and which samples count."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.discovery.choice.step_labels import Labels
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.discovery.watch.dataflow import Scores
from lightning_robust.core.errors import is_ours
from lightning_robust.core.host_copies import indexed, on_host, true_rows
from lightning_robust.core.logits import Model
from lightning_robust.core.rows import rows_of_batch
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.step_task import StepTask, in_step_with
from lightning_robust.core.threat.space import InputSpace

Rows = Tensor | slice

_WHITE = 255


@dataclass
class BatchView:
    """What a `StepFollower` gives for a batch. It holds until the follower gets the next.

    Attributes:
        model: From inputs to scores: the user's own if the step just calls that, and otherwise a `StepModel`.
        needs_rows: A pass reads more of each sample than its input.
        needs_whole_batch: The step cannot be run on a part of the batch.
        no_prediction: If only the step's members are known, the error for whatever needs their joint prediction.
        scores: Where the step itself makes what `model` gives, if it does.
        task: What the step does, unless the model is called without it.
        step: Its name.
    """

    model: Model
    inputs: Tensor
    labels: Labels
    needs_rows: bool = False
    needs_whole_batch: bool = False
    no_prediction: str | None = None
    scores: Scores | None = None
    task: StepTask | None = None
    step: str = "The step"

    @property
    def picks_rows(self) -> bool:
        """Whether the step drops or reorders samples on the way to its scores."""
        return isinstance(self.model, StepModel) and self.model.replay.plan.prediction.scores.origin.rows is not None

    @property
    def is_classifier(self) -> bool:
        return self.task is None or self.task.kind == "classification"

    def require(self, *, classes: bool = True, prediction: bool = True, user: str = "This") -> None:
        if classes and self.task is not None and not self.is_classifier:
            raise ValueError(
                f"{user} needs classes, and {self.step} is no classifier with one label for each sample: its task is "
                f"{self.task.kind}. Train it with AdversarialTraining(PGD(eps)), and measure it with "
                "UnderAttack(metric, PGD(eps)) or UnderTransform(metric, group)."
            )
        if prediction and self.no_prediction is not None:
            raise ValueError(self.no_prediction)

    def labelled_rows(self, start: int = 0, stop: int | None = None) -> Rows:
        if self.labels.labelled is None:
            return slice(start, stop)
        before_start, before_stop = (int(on_host(self.labels.labelled)[:end].sum()) for end in (start, stop))
        return indexed(true_rows(self.labels.labelled), slice(before_start, before_stop)).to(self.inputs.device)

    def rows_to_run(self, start: int = 0, stop: int | None = None) -> tuple[Rows, bool]:
        """The labelled rows, and whether they are stand-ins whose result must be dropped.

        Under FSDP2 every pass is a collective, so a rank that has no such rows still has to run on some.
        """
        rows = self.labelled_rows(start, stop)
        if self.count(rows) or not is_sharded(self.model):
            return rows, False
        return slice(start, None), True

    def count(self, rows: Rows) -> int:
        return len(rows if isinstance(rows, Tensor) else range(len(self.inputs))[rows])

    @contextmanager
    def samples(self, rows: Rows, user: object = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels, which `model` can be called on inside. Attacks then take the step's task.

        If there is a `user`, such as an attack or a metric, whole-number inputs come as floats that it can move. Bytes
        are then pixels in [0, 1], unless it has an `InputSpace` that says otherwise.
        """
        x = self.inputs[rows]
        if isinstance(self.model, StepModel) and self.model.replay.plan.findings.as_floats and user is not None:
            are_pixels = x.dtype == torch.uint8 and all(_is_unit_range(space) for space in spaces_in(user))
            self.model.replay.shown_as = 1 / _WHITE if are_pixels else 1
            x = x.to(torch.get_default_dtype()) / (_WHITE if are_pixels else 1)
        numbers = None
        if self.needs_rows or self.needs_whole_batch:
            with torch.inference_mode(False):  # autograd keeps them
                numbers = torch.arange(len(self.inputs), device=x.device)[rows]
        whole_batch_size = len(self.inputs) if self.needs_whole_batch else None
        with rows_of_batch(numbers, whole_batch_size, may_repeat=False), in_step_with(self.task):
            yield x, indexed(self.labels.values, rows)

    def inputs_with(self, rows: Rows, changed: Tensor) -> Tensor:
        """The inputs for the real step, with `changed` in the place of those that `samples` gave for `rows`."""
        if isinstance(self.model, StepModel):
            return self.model.replay.inputs_with(rows, changed)
        inputs = self.inputs.clone()
        inputs[rows] = changed
        return inputs


def _is_unit_range(space: InputSpace) -> bool:
    return space.bounds == (0, 1) and space.std is None


def spaces_in(holder: Any, depth: int = 6) -> Iterator[InputSpace]:
    """Attacks nest, and so do the settings of metrics."""
    if isinstance(holder, InputSpace):
        yield holder
    elif depth:
        held = getattr(holder, "__dict__", None) if any(map(is_ours, type(holder).__mro__)) else holder
        for value in held.values() if isinstance(held, Mapping) else held if isinstance(held, list | tuple) else ():
            yield from spaces_in(value, depth - 1)
