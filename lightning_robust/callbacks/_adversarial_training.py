"""Adversarial training (Madry et al., 2018)."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import (
    AttackFunction,
    names_its_task,
    needs_classes,
    speculate_on,
    takes_gradient_transforms,
    untargeted_attack,
)
from lightning_robust.callbacks._hooks.collapse import CollapseCheck
from lightning_robust.callbacks._hooks.training_step import TrainingStep
from lightning_robust.callbacks._training import TrainingCallback
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.own_loss.follower import LossFollower
from lightning_robust.core.discovery.own_loss.loss_model import NoLossError
from lightning_robust.core.errors import check_count, check_number, is_ours
from lightning_robust.core.speculation import Speculation
from lightning_robust.core.threat.per_feature import largest


class AdversarialTraining(TrainingCallback):
    """Gives the module's own `training_step` adversarial inputs in place of the clean ones.

    The attack takes its task from the step. If the step's loss is none that the library knows, as a detector's or a
    sum of several, the attack climbs the loss that the step returns.

    Args:
        attack: An untargeted attack, or a function `(model, x, y) -> inputs`. It runs without early stopping.
        warmup_epochs: eps rises linearly, batch by batch, to its full value over this many epochs.
        warmup_steps: The same over this many optimiser steps, for data of unknown length.
        clean_share: The share of each batch, counted from its first sample, that stays clean.
        model: The dotted path of the classifier, if it is not the one whose scores the step uses.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    name = "adversarial"

    def __init__(
        self,
        attack: Attack | AttackFunction,
        *,
        warmup_epochs: float = 0.0,
        warmup_steps: int = 0,
        clean_share: float = 0.0,
        model: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(model=model, input_key=input_key, target_key=target_key)
        self.attack = untargeted_attack(attack, type(self).__name__)
        self.warmup_epochs = check_number("warmup_epochs", warmup_epochs)
        self.warmup_steps = check_count("warmup_steps", warmup_steps, at_least=0)
        self.clean_share = check_number("clean_share", clean_share, at_most=1)
        if warmup_epochs and warmup_steps:
            raise ValueError("Give warmup_epochs or warmup_steps, not both.")
        if warmup_epochs or warmup_steps:
            self.attack.for_training(0, 0, strength=0.5)  # fails now if the attack has no eps to scale
        self._collapse, self._speculation = CollapseCheck(), Speculation()

    @property
    def _reads_samples(self) -> bool:  # type: ignore[override]
        """A user's subclass may read `step.x`. Otherwise that copy would only add to the step's memory."""
        return not is_ours(type(self))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.warmup_epochs and math.isinf(trainer.num_training_batches):
            raise ValueError("warmup_epochs needs training data of known length. Use warmup_steps instead.")

    def change_batch(self, step: TrainingStep) -> Any:
        view, pl_module, batch_idx = step._view, step.pl_module, step.batch_idx
        view.require(classes=needs_classes(self.attack), user=type(self.attack).__name__)
        attack = self.attack.for_training(
            pl_module.current_epoch, batch_idx, strength=self._strength(pl_module.trainer, batch_idx)
        )
        # Rounding the running total keeps the share right on average, even with one sample in a batch.
        per_batch = self.clean_share * len(view.inputs)
        clean = round(per_batch * (batch_idx + 1)) - round(per_batch * batch_idx)
        rows, are_stand_ins = view.rows_to_run(start=clean)
        with view.samples(rows, attack) as (x, y):
            try:
                adversarial = speculate_on(attack, lambda: attack(view.model, x, y), view.model, x, self._speculation)
            except NoLossError:
                return None
            self._collapse.keep(step.batch, batch_idx, view, attack.task)
        if (eps := getattr(attack, "eps", None)) is not None:
            self._log(pl_module, eps=largest(eps))
        assert self._follower is not None
        return self._follower.with_inputs(step.batch, view.inputs_with(rows, x if are_stand_ins else adversarial))

    def _make_follower(self, pl_module: LightningModule) -> StepFollower | None:
        """Whoever names a task, a model or the labels wants that prediction attacked. Our own modules classify."""
        is_named = self._model_path is not None or self._reader.target_key is not None
        is_named |= is_ours(type(pl_module).training_step)
        if is_named or names_its_task(self.attack) or needs_classes(self.attack):
            return super()._make_follower(pl_module)
        return LossFollower(pl_module, self._reader, prefers_prediction=not takes_gradient_transforms(self.attack))

    def _see_loss(self, step: TrainingStep, loss: Tensor) -> None:
        super()._see_loss(step, loss)
        self._log(step.pl_module, loss=loss.mean())

    def _strength(self, trainer: Trainer, batch_idx: int) -> float:
        if self.warmup_steps:
            return min(1.0, (self.optimizer_steps + 1) / self.warmup_steps)
        if self.warmup_epochs:
            epochs_done = trainer.current_epoch + (batch_idx + 1) / trainer.num_training_batches
            return min(1.0, epochs_done / self.warmup_epochs)
        return 1.0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        follower = self._follower
        super().on_train_epoch_end(trainer, pl_module)
        with trainer.precision_plugin.forward_context():
            share = None if follower is None else self._collapse.run(follower, self.attack)
        if share is not None:
            value = torch.tensor(share, device=trainer.strategy.root_device)  # an offloaded module's may be the CPU
            pl_module.log(self._log_key("top_class_share"), value, sync_dist=True)
