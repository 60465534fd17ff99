"""TRADES (Zhang et al., 2019)."""

from collections.abc import Callable

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust.attacks.internal import DivergencePGD, kl_divergence, speculate_on
from lightning_robust.callbacks._hooks.training_step import TrainingStep
from lightning_robust.callbacks._training import TrainingCallback
from lightning_robust.core.errors import check_number
from lightning_robust.core.logits import class_logits
from lightning_robust.core.speculation import Speculation
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace


class TRADES(TrainingCallback):
    """Adds `beta * KL(p || p')` to the module's loss, for the predictions at each clean input and at the worst nearby.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        beta: The weight of the divergence, a mean over samples. More gives up clean accuracy for robust accuracy.
        steps: Steps of the search for the input with the largest divergence.
        norm: `"linf"`, `"l2"` or `"l1"`.
        space: The input bounds, mask and normalisation. By default, pixels in [0, 1].
        seed: With the position in the run and a sample's own bytes, it fixes that sample's random start.
        model: The dotted path of the classifier, if it is not the one whose scores the step uses.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    name = "trades"
    _may_listen = True

    def __init__(
        self,
        eps: Values,
        beta: float = 6.0,
        steps: int = 10,
        *,
        norm: str = "linf",
        space: InputSpace | None = None,
        seed: int = 0,
        model: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(model=model, input_key=input_key, target_key=target_key)
        self.beta = check_number("beta", beta)
        self._attack = DivergencePGD(eps, steps, norm=norm, space=space, seed=seed)
        self._speculation = Speculation()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._may_listen = True

    def prepare_step(self, step: TrainingStep) -> Callable[[], Tensor]:
        step._view.require(user=type(self).__name__)
        model, x, y = step.model, step.x, step.y
        attack = self._attack.for_training(step.pl_module.current_epoch, step.batch_idx)
        adversarial = speculate_on(attack, lambda: attack(model, x, y), model, x, self._speculation)
        clean, moved = step._clean_outputs(self._may_listen), step._outputs_in_batch(adversarial)

        def logits(outputs: Tensor) -> Tensor:
            return attack.reader.as_logits(class_logits(outputs, len(x)))

        return lambda: kl_divergence(logits(clean()), logits(moved())).mean()

    def loss_term(self, step: TrainingStep) -> Tensor:
        if step._tap is not None and step._tap.heard_nothing:
            self._may_listen = False  # each new listener could make torch compile the user's function again
        divergence = step.prepared()
        self._log(step.pl_module, kl=divergence)
        return self.beta * divergence

    def _see_loss(self, step: TrainingStep, loss: Tensor) -> None:
        super()._see_loss(step, loss)
        if step.prepared is not None:
            self._log(step.pl_module, task_loss=loss.mean())
