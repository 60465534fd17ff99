"""The usual metrics of the tasks beyond classification, as torchmetrics defines them.

They are made from statistics of each sample, so that ranks, batches and resuming cannot change them, and so that the
samples can be drawn again for an interval.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from lightning_robust.audit._intervals import Estimate, bootstrap, mean_error, share
from lightning_robust.audit._sections.base import Row, as_rows
from lightning_robust.core.logits import is_invalid
from lightning_robust.core.precision import float64_on_cpu
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.tasks import MultiLabel, Regression, Segmentation, Task

NO_CLASS = -1


class Scores(ABC):
    """Built from a few samples. Its methods take targets as the task has read them."""

    num_classes: int | None = None

    @abstractmethod
    def statistics(self, outputs: Tensor, y: Tensor) -> list[Row]: ...

    @abstractmethod
    def worse(self, first: Row, second: Row) -> Row:
        """Of one sample. It equals `first` unless `second` does more harm."""

    @abstractmethod
    def metrics(self, rows: list[Row]) -> dict[str, Estimate]:
        """The main one first."""

    def by_class(self, rows: list[Row]) -> list[Estimate]:
        return []


class _CountsByClass(Scores):
    """A sample's `counts` are `[class, true positives, false positives, false negatives]`, for those that have any."""

    num_classes: int

    @abstractmethod
    def _errors(self, row: Row) -> int: ...

    def worse(self, first: Row, second: Row) -> Row:
        return max(first, second, key=self._errors)

    @staticmethod
    def _row(*counts: Tensor) -> Row:
        table = torch.stack(counts, dim=1)
        classes = table.sum(dim=1).nonzero()
        return {"counts": torch.cat([classes, table[classes[:, 0]]], dim=1).tolist()}

    def _estimates(self, rows: list[Row], of_totals: Callable[..., np.ndarray]) -> list[Estimate]:
        """`of_totals` gets the three kinds of counts, each as `(draws, classes)`. The first holds all samples."""
        entries = np.array([[sample, *entry] for sample, row in enumerate(rows) for entry in row["counts"]], dtype=int)
        samples, classes, *counts = entries.reshape(-1, 5).T
        shape = len(rows), self.num_classes
        table = scipy.sparse.hstack([scipy.sparse.csr_array((kind, (samples, classes)), shape) for kind in counts])
        return bootstrap(table.tocsr(), lambda totals: of_totals(*np.split(totals, 3, axis=1)))


