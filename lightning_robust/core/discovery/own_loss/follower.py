"""Following a training step to its prediction where its loss is known, and otherwise to that loss."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_reader import BatchReader, Path, item_at, with_item
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.choice.step_labels import Labels
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.own_loss.loss_model import LossModel, LossReplay, modules_in_training
from lightning_robust.core.discovery.own_loss.loss_watch import LossWatch, Makeup
from lightning_robust.core.discovery.sample_lists import cropped, lists_samples, padded
from lightning_robust.core.guard import guard_without_copies
from lightning_robust.core.lockstep import lockstep, on_any_rank
from lightning_robust.core.random_state import RandomState
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.step_task import StepTask


class _Place(NamedTuple):
    """Of the inputs in a batch."""

    path: Path
    is_list: bool


class LossFollower(StepFollower):
    """Runs the step to its end once, to see what its loss is made of.

    Args:
        prefers_prediction: Give the loss only where the step shows no prediction and task, as for a user's attack.
    """

    def __init__(self, module: nn.Module, reader: BatchReader, prefers_prediction: bool) -> None:
        super().__init__(module, "training_step", reader)
        self._runner, self._prefers_prediction = self._runners[0], prefers_prediction
        self._climbed: _Place | None = None
        self._makeup: Makeup | None = None
        self._loss_model: LossModel | None = None

    def follow(self, batch: Any, *indices: int) -> BatchView:
        if self._climbed is None:
            path = () if isinstance(batch, Tensor) else self.reader.input_path(batch)
            is_list = lists_samples(batch, path)
            place = _Place(path[:-1] if is_list else path, is_list)
            if path and not is_list and (view := self._view_of_prediction(batch, place, indices)) is not None:
                return view
            self._climbed = place
        replay = self._replay(batch, self._climbed, indices)
        self._loss_model = self._loss_model or LossModel(replay)
        self._loss_model.replay = replay
        labels = Labels(replay.inputs.new_zeros(len(replay.inputs), dtype=torch.long))
        task, name = StepTask("a loss of its own"), self._runner.name
        return BatchView(self._loss_model, replay.inputs, labels, needs_whole_batch=True, task=task, step=name)

    def with_inputs(self, batch: Any, inputs: Tensor) -> Any:
        if self._climbed is None:
            return super().with_inputs(batch, inputs)
        path, is_list = self._climbed
        return with_item(batch, path, cropped(inputs, item_at(batch, path)) if is_list else inputs)

    def _view_of_prediction(self, batch: Any, place: _Place, indices: tuple[int, ...]) -> BatchView | None:
        """`None` if it is the loss that has to be climbed."""
        makeup = partial(self._makeup_of_loss, batch, place, indices)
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

    def _makeup_of_loss(self, batch: Any, place: _Place, indices: tuple[int, ...]) -> Makeup | None:
        """`None` until a batch comes that the step does not skip."""
        inputs = item_at(batch, place.path)
        if self._makeup is None and inputs.is_floating_point() and inputs.ndim and len(inputs):
            replay = self._replay(batch, place, indices)
            with lockstep(self._module), guard_without_copies(self._module, inputs):
                self._makeup = LossWatch(replay).makeup()
                if is_sharded(self._module):  # whose ranks have to make the same passes
                    is_unknown = on_any_rank(self._makeup == "unknown")
                    self._makeup = "unknown" if is_unknown else self._makeup or "no gradient"
        return self._makeup

    def _replay(self, batch: Any, place: _Place, indices: tuple[int, ...]) -> LossReplay:
        """With copies, since the real step may change its batch in place."""
        found = item_at(batch, place.path)
        inputs = padded(found) if place.is_list else found.detach().clone()
        return LossReplay(
            self._runner,
            take_rows(with_item(batch, place.path, None), len(inputs), slice(None)),
            place.path,
            inputs,
            found if place.is_list else None,
            indices,
            modules_in_training(self._runner.module),
            RandomState({inputs.device}, self._runner.silencer.generators),
        )
