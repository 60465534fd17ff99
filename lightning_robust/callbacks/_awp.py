"""Adversarial weight perturbation (Wu, Xia and Wang, 2020)."""

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust.attacks.internal import weight_perturbation
from lightning_robust.callbacks._hooks.training_step import TrainingStep
from lightning_robust.callbacks._training import TrainingCallback, parameters_of
from lightning_robust.core.errors import check_count, check_number


class AWP(TrainingCallback):
    """Takes each step's gradient at the nearby weights where the whole loss is highest, which favours flat minima.

    Args:
        gamma: How far each trained weight with two or more axes is moved, as a share of its Frobenius norm.
        start_epoch: Before this epoch, counted from 0, the module trains as it would alone.
    """

    name = "awp"

    def __init__(self, gamma: float = 0.005, *, start_epoch: int = 0) -> None:
        super().__init__()
        self.gamma = check_number("gamma", gamma, at_most=1)
        self.start_epoch = check_count("start_epoch", start_epoch, at_least=0)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._acts_in(stage):
            self._warn_if_never_started(trainer, self.start_epoch)

    def perturb_weights(self, step: TrainingStep) -> dict[nn.Parameter, Tensor] | None:
        if not self._needs_loss(step.pl_module):
            return None
        trained = parameters_of(step.pl_module.trainer.optimizers)
        gradients = step._gradients(scaled=True)  # only their direction counts
        return {p: weight_perturbation(p, g, self.gamma) for p, g in gradients.items() if p.ndim > 1 and p in trained}

    def _needs_loss(self, pl_module: LightningModule) -> bool:
        return self.gamma > 0 and pl_module.current_epoch >= self.start_epoch

    def _make_follower(self, pl_module: LightningModule) -> None:
        return None
