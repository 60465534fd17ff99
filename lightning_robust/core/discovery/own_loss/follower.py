"""Following a training step to its prediction where its loss is known, and otherwise to that loss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.discovery.batch_inputs import BatchInputs
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_reader import BatchReader, Path, item_at, with_item
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.choice.step_labels import Labels
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.own_loss.loss_model import LossModel, LossReplay, modules_in_training
from lightning_robust.core.discovery.own_loss.loss_watch import LossWatch, Makeup
from lightning_robust.core.guard import guard_without_copies
from lightning_robust.core.lockstep import lockstep, on_any_rank
from lightning_robust.core.random_state import RandomState
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.step_task import StepTask


class LossFollower(StepFollower):
    """Runs the step to its end once, to see what its loss is made of.

    Args:
        prefers_prediction: Give the loss only where the step shows no prediction and task, as for a user's attack.
    """

    def __init__(self, module: nn.Module, reader: BatchReader, prefers_prediction: bool) -> None:
        super().__init__(module, "training_step", reader)
        self._runner, self._prefers_prediction = self._runners[0], prefers_prediction
        self._climbed: Path | None = None
        """Where the inputs are, once it is clear that the loss is climbed."""
        self._makeup: Makeup | None = None
        self._loss_model: LossModel | None = None

    def follow(self, batch: Any, *indices: int) -> BatchView:
        if self._climbed is None:
            found = BatchInputs.of(batch, self.reader)
            if found.path and not found.is_list and (view := self._view_of_prediction(batch, indices)) is not None:
                return view
            self._climbed = found.path
        replay = self._replay(batch, self._climbed, indices)
        self._loss_model = self._loss_model or LossModel(replay)
        self._loss_model.replay = replay
        labels = Labels(replay.inputs.new_zeros(len(replay.inputs), dtype=torch.long))
        task, name = StepTask("a loss of its own"), self._runner.name
        return BatchView(self._loss_model, replay.inputs, labels, needs_whole_batch=True, task=task, step=name)

    def with_inputs(self, batch: Any, inputs: Tensor) -> Any:
        if self._climbed is None:
            return super().with_inputs(batch, inputs)
        return BatchInputs(self._climbed, item_at(batch, self._climbed)).replaced(batch, inputs)

    def _view_of_prediction(self, batch: Any, indices: tuple[int, ...]) -> BatchView | None:
        """`None` if it is the loss that has to be climbed."""
        makeup = partial(self._makeup_of_loss, batch, indices)
        if not self._prefers_prediction and makeup() == "unknown":
            return None
        try:
            view = super().follow(batch, *indices)
        except (TypeError, ValueError):
            if makeup() in ("known", "unknown"):
                return None
            raise
        is_in_doubt = view.no_prediction is not None or (view.task is not None and view.task.doubt is not None)
        return None if is_in_doubt and makeup() in ("known", "unknown") else view

    def _makeup_of_loss(self, batch: Any, indices: tuple[int, ...]) -> Makeup | None:
        """`None` until a batch comes that the step does not skip."""
        inputs = self.reader.inputs(batch)
        if self._makeup is None and inputs.is_floating_point() and inputs.ndim and len(inputs):
            replay = self._replay(batch, self.reader.input_path(batch), indices)
            with lockstep(self._module), guard_without_copies(self._module, inputs):
                self._makeup = LossWatch(replay).makeup()
                if is_sharded(self._module):  # whose ranks have to make the same passes
                    is_unknown = on_any_rank(self._makeup == "unknown")
                    self._makeup = "unknown" if is_unknown else self._makeup or "no gradient"
        return self._makeup

    def _replay(self, batch: Any, path: Path, indices: tuple[int, ...]) -> LossReplay:
        """With copies, since the real step may change its batch in place."""
        found = BatchInputs(path, item_at(batch, path))
        inputs = found.stacked().detach().clone()
        return LossReplay(
            self._runner,
            take_rows(with_item(batch, path, None), len(inputs), slice(None)),
            found,
            inputs,
            indices,
            modules_in_training(self._runner.module),
            RandomState({inputs.device}, self._runner.silencer.generators),
        )
