"""The base of the callbacks that add a term made of an ensemble's members and the clean batch."""

from collections.abc import Callable

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import check_inputs, speculate_on
from lightning_robust.callbacks._hooks.training_step import TrainingStep
from lightning_robust.callbacks._training import TrainingCallback, training_callbacks
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.members import find_members
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.ensemble import Ensemble
from lightning_robust.core.errors import check_count, check_number, warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.host_copies import read_once
from lightning_robust.core.labels import read_labels
from lightning_robust.core.logits import class_logits
from lightning_robust.core.probe.output_kind import OutputForm
from lightning_robust.core.rows import first_rows
from lightning_robust.core.speculation import Speculation
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.ensembles.internal import check_twice_differentiable, stack_logits
from lightning_robust.tasks.internal import task_for

Term = Callable[[], tuple[Tensor, dict[str, Tensor]]]
"""Gives what is added to the loss, and parts of it to log."""


class EnsembleCallback(TrainingCallback):
    """A subclass overrides `_plan_term`."""

    attack: Attack | None = None
    _needs_classes = True
    _needs_second_derivative = False
    _advice_for_one_member = ""

    def __init__(
        self,
        task_weight: float,
        start_epoch: int,
        members: str | None,
        input_key: str | int | None,
        target_key: str | int | None,
    ) -> None:
        super().__init__(input_key=input_key, target_key=target_key)
        self.task_weight = check_number("task_weight", task_weight)
        self.start_epoch = check_count("start_epoch", start_epoch, at_least=0)
        self._members_path = members
        self._model: nn.Module | None = None
        self._members: list[nn.Module] = []
        self._form: OutputForm = "classes"
        self._speculation = Speculation()

    def _plan_term(self, pl_module: LightningModule, batch_idx: int, x: Tensor, y: Tensor) -> Term:
        """Runs before the module's step, which is the place for attacks. The term runs after it."""
        raise NotImplementedError

    def _inspect_members(self, example: Tensor) -> None:
        """Runs at the first batch, even before `start_epoch`, so that wrong settings fail early."""

    def _output_form(self, view: BatchView) -> OutputForm:
        """What the members give. Where the task is in doubt, that is scores of any shape."""
        if view.task is None:
            return "classes"
        return "maps" if view.task.doubt is not None else task_for(view.task)._output_form

    def _check_first_batch(self, view: BatchView, x: Tensor, y: Tensor) -> None:
        """Before the module's own loss fails on it, with a message that says less."""
        if x.is_floating_point():
            InputSpace(bounds=None).check(x)
        if self.attack is not None:
            check_inputs(self.attack, x)
        if self._form != "classes":
            return
        with first_rows(x) as example, evaluation_guard(self._members[0], example) as (probe,), torch.no_grad():
            read_labels(y, len(x), class_logits(self._members[0](probe), len(probe)).shape[1])

    def _logits(self, x: Tensor | list[Tensor]) -> Tensor:
        """On one batch, or on one for each member."""
        batches = [x] * len(self._members) if isinstance(x, Tensor) else x
        outputs = [member(batch) for member, batch in zip(self._members, batches, strict=True)]
        return stack_logits(outputs, len(batches[0]))

    def _attack_each(self, attack: Attack, epoch: int, batch_idx: int, x: Tensor, y: Tensor) -> list[Tensor]:
        def run() -> list[Tensor]:
            return [attack.for_training(epoch, batch_idx, member=i)(net, x, y) for i, net in enumerate(self._members)]

        return speculate_on(attack, run, nn.ModuleList(self._members), x, self._speculation)

    def _attack_together(self, attack: Attack, epoch: int, batch_idx: int, x: Tensor, y: Tensor) -> Tensor:
        attack, ensemble = attack.for_training(epoch, batch_idx), Ensemble(self._members, "probabilities")
        return speculate_on(attack, lambda: attack(ensemble, x, y), ensemble, x, self._speculation)

    def _step_seed(self, seed: int, pl_module: LightningModule, batch_idx: int) -> int:
        return derive_seed(seed, pl_module.current_epoch, batch_idx, pl_module.global_rank)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not self._acts_in(stage):
            return
        name = type(self).__name__
        self._warn_if_never_started(trainer, self.start_epoch)
        for other in training_callbacks(trainer):
            if other._overrides("change_batch") and self.task_weight == 0 and not self.start_epoch:
                raise ValueError(
                    f"{name}(task_weight=0) drops the module's own loss, so {type(other).__name__} would have no "
                    "effect. Remove it, or set task_weight above 0."
                )

    def prepare_step(self, step: TrainingStep) -> Term | None:
        view, pl_module = step._view, step.pl_module
        view.require(classes=self._needs_classes, prediction=False, user=type(self).__name__)
        self._find_members(pl_module, view, step.x, step.y)
        if not self._needs_loss(pl_module):
            return None
        step._task_weight = self.task_weight
        reads_labels = self._form == "classes" and (self._needs_classes or self.attack is not None)
        return self._plan_term(pl_module, step.batch_idx, step.x, read_once(step.y) if reads_labels else step.y)

    def loss_term(self, step: TrainingStep) -> Tensor | None:
        if step.prepared is None:
            return None
        loss, parts = step.prepared()
        self._log(step.pl_module, **parts)
        return loss

    def _see_loss(self, step: TrainingStep, loss: Tensor) -> None:
        super()._see_loss(step, loss)
        if step.prepared is not None:
            self._log(step.pl_module, task_loss=loss.mean())

    def _needs_loss(self, pl_module: LightningModule) -> bool:
        return pl_module.current_epoch >= self.start_epoch

    def _make_follower(self, pl_module: LightningModule) -> StepFollower:
        return StepFollower(pl_module, "training_step", self._reader, may_give_up=self._members_path is not None)

    def _find_members(self, pl_module: LightningModule, view: BatchView, x: Tensor, y: Tensor) -> None:
        model, form = view.model if isinstance(view.model, StepModel) else pl_module, self._output_form(view)
        if model is self._model and form == self._form:
            return
        is_first, name = self._model is None, type(self).__name__
        self._members = find_members(model, x, self._members_path, as_logits=True, form=form)
        self._model, self._form = model, form
        if not is_first:
            return
        if len(self._members) == 1:
            warn(f"{name} found one member, so there is no diversity to reward.{self._advice_for_one_member}")
        if self._needs_second_derivative:
            check_twice_differentiable(nn.ModuleList(self._members), name)
        self._check_first_batch(view, x, y)
        with first_rows(x) as example:
            self._inspect_members(example)

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        self._model, self._members = None, []
