"""DVERGE: each member learns to ignore the features that mislead the others."""

import random
from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import AttackFunction, untargeted_attack
from lightning_robust.callbacks._ensemble_callback import EnsembleCallback, Term
from lightning_robust.core.errors import MOST_STEPS, check_count, check_number
from lightning_robust.core.repeated_passes import speculate
from lightning_robust.core.speculation import Speculation
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.ensembles import dverge_inputs, dverge_layers, dverge_loss
from lightning_robust.ensembles.internal import checked_radius, distil, read_logits, summed_cross_entropy


class DVERGE(EnsembleCallback):
    """Makes `dverge_inputs` for each member, with other samples of the batch as targets, and adds `dverge_loss`.

    Args:
        eps: The linf radius of those inputs, in pixel units. Take 2 to 3 times that of the attacks to resist. Each
            feature may have its own.
        steps: Of the search for them, up to 1,000,000.
        step_size: That of the feature with the largest radius. By default `eps / steps`.
        layers: Dotted paths within a member, of which each epoch draws one. By default `dverge_layers`.
        attack: Also adds each member's cross-entropy under its own attack.
        space: The input bounds, mask and normalisation, for the search. The attack has its own.
        seed: Of the draws of layers and targets.
        task_weight: A factor on the module's own loss. 0 gives the paper's objective, for trained members.
        start_epoch: Before this epoch, counted from 0, the module trains as it would alone.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    name = "dverge"

    def __init__(
        self,
        eps: Values = 0.07,
        steps: int = 10,
        step_size: float | None = None,
        *,
        layers: str | Sequence[str] | None = None,
        attack: Attack | AttackFunction | None = None,
        space: InputSpace | None = None,
        seed: int = 0,
        task_weight: float = 1.0,
        start_epoch: int = 0,
        members: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(task_weight, start_epoch, members, input_key, target_key)
        self.eps, self.space = checked_radius("eps", eps, space), space
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.seed = check_count("seed", seed, at_least=0)
        self.step_size = None if step_size is None else check_number("step_size", step_size, positive=True)
        if layers is not None and not (isinstance(layers, Sequence) and layers):
            raise TypeError(
                f'layers= takes dotted paths within a member, such as ["stem", "blocks.3"]; got {layers!r}.'
            )
        self.layers = None if layers is None else [layers] if isinstance(layers, str) else list(layers)
        self.attack = None if attack is None else untargeted_attack(attack, type(self).__name__)
        self._choices: list[list[str]] = []
        self._distillation = Speculation()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if getattr(trainer.train_dataloader, "batch_size", None) == 1:
            raise ValueError("DVERGE moves each image towards another of its batch. Use a batch_size above 1.")

    def _inspect_members(self, example: Tensor) -> None:
        if len(self._members) == 1 and self.task_weight == 0 and self.attack is None:
            raise ValueError("With one member DVERGE adds nothing, so task_weight=0 leaves no loss. Add members.")
        self._choices = [self.layers or dverge_layers(member, example) for member in self._members]
        for member, paths in zip(self._members, self._choices, strict=True):
            for path in self.layers or paths[:1]:
                dverge_inputs(member, example, example, path, self.eps, steps=1, space=self.space)

    def _plan_term(self, pl_module: LightningModule, batch_idx: int, x: Tensor, y: Tensor) -> Term:
        epoch = pl_module.current_epoch
        depth = random.Random(derive_seed(self.seed, epoch)).random()  # a share, since members may differ in depth
        shift = 1 + self._step_seed(self.seed, pl_module, batch_idx) % max(len(x) - 1, 1)
        targets = torch.arange(len(x), device=x.device).roll(shift)
        search = self.eps, self.steps, self.step_size, self.space

        def distil_each() -> list[Tensor]:
            return [
                distil(member, x, x[targets], targets, paths[int(depth * len(paths))], *search)
                for member, paths in zip(self._members, self._choices, strict=True)
            ]

        distilled = speculate(distil_each, nn.ModuleList(self._members), x, self._distillation)
        adversarial = None if self.attack is None else self._attack_each(self.attack, epoch, batch_idx, x, y)

        def term() -> tuple[Tensor, dict[str, Tensor]]:
            parts = {"cross_entropy": dverge_loss(self._members, distilled, y)}
            if adversarial is None:
                return parts["cross_entropy"], parts
            parts["adversarial"] = summed_cross_entropy(*read_logits(self._logits(adversarial), y))
            return parts["cross_entropy"] + parts["adversarial"], parts

        return term
