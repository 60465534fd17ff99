"""The user's metrics in an audit."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import jit_distributed_available

from lightning_robust.attacks import Attack, WorstCase
from lightning_robust.audit._intervals import finite
from lightning_robust.audit._ranks import Ranks
from lightning_robust.audit._sections.attack_accounts import written
from lightning_robust.audit._sections.base import Row
from lightning_robust.audit._sections.budget import in_space
from lightning_robust.core.discovery.batch_view import BatchView, spaces_in
from lightning_robust.core.errors import is_ours, warn
from lightning_robust.core.logits import Model
from lightning_robust.core.progress import progress_of_part
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.metrics import AdversarialAccuracy, AdversarialDistance, RobustnessMetric, UnderAttack
from lightning_robust.metrics.internal import computed, flattened, fresh_copy, update_takes
from lightning_robust.tasks import Task

_EXAMPLE = '{"distance": AdversarialDistance(), "f1": F1Score("multiclass", num_classes=10)}'


def checked_metrics(given: dict[str, Any]) -> dict[str, Metric]:
    named: dict[str, Any] = {}
    for name, metric in given.items():
        members = metric.items() if isinstance(metric, MetricCollection) else None
        named |= {name: metric} if members is None else {f"{name}/{key}": member for key, member in members}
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
        attacks: Mapping[str, Attack],
        task: Task | None,
        space: InputSpace,
        device: torch.device,
    ) -> None:
        self._parts = {
            name: {"": _copy_in(space, metric)} if _measures_a_model(metric) else _sides(metric, attacks, task)
            for name, metric in metrics.items()
        }
        self._settings = {name: _written(self._parts[name].get("", metric)) for name, metric in metrics.items()}
        self._all = [(name, part.to(device)) for name, parts in self._parts.items() for part in parts.values()]

    def __bool__(self) -> bool:
        return bool(self._all)

    def update(self, view: BatchView, x: Tensor, y: Tensor) -> None:
        for number, (name, metric) in enumerate(self._all):
            takes_copies = isinstance(metric, RobustnessMetric)
            view.require(classes=isinstance(metric, RobustnessMetric) and metric._needs_classes, user=repr(name))
            with progress_of_part(number, len(self._all)):
                metric.update(view.model, *((x, y) if takes_copies else (x.clone(), y.clone())))

    def results(self, ranks: Ranks) -> list[Row]:
        """Over the samples of all ranks, which all have to call it."""
        for _, metric in self._all:
            for part in metric.cpu().modules():
                if isinstance(part, Metric) and part.distributed_available_fn is jit_distributed_available:
                    ranks.adopt(part)
        ranks.gather(None)  # ends the comparisons in the background, which share the group
        return [
            {"name": name, "settings": self._settings[name], "values": _values(name, parts)}
            for name, parts in self._parts.items()
        ]


def _copy_in(space: InputSpace, metric: Metric) -> Metric:
    """With the default space, one of ours would measure another threat than the audit's."""
    twin = fresh_copy(metric)
    if isinstance(twin, AdversarialAccuracy | AdversarialDistance | UnderAttack):  # nothing else depends on it
        vars(twin)["attack"] = in_space(twin.attack, space)
        return twin
    wanted = space if hasattr(twin, "attack") else replace(space, mask=None)
    if is_ours(type(twin)) and wanted != InputSpace() and set(spaces_in(twin)) == {InputSpace()}:
        raise ValueError(
            f"The metric {type(twin).__name__} takes the inputs for pixels in [0, 1], and the audit has another space. "
            f"Give the metric, or its attack, space={wanted}."
        )
    return twin


def _sides(metric: Metric, attacks: Mapping[str, Attack], task: Task | None) -> dict[str, Metric]:
    sides = {"clean": WorstCase([_unchanged], task=task), "attacked": WorstCase(attacks, task=task)}
    return {side: UnderAttack(metric, attack) for side, attack in sides.items()}


def _measures_a_model(metric: Metric) -> bool:
    """Some metrics take a third argument after `(preds, target)`, such as weights."""
    return update_takes(metric, "model", "x", "y") and not update_takes(metric, "preds", "target")


def _unchanged(model: Model, x: Tensor, y: Tensor) -> Tensor:
    return x


def _values(name: str, parts: Mapping[str, Metric]) -> dict[str, float | None]:
    """The work is done by now, so a value that is no number is left out, and does not cost the report."""
    values = {key.removeprefix("/"): value for side in parts for key, value in flattened(side, computed(parts[side]))}
    numbers = {key: finite(float(value)) for key, value in values.items() if isinstance(value, Real | Tensor)}
    if others := [key for key in values if key not in numbers]:
        warn(f"The metric {name!r} gave a {type(values[others[0]]).__name__}, and the report holds only its numbers.")
    return numbers


def _written(metric: Metric) -> str:
    if not _measures_a_model(metric):
        return f"{type(metric).__name__}, clean and under the audit's attacks"
    attack = getattr(metric, "attack", None)
    return type(metric).__name__ + (f" with {written(attack)}" if isinstance(attack, Attack) else "")
