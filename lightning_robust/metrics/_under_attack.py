"""Any metric, on the outputs for attacked inputs."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import (
    AttackFunction,
    FollowedUp,
    Outcome,
    check_for_evaluation,
    evaluation_attack,
    names_its_task,
    needs_classes,
)
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.metrics._any_metric.aimed_tasks import AimedClassification
from lightning_robust.metrics._any_metric.reading import Reading
from lightning_robust.metrics._any_metric.task_kind import kind_of, stated_kind
from lightning_robust.metrics._any_metric.traits import traits_of
from lightning_robust.metrics._any_metric.wrapper import MetricWrapper
from lightning_robust.tasks import Classification, Task

_ATTACKED = "attacked"


class UnderAttack(MetricWrapper):
    """Any metric of torchmetrics, on each sample's most harmful input that the attack finds, or on the clean one.

    The attack is aimed at the metric: it takes over its `ignore_index`, `threshold` and `top_k`, and climbs an error
    that fits it. It is followed up as in `AdversarialAccuracy`. A stronger attack may still do more harm.

    Args:
        metric: A `Metric` whose `update` takes `(preds, target)`, or a `MetricCollection`. Only a copy is updated.
        attack: An untargeted attack, or any function `(model, x, y) -> inputs`. Without a `task`, that is read from
            the step, the metric and the shapes.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> from torchmetrics import MeanAbsoluteError
        >>> from lightning_robust.attacks import PGD
        >>> metric = UnderAttack(MeanAbsoluteError(), PGD(eps=0.25))
        >>> metric(lambda x: x.sum(dim=1), torch.full((1, 2), 0.5), torch.tensor([0.75]))
        tensor(0.7500)
    """

    def __init__(self, metric: Metric | MetricCollection, attack: Attack | AttackFunction, **kwargs: Any) -> None:
        super().__init__(metric, [_ATTACKED], **kwargs)
        self.attack = evaluation_attack(attack, type(self).__name__, counts_samples=False)
        self._needs_classes = needs_classes(self.attack)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        own, readings = self._readings(model, x, y, _named_task(self.attack))
        found: dict[Hashable, Tensor] = {}  # members of a collection share an attack where the same one fits them
        for member, reading in enumerate(readings):
            task, targets = reading.aim(y)
            # Elsewhere a sample that is wrong already can still do more harm.
            may_stop = reading.traits.counts_decisions and type(task) in (Classification, AimedClassification)
            if (key := (repr(task), may_stop, *reading.ignored)) not in found:
                outcome = self._attack(task, may_stop, model, x, targets)
                outputs = own.logits(outcome.inputs)
                assert outcome.undecided is not None
                found[key] = outputs.masked_fill(outcome.undecided.view(-1, *[1] * (outputs.ndim - 1)), torch.nan)
            self._feed(_ATTACKED, member, reading.arguments(found[key], y))
        return {}

    def _attack(self, task: Task, may_stop: bool, model: Model, x: Tensor, y: Tensor) -> Outcome:
        followed = FollowedUp(self.attack._replace(task=task))
        followed = followed if may_stop else followed.without_early_stop()
        check_for_evaluation(followed.attack, x)
        probed = ProbedModel(model, x, y, form=task._output_form)
        return followed.worst_inputs(probed, x, y, probed.logits(x))

    def _combine(self, results: dict[str, Any]) -> Any:
        return results[_ATTACKED]


def task_against(metric: Metric, attack: Attack, model: Model, x: Tensor, y: Tensor) -> tuple[Task, Tensor]:
    """Inside the guard: the task that `UnderAttack(metric, attack)` gives the attack, and the targets for that task."""
    traits, named = traits_of(metric), _named_task(attack)
    shape = ProbedModel(model, x, form="values", forward_only=True).output_shape
    return Reading(traits, kind_of(traits, stated_kind(traits, named), shape, y), model, x, y, named).aim(y)


def _named_task(attack: Attack) -> Task | None:
    return attack.task if names_its_task(attack) else None