class SegmentationScores(_CountsByClass):
    def __init__(self, task: Segmentation, shape: torch.Size, y: Tensor) -> None:
        self._ignored, self._is_single_map = task.ignore_index, shape.numel() == y.shape[1:].numel()
        self.num_classes = 2 if self._is_single_map else shape[0]

    def masks(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Predicted and true. `NO_CLASS` marks ignored pixels, and the predictions of a sample with a NaN logit."""
        predicted = (outputs > 0).long() if self._is_single_map else outputs.argmax(dim=1)
        predicted = predicted.reshape(len(y), -1).masked_fill(is_invalid(outputs)[:, None], NO_CLASS)
        return predicted.reshape(y.shape).cpu(), y.masked_fill(y == self._ignored, NO_CLASS).cpu()

    def statistics(self, outputs: Tensor, y: Tensor) -> list[Row]:
        rows = []
        for predicted, true in zip(*self.masks(outputs, y), strict=True):
            is_right, is_wrong = ((true != NO_CLASS) & agree for agree in (predicted == true, predicted != true))
            pixels = true[is_right], predicted[is_wrong & (predicted != NO_CLASS)], true[is_wrong]
            rows.append(self._row(*(classes.bincount(minlength=self.num_classes) for classes in pixels)))
        return rows

    def _errors(self, row: Row) -> int:
        return sum(missed for *_, missed in row["counts"])

    def metrics(self, rows: list[Row]) -> dict[str, Estimate]:
        def of_totals(right: np.ndarray, extra: np.ndarray, missed: np.ndarray) -> np.ndarray:
            miou = _mean_over_classes(self._ious(right, extra, missed))
            return np.stack(np.broadcast_arrays(miou, right.sum(axis=1) / (right + missed).sum(axis=1)), axis=2)

        return dict(zip(("miou", "pixel_accuracy"), self._estimates(rows, of_totals), strict=True))

    def by_class(self, rows: list[Row]) -> list[Estimate]:
        return self._estimates(rows, self._ious)

    def _ious(self, right: np.ndarray, extra: np.ndarray, missed: np.ndarray) -> np.ndarray:
        """NaN for a class that is ignored, or neither in a mask nor predicted."""
        return np.where(np.arange(self.num_classes) == self._ignored, math.nan, right / (right + extra + missed))


class MultiLabelScores(_CountsByClass):
    """Outputs with more than one axis for a sample have their labels on the first."""

    def __init__(self, shape: torch.Size) -> None:
        self.num_classes = next((size for size in shape if size > 1), 1)

    def statistics(self, outputs: Tensor, y: Tensor) -> list[Row]:
        true, predicted = (flags.reshape(len(y), self.num_classes, -1) for flags in (y > 0.5, outputs > 0))
        predicted = torch.where(is_invalid(outputs)[:, None, None], ~true, predicted)
        counts = (flags.sum(dim=2).cpu() for flags in (predicted & true, predicted & ~true, ~predicted & true))
        return [self._row(*of_sample) for of_sample in zip(*counts, strict=True)]

    def _errors(self, row: Row) -> int:
        return sum(extra + missed for *_, extra, missed in row["counts"])

    def metrics(self, rows: list[Row]) -> dict[str, Estimate]:
        def of_totals(*counts: np.ndarray) -> np.ndarray:
            micro = _f1(*(kind.sum(axis=1) for kind in counts))
            by_label = _f1(*counts)
            by_label[:, np.isnan(by_label[0])] = 0
            return np.stack(np.broadcast_arrays(np.nan_to_num(micro), _mean_over_classes(by_label)), axis=2)

        micro, macro = self._estimates(rows, of_totals)
        return {"exact_match": share(not self._errors(row) for row in rows), "micro_f1": micro, "macro_f1": macro}

    def by_class(self, rows: list[Row]) -> list[Estimate]:
        return self._estimates(rows, lambda *counts: np.nan_to_num(_f1(*counts)))


def _f1(right: np.ndarray, extra: np.ndarray, missed: np.ndarray) -> np.ndarray:
    return 2 * right / (2 * right + extra + missed)


def _mean_over_classes(scores: np.ndarray) -> np.ndarray:
    """The lowest and the highest for each draw, over the classes of the first, which holds all samples.

    A class that a draw lacks may have any score. Rare ones tend to be the worst, so leaving it out would flatter.
    """
    scores = scores[:, np.isfinite(scores[0])]
    return np.stack([np.nan_to_num(scores, nan=end).sum(axis=1) for end in (0, 1)]) / scores.shape[1]


class RegressionScores(Scores):
    """A sample has the sums of its `absolute` and `squared` errors, `None` if not finite, and their `count`."""

    def statistics(self, outputs: Tensor, y: Tensor) -> list[Row]:
        errors = float64_on_cpu(outputs).reshape(len(y), -1) - float64_on_cpu(y).reshape(len(y), -1)
        sums = as_rows({"absolute": errors.abs().sum(dim=1), "squared": errors.square().sum(dim=1)})
        return [row | {"count": errors.shape[1]} for row in sums]

    def worse(self, first: Row, second: Row) -> Row:
        """With several outputs, the two sums may be largest at different inputs."""
        return {key: None if None in (first[key], second[key]) else max(first[key], second[key]) for key in first}

    def metrics(self, rows: list[Row]) -> dict[str, Estimate]:
        absolute, squared, counts = np.array([[r["absolute"], r["squared"], r["count"]] for r in rows], dtype=float).T
        rmse = {key: end and math.sqrt(end) for key, end in mean_error(squared, counts).items()}
        return {"mae": mean_error(absolute, counts), "rmse": rmse}


def scores_for(task: Task, probed: ProbedModel, y: Tensor) -> Scores:
    if isinstance(task, Segmentation):
        return SegmentationScores(task, probed.output_shape, y)
    assert isinstance(task, MultiLabel | Regression)
    return MultiLabelScores(probed.output_shape) if isinstance(task, MultiLabel) else RegressionScores()
