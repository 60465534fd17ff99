"""AdvEOAP: adversarial training of an ensemble, with a reward for members that err in different ways."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust._batches import BatchReader
from lightning_robust._errors import check_number, warn
from lightning_robust._logits import class_logits
from lightning_robust._members import find_members
from lightning_robust.attacks._base import Attack, AttackFunction, untargeted_attack
from lightning_robust.attacks._subject import PROBE_SIZE
from lightning_robust.callbacks._base import callbacks_of
from lightning_robust.callbacks._step_wrapper import StepChange
from lightning_robust.callbacks._training import TrainingCallback
from lightning_robust.ensembles import adveoap_terms


class AdvEOAP(TrainingCallback):
    """Attacks each member on its own, and adds `adveoap_loss` of the results to the module's loss.

    Args:
        attack: An untargeted attack, or a function `(model, x, y) -> inputs`. It runs without early stopping.
        logdet_weight: The paper's alpha, which rewards members for favouring different wrong classes.
        entropy_weight: The paper's beta, which spreads the ensemble's wrong-class mass evenly.
        task_weight: A factor on the module's own loss. 0 gives the paper's objective.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    _changes_loss = True
    _log_prefix = "adveoap"

    def __init__(
        self,
        attack: Attack | AttackFunction,
        logdet_weight: float = 0.5,
        entropy_weight: float = 10.0,
        task_weight: float = 1.0,
        *,
        members: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__()
        self.attack = untargeted_attack(attack, type(self).__name__)
        self.logdet_weight = check_number("logdet_weight", logdet_weight)
        self.entropy_weight = check_number("entropy_weight", entropy_weight)
        self.task_weight = check_number("task_weight", task_weight)
        self._members_path = members
        self._reader = BatchReader(input_key, target_key)
        self._members: list[nn.Module] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not self._acts_in(stage) or self.task_weight != 0:
            return
        for other in callbacks_of(trainer):
            if isinstance(other, TrainingCallback) and other._changes_batch:
                raise ValueError(
                    f"AdvEOAP(task_weight=0) drops the module's own loss, so {type(other).__name__} would have no "
                    "effect. Remove it, or set task_weight above 0."
                )

    def _plan_step(self, pl_module: LightningModule, batch_idx: int, batch: Any) -> StepChange:
        x, y = self._reader.read(batch)
        if not self._members:
            self._members = find_members(pl_module, x[:PROBE_SIZE], self._members_path)
            if len(self._members) == 1:
                warn("AdvEOAP found one member, so there is no diversity to reward. Use AdversarialTraining instead.")
        adversarial = [
            self.attack.for_training(pl_module.current_epoch, batch_idx, member=index)(member, x, y)
            for index, member in enumerate(self._members)
        ]

        def term() -> Tensor:
            outputs = [member(inputs) for member, inputs in zip(self._members, adversarial, strict=True)]
            terms = adveoap_terms(torch.stack([class_logits(output, len(x)) for output in outputs]), y)
            loss = terms.loss(self.logdet_weight, self.entropy_weight)
            self._log(pl_module, len(x), loss=loss, **terms._asdict())
            return loss

        def log_task_loss(loss: Tensor) -> None:
            self._log(pl_module, len(x), task_loss=loss.mean())

        return StepChange(term=term, task_weight=self.task_weight, observe=log_task_loss)

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        self._members = []
