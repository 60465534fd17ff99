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
from lightning_robust.core.slabs import map_slabs, slabs_of
from lightning_robust.core.step_task import in_step_with
from lightning_robust.metrics._any_metric.aimed_tasks import AimedClassification
from lightning_robust.metrics._any_metric.reading import Reading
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
        with in_step_with(None):  # SEA would pass off the step's task as its own, and make the metric ignore a class
            named = self.attack.task if names_its_task(self.attack) else None
        own, readings = self._readings(model, x, y, named)
        found: dict[Hashable, tuple[Outcome, dict[int, Reading]]] = {}  # members share an attack that fits them all
        for member, reading in enumerate(readings):
            task, targets = reading.aim(y)
            # Elsewhere a sample that is wrong already can still do more harm.
            may_stop = reading.traits.counts_decisions and type(task) in (Classification, AimedClassification)
            if (key := (repr(task), may_stop, *reading.ignored)) not in found:
                found[key] = self._attack(task, may_stop, model, x, targets), {}
            found[key][1][member] = reading

        def feed(slab: slice) -> None:
            for outcome, members in found.values():
                outputs = own.logits(outcome.inputs[slab])
                assert outcome.undecided is not None
                outputs.masked_fill_(outcome.undecided[slab].view(-1, *[1] * (outputs.ndim - 1)), torch.nan)
                for member, reading in members.items():
                    self._feed(_ATTACKED, member, reading.arguments(outputs, y[slab]))

        map_slabs(feed, slabs_of(x, own.divisible))
        return {}

    def _attack(self, task: Task, may_stop: bool, model: Model, x: Tensor, y: Tensor) -> Outcome:
        followed = FollowedUp(self.attack._replace(task=task))
        followed = followed if may_stop else followed.without_early_stop()
        check_for_evaluation(followed.attack, x)
        probed = ProbedModel(model, x, y, form=task._output_form)
        return followed.worst_inputs(probed, x, y)

    def _combine(self, results: dict[str, Any]) -> Any:
        return results[_ATTACKED]
