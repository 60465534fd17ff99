"""The labels as a watched step uses them, with one row for each sample of the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.discovery.batch_items import is_per_sample, items_of
from lightning_robust.core.discovery.batch_reader import BatchReader, Path
from lightning_robust.core.discovery.choice.prediction import Prediction
from lightning_robust.core.discovery.step_runner import CannotFollowError, Point
from lightning_robust.core.discovery.watch.dataflow import MIXED
from lightning_robust.core.discovery.watch.score_uses import CLASS_LOSSES, Use
from lightning_robust.core.discovery.watch.step_watch import Watch
from lightning_robust.core.host_copies import on_host, read_once, remember
from lightning_robust.core.labels import are_distributions
from lightning_robust.core.step_task import TORCH_IGNORE_INDEX


class Labels(NamedTuple):
    values: Tensor
    labelled: Tensor | None = None
    """If the step leaves out some samples, a mask of the others. Those left out have the class 0 in `values`."""


def usual_label_path(reader: BatchReader, batch: Any) -> Path | None:
    try:
        return reader.target_path(batch)
    except (TypeError, ValueError):
        if reader.target_key is not None:
            raise
        return None


def label_path_of(watch: Watch, prediction: Prediction, reader: BatchReader, batch: Any) -> Path | None:
    """The item of the batch that holds the labels as the step uses them, or `None` if it computes them."""
    use, usual = prediction.use, usual_label_path(reader, batch)
    if use is not None:
        if reader.target_key is not None and usual not in use.label_origin.items:
            return usual
        if prediction.is_partial or (use.kind == "regression" and use.labels.shape[:1] != (watch.size,)):
            return reader.target_path(batch)
        return None if isinstance(point := use.label_origin.point, Point) else point
    taken = prediction.scores.origin.items | {reader.input_path(batch)}
    items = items_of(batch, watch.size)
    free = [path for path, item in items.items() if isinstance(item, Tensor) and is_per_sample(item, watch.size)]
    free = [path for path in free if path not in taken]
    path = free[0] if len(free) == 1 and reader.target_key is None else reader.target_path(batch)
    if prediction.scores.value.ndim == 2 and prediction.scores.value.shape[1] > 1 and items[path].numel() == watch.size:
        for origin, made in watch.clues.made_from_batch:
            is_like_labels = origin.items == {path} and not made.is_floating_point() and made.dtype != torch.bool
            if is_like_labels and not torch.equal(made.flatten().long(), items[path].flatten().to(made.device).long()):
                raise CannotFollowError("changes its labels, and gives them to no loss or metric with the scores")
    return path


def computed_labels(prediction: Prediction, size: int, is_multi_label: bool) -> Labels:
    use = prediction.use
    assert use is not None
    values = torch.atleast_1d(use.labels)
    values = values[None] if size == 1 and values.ndim == 1 and len(values) > 1 else values
    values = values[:size] if prediction.scores.views > 1 else values
    rows = use.scores.origin.rows if use.label_origin.rows is None else use.label_origin.rows
    is_flat = prediction.scores.sample_shape(size)[1:].numel() == 1
    if use.kind == "loss" and is_flat and MIXED not in use.sources and values.ndim == 2 and not is_multi_label:
        seen = on_host(values := read_once(values))
        if _are_smoothed(seen):  # climbing a smoothed loss can make a confident model more confident
            values = remember(values.argmax(dim=1), seen.argmax(dim=1))
    if len(values) != (size if rows is None else len(rows)):
        raise CannotFollowError(f"gives its loss {len(values)} labels for {size} samples")
    labels = without_ignored(values, None if use.kind == "regression" else use.ignore_index)
    if rows is None:
        return labels
    rows, labelled = rows.to(values.device), values.new_zeros(size, dtype=torch.bool)
    labelled[rows] = True if labels.labelled is None else labels.labelled
    return Labels(values.new_zeros(size, *values.shape[1:]).index_put_((rows,), labels.values), labelled)


def with_classes_of_sequences(labels: Labels, use: Use | None) -> Labels:
    """Only the loss tells one-hot rows of shape `(B, K, T)` from a single map, so a task gets their class numbers."""
    values = labels.values
    if use is None or use.function not in CLASS_LOSSES or values.ndim != 3 or not values.is_floating_point():
        return labels
    largest, classes = values.max(dim=1)
    return labels._replace(values=classes.where(largest > 0, use.ignore_index or TORCH_IGNORE_INDEX))


def _are_smoothed(values: Tensor) -> bool:
    if not are_distributions(values):
        return False
    ordered = values.float().sort(dim=1).values
    return torch.allclose(ordered[:, :-1], ordered[0, 0]) and bool(ordered[0, -1] > ordered[0, 0])


def without_ignored(values: Tensor, ignore_index: int | None) -> Labels:
    if values.ndim == 0 or values.numel() != len(values) or ignore_index is None:
        return Labels(values)
    if not values.dtype.is_signed and ignore_index < 0:  # the comparison would wrap around
        return Labels(values)
    seen = on_host(values := read_once(values))
    if not (seen_ignored := seen == ignore_index).any():
        return Labels(values)
    ignored = values == ignore_index
    values = remember(values.masked_fill(ignored, 0), seen.masked_fill(seen_ignored, 0))
    return Labels(values, remember(~ignored.flatten(), ~seen_ignored.flatten()))
