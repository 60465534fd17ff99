"""Fast adversarial training with N-FGSM (de Jorge et al., 2022), and its watch for catastrophic overfitting."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_robust.attacks.internal import (
    COMPARISON_SHAPE,
    Accuracies,
    Losses,
    NoisyFGSM,
    OverfittingRule,
    compare_attacks,
    read_comparison,
)
from lightning_robust.callbacks._adversarial_training import AdversarialTraining
from lightning_robust.callbacks._constraint import settle_constraints
from lightning_robust.callbacks._hooks.fixed_batch import FixedBatch
from lightning_robust.callbacks._hooks.saved_files import is_about_to_save
from lightning_robust.callbacks._hooks.step_wrapper import restore_step
from lightning_robust.callbacks._hooks.training_step import TrainingStep, seeded
from lightning_robust.callbacks._rollback import Rollback
from lightning_robust.core.collectives import summed_over_ranks
from lightning_robust.core.discovery.own_loss.loss_model import NoLossError
from lightning_robust.core.errors import check_choice, check_count, warn
from lightning_robust.core.logits import Model
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Task
from lightning_robust.tasks.internal import checked_task

_ADVICE = "Lower eps or the learning rate, raise noise=, or use AdversarialTraining(PGD(eps, steps=10))."


class FastAdversarialTraining(AdversarialTraining):
    """Adversarial training with one gradient step from a noisy start, which stops if the model overfits to that step.

    It watches the accuracy on samples, pixels or labels. In a task that has none, such as regression, it compares
    losses, and only warns.

    Args:
        eps: The linf radius to become robust in, in pixel units, and the step's length. Each feature may have its own.
        noise: The size of the uniform noise, as a multiple of `eps`. At 0 this is plain FGSM training.
        on_collapse: What catastrophic overfitting leads to. `"stop"` ends the run with the last sound weights, and
            `"warn"` lets it go on.
        check_every_n_steps: The most optimiser steps between two checks. There is also one at each epoch's end, and
            before each validation and each save of a `ModelCheckpoint`.
        warmup_epochs: eps rises linearly, batch by batch, to its full value over this many epochs.
        warmup_steps: The same over this many optimiser steps, for data of unknown length.
        space: The input bounds, mask and normalisation. By default, pixels in [0, 1].
        seed: For the noise.
        task: What the step attacks. By default the task of the module's step, or else the loss that it returns.
        model: The dotted path of the network, if it is not the one whose scores the step uses.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.

    Attributes:
        collapsed_at: The number of optimiser steps after which this call of `fit` found a collapse, or `None`.
    """

    name = "fast"

    def __init__(
        self,
        eps: Values,
        *,
        noise: float = 2.0,
        on_collapse: Literal["stop", "warn"] = "stop",
        check_every_n_steps: int = 100,
        warmup_epochs: float = 0.0,
        warmup_steps: int = 0,
        space: InputSpace | None = None,
        seed: int = 0,
        task: Task | None = None,
        model: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        attack = NoisyFGSM(eps, noise, space, seed)
        super().__init__(
            attack if task is None else attack._replace(task=checked_task(task)),
            warmup_epochs=warmup_epochs,
            warmup_steps=warmup_steps,
            model=model,
            input_key=input_key,
            target_key=target_key,
        )
        self.eps, self.noise = attack.eps, attack.noise
        self.on_collapse = check_choice("on_collapse", on_collapse, ("stop", "warn"))
        self.check_every_n_steps = check_count("check_every_n_steps", check_every_n_steps)
        self.collapsed_at: int | None = None
        self._fixed_batch: FixedBatch | None = None
        self._latest: Accuracies | None = None
        self._eps_now = self.eps
        self._rule: OverfittingRule | None = None
        self._rollback, self._checked_at = Rollback(), 0
        self._watches_losses = False

    def state_dict(self) -> dict[str, Any]:
        rule, sound = self._rule and asdict(self._rule), self._rollback.state_dict(self.optimizer_steps)
        return super().state_dict() | {"rule": rule, "checked_at": self._checked_at, "sound": sound}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._rule = state_dict["rule"] and OverfittingRule(**state_dict["rule"])
        self._checked_at = state_dict["checked_at"]
        self._rollback.load_state_dict(state_dict["sound"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._acts_in(stage) and trainer.global_step == 0:  # a checkpoint's state is loaded after this
            self._rule, self._rollback, self._checked_at = None, Rollback(), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._fixed_batch, self._latest, self.collapsed_at = FixedBatch(trainer), None, None
        self._watches_losses = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fixed_batch is not None and self._fixed_batch.loader is not trainer.train_dataloader:
            self._fixed_batch = FixedBatch(trainer)  # the step may no longer take the old loader's batches

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        may_go_back = self.on_collapse == "stop" and not self._watches_losses
        if may_go_back and self._rollback.weights is None:  # now that all callbacks have started
            self._rollback.keep(pl_module, self.optimizer_steps)

    def _begin_step(self, pl_module: LightningModule, batch: Any, batch_idx: int) -> TrainingStep:
        """Unlike `change_batch`, this also runs on a rank whose batch has no labels."""
        step = super()._begin_step(pl_module, batch, batch_idx)
        self._eps_now = self.eps * self._strength(pl_module.trainer, batch_idx)
        if self._fixed_batch is not None:
            self._fixed_batch.offer(batch, batch_idx, step._view)
        return step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if not self._is_watching:
            self._start_watch(self._measure(trainer, pl_module))
        is_overdue = self.optimizer_steps - self._checked_at >= self.check_every_n_steps
        if is_overdue or is_about_to_save(trainer):
            self._check(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Averaged weights are swapped in only after this."""
        if self._fixed_batch is not None:
            with torch.inference_mode(False):
                settle_constraints(pl_module)
                self._check(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning calls it also when a run ends within an epoch, and before `ModelCheckpoint`'s."""
        restore_step(pl_module)
        settle_constraints(pl_module)
        self._check(trainer, pl_module)
        super().on_train_epoch_end(trainer, pl_module)
        if self._fixed_batch is not None:
            self._fixed_batch.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._rollback.end_run(trainer, saves=True)
        if self.collapsed_at is None and self._latest is not None and self._latest.is_hollow:
            warn(f"The final model withstands only a one-step attack: {_described(self._latest)}. {_ADVICE}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._rollback.end_run(trainer, saves=False)

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        self._fixed_batch = None

    @property
    def _is_watching(self) -> bool:
        return self._rule is not None or self._watches_losses

    def _start_watch(self, first: Accuracies | Losses | None) -> None:
        if isinstance(first, Accuracies):
            self._rule = OverfittingRule.starting_from(first, self._eps_now)
        elif first is not None:
            self._watches_losses, self._rollback = True, Rollback()
            rank_zero_info(
                "FastAdversarialTraining compares the losses after one step and several, since this task has no "
                "accuracy. It warns of catastrophic overfitting, and does not stop."
            )

    def _check(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_watching or self._checked_at == self.optimizer_steps:
            return
        self._checked_at = self.optimizer_steps
        if isinstance(now := self._measure(trainer, pl_module), Losses):
            self._judge_losses(trainer, now)
        elif now is not None and self._rule is not None:
            self._judge_accuracies(trainer, pl_module, now, self._rule)

    def _judge_losses(self, trainer: Trainer, now: Losses) -> None:
        """A loss has no scale on which to call earlier weights sound, so there is no going back."""
        self._report(trainer, clean_loss=now.clean, one_step_loss=now.one_step, multi_step_loss=now.multi_step)
        if now.is_hollow and self.collapsed_at is None:
            self.collapsed_at = self.optimizer_steps
            warn(
                f"Catastrophic overfitting at step {self.collapsed_at}: on {now.samples} training samples the loss is "
                f"{now.clean:.3g}, {now.one_step:.3g} under FGSM and {now.multi_step:.3g} under PGD. Training goes on. "
                f"{_ADVICE}"
            )

    def _judge_accuracies(
        self, trainer: Trainer, pl_module: LightningModule, now: Accuracies, rule: OverfittingRule
    ) -> None:
        self._latest = now
        self._report(trainer, one_step_accuracy=now.one_step, multi_step_accuracy=now.multi_step, gap=now.gap)
        verdict = rule.judge(now, self._eps_now)
        if self.on_collapse == "stop" and verdict == "sound":
            self._rollback.keep(pl_module, self.optimizer_steps)
        elif self.on_collapse == "stop":
            self._rollback.distrust_later_files(trainer)
        if verdict == "collapsed" and self.collapsed_at is None:
            self._act_on_collapse(trainer, pl_module, now, rule.best)

    def _act_on_collapse(self, trainer: Trainer, pl_module: LightningModule, now: Accuracies, best: float) -> None:
        self.collapsed_at, outcome = self.optimizer_steps, "Training goes on."
        if self.on_collapse == "stop":
            outcome = f"Training stops, and goes back to the weights of step {self._rollback.step}."
            self._rollback.go_back_and_stop(trainer, pl_module, self.optimizer_steps)
        warn(
            f"Catastrophic overfitting at step {self.collapsed_at}: {_described(now)}, where the best under PGD was "
            f"{best:.0%}. {outcome} {_ADVICE}"
        )

    def _measure(self, trainer: Trainer, pl_module: LightningModule) -> Accuracies | Losses | None:
        """The same on every rank."""
        if self._follower is None or self._fixed_batch is None:  # no step has run in this epoch
            return None

        def compare(model: Model, x: Tensor, y: Tensor) -> Tensor:
            with suppress(NoLossError):
                return compare_attacks(model, x, y, self._eps_now, self.attack.space, self.attack.task)
            return x.new_zeros(COMPARISON_SHAPE)

        with seeded(self._measure, pl_module), trainer.precision_plugin.forward_context():
            parts = self._fixed_batch.map(compare, self._follower, self.attack)
        sums = sum((part.cpu() for part in parts), torch.zeros(COMPARISON_SHAPE, dtype=torch.float32, device="cpu"))
        return read_comparison(summed_over_ranks([sums])[0] if trainer.world_size > 1 else sums)

    def _report(self, trainer: Trainer, **values: float) -> None:
        """`log` would drop the checks that fall between two of the Trainer's logging steps."""
        metrics = {self._log_key(name): value for name, value in values.items()}
        trainer.callback_metrics.update({key: torch.tensor(value, device="cpu") for key, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))


def _described(now: Accuracies) -> str:
    accuracies = f"{now.one_step:.0%} under FGSM and {now.multi_step:.0%} under PGD"
    return f"on {now.samples} training samples the accuracy is {accuracies}"
