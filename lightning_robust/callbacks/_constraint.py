"""The base of the callbacks that move the weights themselves, and so have to keep batch norm in step with them."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust.callbacks._base import lightning_callbacks
from lightning_robust.callbacks._hooks.batch_norm import BatchNormStatistics, tracking_layers
from lightning_robust.callbacks._hooks.step_wrapper import join_step
from lightning_robust.callbacks._hooks.training_step import TrainingStep
from lightning_robust.callbacks._training import TrainingCallback, share_changes, training_callbacks
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.errors import is_ours
from lightning_robust.core.shadowing import put_back


class ConstraintCallback(TrainingCallback):
    """Validation, an epoch's end and averaged weights get statistics that were measured with those very weights.

    The callbacks of one Trainer share the kept batches. Those are of the present epoch only, so that a run which is
    resumed from an epoch's end needs none of them.
    """

    _statistics: BatchNormStatistics | None = None
    _keeps_batch = _average_is_measured = _wants_statistics = False

    def _constrains(self, parameter: nn.Parameter) -> bool:
        """Whether it keeps this parameter in a set. Another callback then changes it only with the next two."""
        return False

    def _absorb_change(self, parameter: nn.Parameter) -> None:
        """Keep what the set allows of a change that was just made to the parameter."""

    def _rescale(self, parameter: nn.Parameter, factor: Tensor) -> None:
        """Multiply the parameter by a number, which stays within the set."""

    def _settle_weights(self, pl_module: LightningModule) -> None:
        """Runs before each validation and at each epoch's end, and is followed by new statistics."""

    def _follow_statistics(self, pl_module: LightningModule) -> bool:
        """For a constraint that involves the statistics, which are new. Returns whether it changed weights.

        If that may depend on rounding, it has to set `_has_unshared_changes`, so that the first rank's answer counts.
        """
        return False

    def _constrain_average(self, pl_module: LightningModule) -> None:
        """Runs at the end of training, once averaged weights are in the module."""

    def _latent_weights(self) -> dict[str, Tensor]:
        """Tensors from which it computes the module's weights, and which a rollback has to put back with those."""
        return {}

    def _note_rollback(self) -> None:
        """The module has the weights of an earlier step again, which may not have been settled."""
        self._note_change()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if tracking_layers(pl_module):
            self._refuse_iterator_step(pl_module, "training_step")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        shared = (callback._statistics for callback in constraints_of(trainer) if callback._statistics is not None)
        self._statistics = next(shared, None) or BatchNormStatistics()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._statistics is not None:
            self._statistics.forget_batches()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._keeps_batch = self._is_first(trainer) and any(layer.training for layer in tracking_layers(pl_module))
        if self._keeps_batch:
            join_step(pl_module, batch_idx, self)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._statistics is not None:
            self._statistics.end_step()
        self._finish_step(pl_module)  # for changes in a batch without a real step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle_all(pl_module)
        self._average_is_measured = False

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The first hook that is sure to come after averaged weights were swapped in."""
        if (
            self._is_first(trainer)
            and lightning_callbacks(trainer, "WeightAveraging")
            and not self._average_is_measured
        ):
            self._average_is_measured = True
            self._measure(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._settle_all(pl_module)  # for a run that stops within an epoch

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """The checkpoint refers to the average's own buffers, so it gets their new values in any order of hooks."""
        for averager in lightning_callbacks(trainer, "WeightAveraging") if self._is_first(trainer) else ():
            averager.on_validation_epoch_start(trainer, pl_module)  # swaps the average in
            try:
                self._measure(pl_module)
            finally:
                averager.on_validation_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not lightning_callbacks(trainer, "WeightAveraging", "StochasticWeightAveraging"):
            super().on_train_end(trainer, pl_module)
        elif self._is_first(trainer):
            previous = vars(pl_module).get("on_train_end")

            def on_train_end() -> None:  # only the module's hook is sure to come after those of all callbacks
                put_back(pl_module, "on_train_end", previous)
                self._finish_average(pl_module)
                pl_module.on_train_end()

            vars(pl_module)["on_train_end"] = on_train_end

    def _make_follower(self, pl_module: LightningModule) -> StepFollower | None:
        """Only a user's subclass can have hooks that read samples."""
        return None if is_ours(type(self)) else super()._make_follower(pl_module)

    def _see_batch(self, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._keeps_batch and self._statistics is not None:
            self._statistics.begin_step(pl_module, batch, batch_idx)

    def _see_loss(self, step: TrainingStep, loss: Tensor) -> None:
        super()._see_loss(step, loss)
        if self._keeps_batch and self._statistics is not None:
            self._statistics.see_loss()

    def _on_real_step(self, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._note_change()
        super()._on_real_step(pl_module, optimizer)

    def _finish_step(self, pl_module: LightningModule) -> None:
        super()._finish_step(pl_module)
        if self._wants_statistics:
            self._wants_statistics = False
            self._renew_statistics(pl_module)

    def _note_change(self) -> None:
        if self._statistics is not None:
            self._statistics.are_stale = True

    def _renew_statistics(self, pl_module: LightningModule) -> None:
        share_changes(pl_module)  # first, so that all ranks measure with the same weights
        if self._statistics is None or not self._statistics.are_stale:
            return
        self._statistics.are_stale = False
        # A change to one batch norm's weight moves the statistics of the next, so each round settles one more.
        for _ in tracking_layers(pl_module):
            self._measure(pl_module)
            changes = [callback._follow_statistics(pl_module) for callback in constraints_of(pl_module.trainer)]
            share_changes(pl_module, goes_on := torch.tensor(any(changes), device="cpu"))
            if not goes_on:
                break

    def _measure(self, pl_module: LightningModule) -> None:
        if self._statistics is not None:
            self._statistics.measure(pl_module)

    def _settle_all(self, pl_module: LightningModule) -> None:
        for callback in constraints_of(pl_module.trainer):
            callback._settle_weights(pl_module)
        self._renew_statistics(pl_module)

    def _finish_average(self, pl_module: LightningModule) -> None:
        callbacks = constraints_of(pl_module.trainer)
        for callback in callbacks:
            callback._constrain_average(pl_module)
        self._note_change()
        self._renew_statistics(pl_module)
        for callback in callbacks:
            callback._detach(pl_module)

    def _is_first(self, trainer: Trainer) -> bool:
        """Whether this one does what the Trainer's constraints need only once in a run of `fit`."""
        return self._statistics is not None and constraints_of(trainer)[0] is self

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        self._statistics, self._wants_statistics = None, False


def constraints_of(trainer: Trainer) -> list[ConstraintCallback]:
    return [callback for callback in training_callbacks(trainer) if isinstance(callback, ConstraintCallback)]


def settle_constraints(pl_module: LightningModule) -> None:
    """For a callback that needs the weights which they leave for a validation, and may come before them."""
    for constraint in constraints_of(pl_module.trainer)[:1]:
        constraint._settle_all(pl_module)
