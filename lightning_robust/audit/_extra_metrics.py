"""The user's metrics in an audit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available

from lightning_robust.attacks import Attack, WorstCase
from lightning_robust.audit._intervals import finite
from lightning_robust.audit._ranks import Ranks
from lightning_robust.audit._sections.attacks import AttacksSection, written
from lightning_robust.audit._sections.base import Row
from lightning_robust.audit._sections.by_metrics import MetricAttacksSection
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.logits import Model
from lightning_robust.core.progress import progress_of_part
from lightning_robust.metrics import RobustnessMetric, UnderAttack
from lightning_robust.metrics.internal import computed, flattened, fresh_copy, update_takes
from lightning_robust.tasks import Task

_EXAMPLE = '{"distance": AdversarialDistance(), "f1": F1Score("multiclass", num_classes=10)}'


def checked_metrics(named: dict[str, Any]) -> dict[str, Metric]:
    for metric in named.values():
        if not isinstance(metric, Metric):
            raise TypeError(
                f"metrics takes instances of torchmetrics.Metric, as in {_EXAMPLE}; got {metric!r}. For a function of "
                "your own, subclass RobustnessMetric."
            )
    return named


class ExtraMetrics:
    """Works on copies. A metric of predictions and targets is measured twice: clean, and under the attacks.

    Those run anew, aimed at the metric. The audit's own first errors would flatter a top-5 accuracy or an AUROC.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        attacks: AttacksSection | MetricAttacksSection,
        task: Task | None,
        device: torch.device,
    ) -> None:
        self._given = metrics
        self._parts = {
            name: {"": fresh_copy(metric)} if _measures_a_model(metric) else _sides(metric, attacks.for_metrics, task)
            for name, metric in metrics.items()
        }
        self._all = [(name, part.to(device)) for name, parts in self._parts.items() for part in parts.values()]

    def __bool__(self) -> bool:
        return bool(self._all)

    def update(self, view: BatchView, x: Tensor, y: Tensor) -> None:
        for number, (name, metric) in enumerate(self._all):
            is_ours = isinstance(metric, RobustnessMetric)
            view.require(classes=isinstance(metric, RobustnessMetric) and metric._needs_classes, user=repr(name))
            with progress_of_part(number, len(self._all)):
                metric.update(view.model, *((x, y) if is_ours else (x.clone(), y.clone())))

    def results(self, ranks: Ranks) -> list[Row]:
        """Over the samples of all ranks, which all have to call it."""
        for _, metric in self._all:
            for part in metric.cpu().modules():
                if isinstance(part, Metric) and part.distributed_available_fn is jit_distributed_available:
                    ranks.adopt(part)
        ranks.gather(None)  # ends the comparisons in the background, which share the group
        return [
            {"name": name, "settings": _written(self._given[name]), "values": _values(parts)}
            for name, parts in self._parts.items()
        ]


def _sides(metric: Metric, attacks: Mapping[str, Attack], task: Task | None) -> dict[str, Metric]:
    sides = {"clean": WorstCase([_unchanged], task=task), "attacked": WorstCase(attacks, task=task)}
    return {side: UnderAttack(metric, attack) for side, attack in sides.items()}


def _measures_a_model(metric: Metric) -> bool:
    """Some metrics take a third argument after `(preds, target)`, such as weights."""
    return update_takes(metric, "model", "x", "y") and not update_takes(metric, "preds", "target")


def _unchanged(model: Model, x: Tensor, y: Tensor) -> Tensor:
    return x


def _values(parts: Mapping[str, Metric]) -> dict[str, float | None]:
    numbers = (number for side, metric in parts.items() for number in flattened(side, computed(metric)))
    return {key.removeprefix("/"): finite(float(value)) for key, value in numbers}


def _written(metric: Metric) -> str:
    if not _measures_a_model(metric):
        return f"{type(metric).__name__}, clean and under the audit's attacks"
    attack = getattr(metric, "attack", None)
    return type(metric).__name__ + (f" with {written(attack)}" if isinstance(attack, Attack) else "")
