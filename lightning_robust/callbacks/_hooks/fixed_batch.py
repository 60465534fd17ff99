"""Samples from the start of a run, on which its checks are made."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.logits import Model
from lightning_robust.core.sharding import is_sharded
from lightning_robust.tasks import Classification

_SAMPLES = 256
_FEWEST_SAMPLES = 128
_BATCHES = 8
_MOST_PIXELS = 2**19


def affordable_samples(view: BatchView, wanted: int) -> int:
    """How many to keep for a check. Samples with masks are large, and each holds many predictions."""
    pixels = view.labels.values.shape[1:].numel()
    return wanted if view.is_classifier else max(min(wanted, _MOST_PIXELS // max(pixels, 1)), 1)


class FixedBatch:
    """The first samples of each of the first batches. It fills in the same steps on every rank, and is never saved."""

    def __init__(self, trainer: Trainer) -> None:
        self.loader = trainer.train_dataloader
        self._to_come = int(min(_BATCHES, max(trainer.num_training_batches, 1)))
        # Fewer in all for a short epoch, whose steps the checks would outweigh.
        self._rows, self._size = max(_SAMPLES // _BATCHES, math.ceil(_FEWEST_SAMPLES / self._to_come)), 0
        self._parts: list[tuple[Any, int]] = []
        self._latest_index = -1

    def close(self) -> None:
        """At an epoch's end, after which samples would come again."""
        if self._parts:
            self._to_come = 0

    def offer(self, batch: Any, batch_idx: int, view: BatchView) -> None:
        if not self._to_come or batch_idx == self._latest_index:  # LBFGS runs a step several times
            return
        self._to_come, self._latest_index = self._to_come - 1, batch_idx
        if self._size < _SAMPLES or is_sharded(view.model):  # whose ranks have to make the same passes
            affordable = max(affordable_samples(view, _SAMPLES) // 2, 1)
            rows = slice(None if view.needs_whole_batch else min(self._rows, affordable))
            self._parts.append((take_rows(batch, len(view.inputs), rows), batch_idx))
            self._size += view.count(rows)

    def map(
        self, count: Callable[[Model, Tensor, Tensor], Tensor], follower: StepFollower, attack: Attack
    ) -> list[Tensor]:
        """`count(model, x, y)` for parts that cover the labelled samples. `attack` holds their `InputSpace`."""
        counts: list[Tensor] = []
        joined: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for batch, batch_idx in self._parts:
            view = follower.follow(batch, batch_idx)
            rows, are_stand_ins = view.rows_to_run()
            if not view.count(rows):
                continue
            with view.samples(rows, attack) as (x, y):
                # Other tasks come from the step, and their joined batches could outgrow the device.
                is_plain = isinstance(attack.task, Classification) and not isinstance(view.model, StepModel)
                if not is_plain or is_sharded(view.model):
                    counts.append(count(view.model, x, y) * (not are_stand_ins))
                else:  # each call of an attack has a fixed cost
                    joined.setdefault((view.model, x.shape[1:], y.shape[1:]), []).append((x, y))
        for (model, *_), pairs in joined.items():
            counts.append(count(model, *map(torch.cat, zip(*pairs, strict=True))))
        return counts
