"""Why an ensemble's adversarial loss is lower than its members'."""

import dataclasses
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_robust.attacks import PGD
from lightning_robust.attacks.internal import run_attack
from lightning_robust.core.discovery.members import bare_member, find_members
from lightning_robust.core.ensemble import Ensemble
from lightning_robust.core.errors import MOST_STEPS, check_choice, check_count, check_number, warn
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, class_logits
from lightning_robust.core.precision import in_float64, without_tf32
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import checked_space
from lightning_robust.ensembles import Decomposition, diversity_decomposition
from lightning_robust.ensembles.internal import LOSSES, norm_order, probed_member, refuse_mask, scalar_targets
from lightning_robust.metrics._base import RobustnessMetric
from lightning_robust.tasks import Task


class DiversityDecomposition(RobustnessMetric):
    """The first-order adversarial loss of an ensemble that averages its members' logits, and its parts.

    `compute` gives a dict of means, with `ensemble_loss = average_loss - prediction - gradient - cross`. Each model is
    linearised at the input, so these are approximations and no bounds. The input's bounds play no part.
    Members that are random, quantised or without a gradient are refused.

    Args:
        eps: The radius, in pixel units.
        norm: `"linf"`, `"l2"`, `"l1.5"`, or any number from 1 up.
        loss: `"cross_entropy"` of one logit or several, for which `prediction` is 0 and part of `cross`; or
            `"squared"`, for members with one output.
        pgd_steps: Also attack the real ensemble with this many steps of PGD in the same ball, and report `pgd_loss`
            and `gap = pgd_loss - ensemble_loss`. For linf, l2 and l1, and up to 1,000,000.
        space: The normalisation that batches arrive with.
        members: The dotted path of the `Ensemble` or `ModuleList` in the model, if there are several.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> ensemble = Ensemble([nn.Linear(4, 3) for _ in range(3)])
        >>> list(DiversityDecomposition(eps=0.1)(ensemble, torch.rand(2, 4), torch.tensor([0, 2])))
        ['ensemble_loss', 'average_loss', 'prediction', 'gradient', 'cross']
    """

    def __init__(
        self,
        eps: float,
        norm: str | float = "linf",
        loss: str = "cross_entropy",
        *,
        pgd_steps: int | None = None,
        space: InputSpace | None = None,
        members: str | None = None,
        **kwargs: Any,
    ) -> None:
        parts = Decomposition._fields + (() if pgd_steps is None else ("pgd_loss",))
        super().__init__(parts, **kwargs)
        refuse_mask(checked_space(space))
        self.eps = check_number("eps", eps)
        self.norm = f"l{norm_order(norm):.15g}"
        self.loss = check_choice("loss", loss, LOSSES)
        self._needs_classes = self.loss == "cross_entropy"
        self.space = space
        self._members_path = members
        self._attack = None
        if pgd_steps is not None:
            if self.norm not in ("linf", "l2", "l1"):
                raise ValueError(f"PGD works in linf, l2 and l1, not in {self.norm}. Leave out pgd_steps.")
            unbounded = dataclasses.replace(space or InputSpace(), bounds=None)
            steps = check_count("pgd_steps", pgd_steps, at_most=MOST_STEPS)
            task = None if self._needs_classes else _SignedOutput()
            self._attack = PGD(eps, steps, norm=self.norm, early_stop=False, space=unbounded, task=task)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        self._check_inputs(x)
        members = self._checked_members(model, x)
        parts = diversity_decomposition(members, x, y, self.eps, self.norm, self.loss, space=self.space)._asdict()
        if self._attack is not None:
            parts["pgd_loss"] = self._loss_under(self._attack, model, x, y)
        if not all(part.isfinite().all() for part in parts.values()):
            warn("The model returned NaN or infinite outputs or gradients, so the decomposition is NaN.")
        return parts

    def compute(self) -> dict[str, Tensor]:
        """The means over all samples, in float64, or NaN if there were none."""
        means = super().compute()
        return means if self._attack is None else {**means, "gap": means["pgd_loss"] - means["ensemble_loss"]}

    def _checked_members(self, model: Model, x: Tensor) -> list[nn.Module]:
        members = find_members(cast(nn.Module, model), x, self._members_path)
        for member in members:
            probed_member(member, x, self.loss)
        self._refuse_other_combinations(cast(nn.Module, model), members, x)
        return members

    def _check_inputs(self, x: Tensor) -> None:
        (self.space or InputSpace(None)).check(x)
        looks_like_pixels = self.space is None and x.min() >= 0 and x.max() <= 1
        low, high = (0, 1) if looks_like_pixels else (self.space or InputSpace(None))._limits
        if self.eps > (high - low) * x[0].numel() ** (1 / norm_order(self.norm)):
            raise ValueError(
                f"eps={self.eps:g} exceeds the {self.norm} distance between any two inputs in [{low:g}, {high:g}]. "
                f"Did you mean {self.eps:g}/255? For inputs in another range, pass space=InputSpace(bounds=...)."
            )

    @torch.no_grad()
    @without_tf32()
    def _refuse_other_combinations(self, model: nn.Module, members: list[nn.Module], x: Tensor) -> None:
        own = {bare_member(member) for member in members}
        ensembles = [part for part in model.modules() if isinstance(part, Ensemble) and set(part.members) == own]
        outputs = torch.stack([class_logits(member(x.clone()), len(x)) for member in members])
        actual = class_logits(model(x.clone()), len(x))
        rounding = max(8 * torch.finfo(actual.dtype).eps, 1e-5) * outputs.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
        actual, outputs, rounding = map(in_float64, (actual, outputs, rounding))
        mean, rival = outputs.mean(dim=0), outputs.softmax(dim=2).mean(dim=0).log()
        if self.loss == "cross_entropy" and actual.shape == mean.shape:  # a shift of all logits changes nothing
            actual, mean = actual.log_softmax(dim=1), mean.log_softmax(dim=1)
        differs = actual.shape != mean.shape or bool(((actual - mean).abs() > rounding).any())
        if self.loss == "cross_entropy" and not differs:  # in low precision, rounding alone could hide this one
            differs = bool((actual - mean).norm() > 1.25 * (actual - rival).norm() + rounding / 8)
        if differs or any(ensemble.combine != "logits" for ensemble in ensembles):
            raise ValueError(
                "The decomposition holds only for the mean of the members' logits, and this model combines them in "
                'another way. Use combine="logits", or measure Ensemble(members) to study the same members.'
            )

    def _loss_under(self, attack: PGD, model: Model, x: Tensor, y: Tensor) -> Tensor:
        probed = ProbedModel(model, x, form="classes" if self.loss == "cross_entropy" else "values")

        def outputs_after(targets: Tensor) -> Tensor:
            return in_float64(probed.logits(run_attack(attack, probed, x, targets).inputs))

        if self.loss == "cross_entropy":
            classes = hard_classes(y, len(x), probed.num_classes)
            logits = outputs_after(classes)  # not cross_entropy, which torch's deterministic mode may refuse on CUDA
            return -logits.log_softmax(dim=1).gather(1, classes.to(logits.device).unsqueeze(1)).squeeze(1)
        extremes = [outputs_after(torch.full((len(x),), sign, device=x.device)).flatten() for sign in (1, -1)]
        return (torch.stack(extremes) - scalar_targets(y, len(x))).square().amax(dim=0)


class _SignedOutput(Task):
    """The worst squared error is at one of the output's two extremes, and a single run may head for the other."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return y * outputs.flatten()
