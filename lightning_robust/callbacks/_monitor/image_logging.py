"""Handing the monitor's pictures to the loggers that take images."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import Subset
from torchmetrics import Metric

from lightning_robust.callbacks._monitor.drawing import draw_examples, new_figure, rendered
from lightning_robust.callbacks._monitor.examples import Examples
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.errors import import_extra, warn
from lightning_robust.core.frameworks import is_lightning
from lightning_robust.core.random_state import forked_random_state
from lightning_robust.metrics import AccuracyCurve, AdversarialDistance

# Lightning's loggers have no method for images in common.
_WRITERS: dict[str, Callable[[Any, str, np.ndarray, int], None]] = {
    "TensorBoardLogger": lambda to, key, image, step: to.experiment.add_image(key, image, step, dataformats="HWC"),
    "WandbLogger": lambda to, key, image, step: to.log_image(key, [image], step=step),
    "MLFlowLogger": lambda to, key, image, step: to.experiment.log_image(to.run_id, image, key=key, step=step),
    "CometLogger": lambda to, key, image, step: to.experiment.log_image(image, name=key, step=step),
}


def has_curve(metric: Metric) -> bool:
    return isinstance(metric, AccuracyCurve | AdversarialDistance)


def can_log_images(trainer: Trainer) -> bool:
    """Says why if not. The first rank decides, since the others may have been given no logger."""
    with forked_random_state(()):
        import_extra("matplotlib.figure", "report")
    has_logger = trainer.strategy.broadcast(bool(_writers(trainer)))
    if not has_logger and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        warn(
            "RobustnessMonitor has log_images, but no logger takes images, so none are drawn. Give the Trainer one "
            f"of {', '.join(_WRITERS)}."
        )
    return has_logger


def log_images(trainer: Trainer, key: str, suffix: str, metric: Metric, result: Any, examples: Examples | None) -> None:
    """Every rank has to call it, since examples and distances are gathered."""
    figures = {}
    with forked_random_state(()):  # a logger may draw names for its files
        if has_curve(metric):
            figures["curve"] = new_figure()
            metric.plot(result if isinstance(metric, AccuracyCurve) else None, figures["curve"].subplots())
        found = [] if examples is None else examples.of_all_ranks(trainer.world_size)
        if not trainer.is_global_zero:
            return
        if found and examples is not None:
            figures["examples"] = draw_examples(found, examples.class_names)
        step = trainer.fit_loop.epoch_loop._batches_that_stepped  # that of the numbers, which global_step may not be
        for kind, figure in figures.items():
            image = rendered(figure)
            for write in _writers(trainer):
                write(f"{key}/{kind}{suffix}", image, step)


def class_names(trainer: Trainer, loader: Any) -> list[str]:
    """The `classes` of the data module, or else of the data set, unless that changes its labels."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    for holder in (
        getattr(trainer, "datamodule", None),
        None if getattr(dataset, "target_transform", None) else dataset,
    ):
        names = getattr(holder, "classes", None)
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return list(names)
    return []


def keeps_labels(view: BatchView, batch: Any, reader: BatchReader) -> bool:
    """Whether the step's labels are the batch's, which are those that the data has names for."""
    try:
        candidates = [reader.read(batch)[1]]
    except (TypeError, ValueError):  # the step finds them in an unusual place
        candidates = _tensors_in(batch)
    rows = view.labelled_rows()
    used = _as_classes(view.labels.values)[rows].tolist()
    return any(y.shape[:1] == view.inputs.shape[:1] and _as_classes(y)[rows].tolist() == used for y in candidates)


def _as_classes(labels: Tensor) -> Tensor:
    """One side may be one-hot, or a column."""
    columns = labels.reshape(len(labels), -1)
    return columns.float().argmax(dim=1) if columns.shape[1] > 1 else columns.flatten()


def _tensors_in(batch: Any) -> list[Tensor]:
    items = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [batch] if isinstance(batch, Tensor) else [tensor for item in items for tensor in _tensors_in(item)]


def _writers(trainer: Trainer) -> list[Callable[[str, np.ndarray, int], None]]:
    return [
        partial(write, logger)
        for logger in trainer.loggers
        for name, write in _WRITERS.items()
        if is_lightning(logger, "loggers", name)
    ]
