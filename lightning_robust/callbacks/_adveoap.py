"""AdvEOAP: adversarial training of an ensemble, with a reward for members that err in different ways."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import AttackFunction, needs_classes, untargeted_attack
from lightning_robust.callbacks._ensemble_callback import EnsembleCallback, Term
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.errors import check_number
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import Model, agree, find_logits, with_batch_axis
from lightning_robust.core.probe.output_kind import OutputForm
from lightning_robust.core.rows import first_rows
from lightning_robust.ensembles import adveoap_terms
from lightning_robust.ensembles.internal import summed_task_loss
from lightning_robust.tasks import Classification, MultiLabel, Regression, Segmentation

_OTHER_TASKS = (MultiLabel, Regression, Segmentation)


class AdvEOAP(EnsembleCallback):
    """Attacks each member on its own, and adds `adveoap_loss` of the results to the module's loss.

    The two diversity terms need one class for each sample. In other tasks it adds each member's usual loss alone.

    Args:
        attack: An untargeted attack, or a function `(model, x, y) -> inputs`. It runs without early stopping.
        logdet_weight: The paper's alpha, which rewards members for favouring different wrong classes. By default 0.5.
        entropy_weight: The paper's beta, which spreads the ensemble's wrong-class mass evenly. By default 10.
        task_weight: A factor on the module's own loss. 0 gives the paper's objective.
        start_epoch: Before this epoch, counted from 0, the module trains as it would alone.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    attack: Attack
    name = "adveoap"
    _needs_classes = False
    _advice_for_one_member = " Use AdversarialTraining instead."

    def __init__(
        self,
        attack: Attack | AttackFunction,
        logdet_weight: float | None = None,
        entropy_weight: float | None = None,
        task_weight: float = 1.0,
        *,
        start_epoch: int = 0,
        members: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(task_weight, start_epoch, members, input_key, target_key)
        self.attack = untargeted_attack(attack, type(self).__name__)
        self.logdet_weight = 0.5 if logdet_weight is None else check_number("logdet_weight", logdet_weight)
        self.entropy_weight = 10.0 if entropy_weight is None else check_number("entropy_weight", entropy_weight)
        self._asks_for_diversity = bool(logdet_weight or entropy_weight)

    def _output_form(self, view: BatchView) -> OutputForm:
        view.require(classes=needs_classes(self.attack), prediction=False, user=type(self.attack).__name__)
        task = self.attack.task
        # On a classifier, a task of the user's own only aims the attack.
        if isinstance(task, Classification) or (view.is_classifier and not isinstance(task, _OTHER_TASKS)):
            return "classes"
        if self._asks_for_diversity:
            raise ValueError(
                f"AdvEOAP's diversity terms need classes, one for each sample, and the task is {task!r}. "
                "Leave out logdet_weight and entropy_weight, and it trains each member against its own attack."
            )
        return task._output_form

    def _check_first_batch(self, view: BatchView, x: Tensor, y: Tensor) -> None:
        super()._check_first_batch(view, x, y)
        if self._form == "classes":
            return
        if view.no_prediction is None or isinstance(view.model, StepModel):  # or there is nothing to call
            self._check_members_predict(view, x)
        rank_zero_info(
            f"AdvEOAP trains each member against its own attack, for {self.attack.task!r}. It adds no diversity "
            "terms, since those need one class for each sample."
        )

    def _check_members_predict(self, view: BatchView, x: Tensor) -> None:
        """Each is held to the targets as it is, so the module must not resize or rescale what they return."""
        with first_rows(x) as example, evaluation_guard(view.model, example) as (example,), torch.no_grad():
            models: list[Model] = [*self._members, view.model]
            *own, joint = (with_batch_axis(find_logits(model(example.clone())), len(example)) for model in models)
        if len(own) > 1 and joint.numel() == len(own) * own[0].numel():
            return  # forward() gives all members' outputs
        fault = None
        if joint.squeeze().shape != own[0].squeeze().shape:
            fault = f"they return {tuple(own[0].shape[1:])} for a sample, and the module {tuple(joint.shape[1:])}"
        elif self._form == "values":
            low, high = torch.stack(own).float().aminmax(dim=0)
            if not agree((joint := joint.reshape_as(low).float()).clamp(low, high), joint):
                fault = "the module's prediction does not lie between theirs"
        if fault is not None:
            raise ValueError(
                f"AdvEOAP compares each member's output with the targets, but {fault}. Move the upsampling, scaling or "
                "squashing into each member, or use AdversarialTraining, which attacks the whole module."
            )

    def _plan_term(self, pl_module: LightningModule, batch_idx: int, x: Tensor, y: Tensor) -> Term:
        adversarial = self._attack_each(self.attack, pl_module.current_epoch, batch_idx, x, y)
        task = self.attack.task

        def members_loss() -> tuple[Tensor, dict[str, Tensor]]:
            outputs = [member(inputs) for member, inputs in zip(self._members, adversarial, strict=True)]
            return summed_task_loss(task, outputs, y), {}

        def term() -> tuple[Tensor, dict[str, Tensor]]:
            terms = adveoap_terms(self._logits(adversarial), y)
            return terms.loss(self.logdet_weight, self.entropy_weight), terms._asdict()

        return term if self._form == "classes" else members_loss
