"""Fast adversarial training with N-FGSM (de Jorge et al., 2022), and its watch for catastrophic overfitting."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust.attacks.internal import Accuracies, NoisyFGSM, OverfittingRule, count_survivors
from lightning_robust.callbacks._adversarial_training import AdversarialTraining
from lightning_robust.callbacks._constraint import constraints_of
from lightning_robust.callbacks._hooks import rollback
from lightning_robust.callbacks._hooks.fixed_batch import FixedBatch
from lightning_robust.callbacks._hooks.training_step import TrainingStep, seeded
from lightning_robust.core.collectives import summed_over_ranks
from lightning_robust.core.errors import check_choice, check_count, warn
from lightning_robust.core.threat.space import InputSpace

_ADVICE = "Lower eps or the learning rate, raise noise=, or use AdversarialTraining(PGD(eps, steps=10))."


class FastAdversarialTraining(AdversarialTraining):
    """Adversarial training with one gradient step from a noisy start, which stops if the model overfits to that step.

    Args:
        eps: The linf radius to become robust in, in pixel units. It is also the length of the step.
        noise: The size of the uniform noise, as a multiple of `eps`. At 0 this is plain FGSM training.
        on_collapse: What catastrophic overfitting leads to. `"stop"` ends the run with the last sound weights, and
            `"warn"` lets it go on.
        check_every_n_steps: The most optimiser steps between two checks. There is also one at each epoch's end, and
            before each validation and each save of a `ModelCheckpoint`.
        warmup_epochs: eps rises linearly, batch by batch, to its full value over this many epochs.
        warmup_steps: The same over this many optimiser steps, for data of unknown length.
        space: The input bounds and normalisation. By default, pixels in [0, 1].
        seed: For the noise.
        model: The dotted path of the classifier, if it is not the one whose scores the step uses.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.

    Attributes:
        collapsed_at: The number of optimiser steps after which this call of `fit` found a collapse, or `None`.
    """

    name = "fast"

    def __init__(
        self,
        eps: float,
        *,
        noise: float = 2.0,
        on_collapse: Literal["stop", "warn"] = "stop",
        check_every_n_steps: int = 100,
        warmup_epochs: float = 0.0,
        warmup_steps: int = 0,
        space: InputSpace | None = None,
        seed: int = 0,
        model: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        attack = NoisyFGSM(eps, noise, space, seed)
        super().__init__(
            attack,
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
        self._undo_stop: Callable[[], None] | None = None
        self._eps_now = self.eps
        self._forget_checks()

    def _forget_checks(self) -> None:
        self._rule, self._checked_at, self._sound_at = OverfittingRule(), 0, 0
        self._sound_weights: dict[str, Tensor] | None = None

    def state_dict(self) -> dict[str, Any]:
        are_the_modules = self._sound_at == self.optimizer_steps  # the usual case, which needs no second copy
        return super().state_dict() | {
            "rule": asdict(self._rule),
            "checked_at": self._checked_at,
            "sound_at": self._sound_at,
            "sound_weights": None if are_the_modules else self._sound_weights,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._rule, self._checked_at = OverfittingRule(**state_dict["rule"]), state_dict["checked_at"]
        self._sound_at, self._sound_weights = state_dict["sound_at"], state_dict["sound_weights"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._acts_in(stage) and trainer.global_step == 0:  # a checkpoint's state is loaded after this
            self._forget_checks()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._fixed_batch, self._latest, self.collapsed_at = FixedBatch(trainer.num_training_batches), None, None
        if self._sound_weights is None:
            self._keep_weights(pl_module)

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
        is_first = not self._checked_at and self._fixed_batch is not None and self._fixed_batch.is_full
        is_overdue = self.optimizer_steps - self._checked_at >= self.check_every_n_steps
        if is_first or is_overdue or rollback.is_about_to_save(trainer):
            self._check(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Averaged weights are swapped in only after this."""
        if self._fixed_batch is not None:
            with torch.inference_mode(False):
                _settle_constraints(trainer, pl_module)
                self._check(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning calls it also when a run ends within an epoch, and before `ModelCheckpoint`'s."""
        super().on_train_epoch_end(trainer, pl_module)
        _settle_constraints(trainer, pl_module)
        self._check(trainer, pl_module)
        if self._fixed_batch is not None:
            self._fixed_batch.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_stopped, latest = self._undo_stop is not None, self._latest
        super().on_train_end(trainer, pl_module)
        if has_stopped:
            rollback.save_as_latest(trainer)
        elif self.collapsed_at is None and latest is not None and latest.is_hollow:
            warn(f"Training has ended with a model that withstands only one step: {_described(latest)}. {_ADVICE}")

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        if self._undo_stop is not None:
            self._undo_stop()
        self._fixed_batch = self._undo_stop = None

    def _check(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._checked_at == self.optimizer_steps:
            return
        self._checked_at = self.optimizer_steps
        if (now := self._measure(trainer, pl_module)) is None:
            return
        self._latest = now
        self._report(trainer, one_step_accuracy=now.one_step, multi_step_accuracy=now.multi_step, gap=now.gap)
        verdict = self._rule.judge(now, is_comparable=self._eps_now == self.eps)
        if verdict == "sound":
            self._keep_weights(pl_module)
        elif verdict == "collapsed" and self.collapsed_at is None:
            self.collapsed_at = self.optimizer_steps
            outcome = "Training goes on." if self.on_collapse == "warn" else self._stop(trainer, pl_module)
            warn(f"Catastrophic overfitting after {self.collapsed_at} steps: {_described(now)}. {outcome} {_ADVICE}")

    def _measure(self, trainer: Trainer, pl_module: LightningModule) -> Accuracies | None:
        """The same on every rank. A follower of its own leaves that of the training steps as it is."""
        follower = self._make_follower(pl_module)
        assert self._fixed_batch is not None and follower is not None
        count = partial(count_survivors, eps=self._eps_now, space=self.attack.space)
        with seeded(self._measure, pl_module), trainer.precision_plugin.forward_context():
            parts = self._fixed_batch.map(count, follower, self.attack)
        counts = sum((part.cpu() for part in parts), torch.zeros(3, dtype=torch.long, device="cpu"))
        samples, one_step, multi_step = (summed_over_ranks([counts])[0] if trainer.world_size > 1 else counts).tolist()
        return Accuracies(samples, one_step / samples, multi_step / samples) if samples else None

    def _report(self, trainer: Trainer, **values: float) -> None:
        """`log` would drop the checks that fall between two of the Trainer's logging steps."""
        metrics = {self._log_key(name): value for name, value in values.items()}
        trainer.callback_metrics.update({key: torch.tensor(value, device="cpu") for key, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))

    def _keep_weights(self, pl_module: LightningModule) -> None:
        self._sound_at = self.optimizer_steps
        self._sound_weights = rollback.copy_weights(pl_module) if self.on_collapse == "stop" else None

    def _stop(self, trainer: Trainer, pl_module: LightningModule) -> str:
        """Returns what it did, in words."""
        assert self._sound_weights is not None
        rollback.put_weights_back(trainer, pl_module, self._sound_weights)
        for constraint in constraints_of(trainer):
            constraint._absorb_changes()
            constraint._note_change()
        _settle_constraints(trainer, pl_module)
        self._undo_stop = rollback.stop_now(trainer)
        sound_at, self._sound_at = self._sound_at, self.optimizer_steps
        return (
            f"Training stops, with the weights from after {sound_at} steps. The best accuracy under PGD was "
            f"{self._rule.best:.0%}."
        )


def _settle_constraints(trainer: Trainer, pl_module: LightningModule) -> None:
    """They may come later in the Trainer's list, and a check has to see the weights that they leave."""
    for constraint in constraints_of(trainer)[:1]:
        constraint._settle_all(pl_module)


def _described(now: Accuracies) -> str:
    return f"of {now.samples} training samples, {now.one_step:.0%} withstand FGSM and {now.multi_step:.0%} PGD"
