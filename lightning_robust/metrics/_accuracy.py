"""Accuracy on clean inputs, and under attack."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks import Attack, Triage
from lightning_robust.attacks.internal import (
    AttackFunction,
    FollowedUp,
    check_for_evaluation,
    evaluation_attack,
    has_sharded_surrogate,
    needs_classes,
    require_verdicts,
    run_attack,
    threat_model_of,
)
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, is_correct
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.metrics._base import RobustnessMetric
from lightning_robust.metrics._found_errors import is_listened_to, report_errors
from lightning_robust.tasks import Classification, Task


class _Accuracy(RobustnessMetric):
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    correct: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__({"correct": torch.tensor(0)}, **kwargs)

    def compute(self) -> Tensor:
        """The share of correct samples, or NaN if there were none."""
        return self.correct / self.total


class CleanAccuracy(_Accuracy):
    """The share of samples that the model classifies correctly. NaN outputs count as wrong."""

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        probed = ProbedModel(model, x, y)
        return {"correct": is_correct(probed.logits(x), hard_classes(y, len(x), probed.num_classes))}


class AdversarialAccuracy(_Accuracy):
    """The share of samples that the model classifies correctly both as they are and after an attack.

    Give it `eps`, and the attack is `Triage`; or give it an attack. The result is an estimate from above, since a
    stronger attack may find more errors. Where an attack such as PGD would flatter the model, others follow it in the
    same ball: MORA for a vote or a mean of probabilities, and Square for samples whose gradient is dead. A random model
    is attacked on the mean of its gradients, and judged on a fresh draw.

    Args:
        attack: An untargeted attack, or any function `(model, x, y) -> inputs`. If it has a `task`, that says which
            samples count as correct.
        eps: In place of `attack`: the radius of `Triage`, in pixel units. In linf, each feature may have its own.
        norm: With `eps`: `"linf"`, the default, `"l2"` or `"l1"`.
        space: With `eps`: the input bounds, mask and normalisation. By default, pixels in [0, 1].
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> metric = AdversarialAccuracy(eps=0.1)
        >>> x = torch.tensor([[0.9, 0.1], [0.55, 0.45]])  # only the second is within 0.1 of the boundary
        >>> metric(lambda x: 5 * x, x, torch.tensor([0, 0]))
        tensor(0.5000)
    """

    def __init__(
        self,
        attack: Attack | AttackFunction | None = None,
        *,
        eps: Values | None = None,
        norm: str | None = None,
        space: InputSpace | None = None,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        if settings := " and ".join(f"{key}=" for key in ("effort", "seed", "tuned") if key in kwargs):
            raise TypeError(f"Give {settings} to the attack, as in {name}(Triage(eps=8 / 255, effort=10)).")
        super().__init__(**kwargs)
        self.attack = evaluation_attack(_attack_or_triage(name, attack, eps=eps, norm=norm, space=space), name)
        self._needs_classes = needs_classes(self.attack)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        require_verdicts(self.attack, type(self).__name__)
        check_for_evaluation(self.attack, x)
        probed, y = probed_for_task(self.attack.task, model, x, y)
        # Otherwise the samples that end up wrong are never run as they are, and all pass for wrong from the start.
        clean = probed.logits(x) if is_listened_to() else None
        return {"correct": FollowedUp(self.attack).survivors(probed, x, y, clean, report_errors)}


def _attack_or_triage(user: str, attack: Attack | AttackFunction | None, **ball: Any) -> Attack | AttackFunction:
    given = {name: value for name, value in ball.items() if value is not None}
    if isinstance(attack, Real):
        raise TypeError(f"The first argument of {user} is an attack. For a radius, write {user}(eps={attack}).")
    if attack is None and "eps" not in given:
        raise TypeError(f"{user} needs a radius or an attack, as in {user}(eps=8 / 255) or {user}(PGD(eps=8 / 255)).")
    if attack is not None and given:
        keywords = " and ".join(f"{name}=" for name in given)
        raise TypeError(
            f"{user} got both an attack and {keywords}, and an attack has its own settings. Give {keywords} to the "
            "attack, or leave the attack out to run Triage."
        )
    return Triage(**given) if attack is None else attack


def probed_for_task(task: Task, model: Model, x: Tensor, y: Tensor) -> tuple[ProbedModel, Tensor]:
    """The model and the targets as a metric gives them to an attack with this task."""
    probed = ProbedModel(model, x, y, form=task._output_form)
    return probed, hard_classes(y, len(x), probed.num_classes) if isinstance(task, Classification) else y


def survivors_among(
    attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor, among: Tensor, clean: Tensor | None = None
) -> Tensor:
    """Which of the samples in the mask `among` the model gets right after the attack.

    With the `clean` logits, the attack is followed up where its gradient is of no use.
    """
    may_skip = probed.divisible and not has_sharded_surrogate(attack)
    index = among.nonzero().squeeze(1) if may_skip else torch.arange(len(x), device=x.device)
    if not len(index):
        return among
    with on_rows(index):
        if clean is None:
            inputs, logits, *_ = run_attack(attack, probed, x[index], y[index])
            correct = is_correct(probed.logits(inputs) if logits is None else logits, y[index])
            report_errors(attack, x[index], inputs, y[index], among[index] & ~correct)
        else:
            correct = FollowedUp(attack).survivors(probed, x[index], y[index], clean[index], report_errors)
    return among & among.index_put((index,), correct)


def budget_of(attack: Attack, user: str) -> ThreatModel:
    if (threat := threat_model_of(attack)) is None:
        raise ValueError(
            f"{user} needs an attack with one eps and norm, and {attack!r} has none or several. For a function, use "
            "TorchAttack(function, eps=...), and give it the parameters (model, x, y, eps)."
        )
    return threat
