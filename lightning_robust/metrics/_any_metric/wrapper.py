"""The base of the metrics that run a metric of predictions and targets on a model."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.step_task import TaskKind
from lightning_robust.metrics._any_metric import copies
from lightning_robust.metrics._any_metric.copies import AnyMetric, members_of
from lightning_robust.metrics._any_metric.reading import Reading
from lightning_robust.metrics._any_metric.task_kind import kind_of, stated_kind
from lightning_robust.metrics._any_metric.traits import traits_of
from lightning_robust.metrics._base import RobustnessMetric
from lightning_robust.metrics._results import update_takes
from lightning_robust.tasks import Task


class MetricWrapper(RobustnessMetric):
    """Holds a copy of the metric under each of the names in `parts`. `measure` updates those with `_feed`."""

    full_state_update = True  # the copies' states need not add up, so `merge_state` is refused

    def __init__(self, metric: AnyMetric, parts: Sequence[str], **kwargs: Any) -> None:
        super().__init__((), **kwargs)
        _check_metric(metric, type(self).__name__)
        self._traits = [traits_of(member) for member in members_of(metric)]
        self.metrics = nn.ModuleDict({part: copies.private_copy(metric) for part in parts})
        self._for_one_batch: list[nn.ModuleDict] = []
        self._kinds: list[TaskKind] = []
        for name in ("higher_is_better", "plot_lower_bound", "plot_upper_bound") if isinstance(metric, Metric) else ():
            vars(self)[name] = getattr(metric, name)

    @abstractmethod
    def _combine(self, results: dict[str, Any]) -> Any:
        """From the result of each part."""

    @torch.compiler.disable
    def update(self, model: Model, x: Tensor, y: Tensor) -> None:
        """Measure `model` on the inputs `x` with the targets `y`."""
        copies.leave_inference_mode(self.metrics)
        super().update(model, x, y)

    @torch.compiler.disable
    def forward(self, model: Model, x: Tensor, y: Tensor) -> Any:
        """`update`, and return the result of this batch alone."""
        with torch.inference_mode(False):
            of_batch = nn.ModuleDict({part: copies.private_copy(metric) for part, metric in self._parts().items()})
        self._for_one_batch = [of_batch]
        try:
            self.update(model, x, y)
        finally:
            self._for_one_batch = []
        self._forward_cache = self._result(of_batch, len(x) > 0, self.dist_sync_on_step and self._is_distributed())
        return self._forward_cache

    def compute(self) -> Any:
        """Over all samples of all ranks. NaN if there were none."""
        own_total = self._cache["total"] if self._is_synced and self._cache is not None else self.total
        return self._result(copies.plain_copy(self.metrics), bool(own_total), self._is_synced)

    def reset(self) -> None:
        """Start a new pass."""
        super().reset()
        self._kinds = []
        for metric in self._parts().values():
            metric.reset()

    def persistent(self, mode: bool = False) -> None:
        """Choose whether the states are saved in the `state_dict`."""
        super().persistent(mode)
        for metric in copies.metrics_in(self.metrics):
            metric.persistent(mode)

    def _parts(self) -> dict[str, Any]:
        return dict(self.metrics.items())

    def _is_distributed(self) -> bool:
        return bool(self.distributed_available_fn())

    def _readings(
        self, model: Model, x: Tensor, y: Tensor, named: Task | None = None, way_out: str | None = ""
    ) -> tuple[ProbedModel, list[Reading]]:
        """The model with its outputs as they are, and a reading for each member of the metric."""
        probed = ProbedModel(model, x, form="values", forward_only=True)
        kinds = [kind_of(each, stated_kind(each, named, way_out), probed.output_shape, y) for each in self._traits]
        self._kinds = self._kinds or kinds
        if kinds != self._kinds and way_out is not None:
            earlier, later = next(pair for pair in zip(self._kinds, kinds, strict=True) if pair[0] != pair[1])
            fix = way_out or "Give the attack task=, such as MultiLabel() or Regression()."
            raise ValueError(f"The first batch looked like {earlier}, and this one looks like {later}. {fix}")
        void = [traits.ignore_index for traits in self._traits]
        readings = [Reading(*pair, model, x, y, named, void) for pair in zip(self._traits, kinds, strict=True)]
        return probed, readings

    def _feed(self, part: str, member: int, arguments: tuple[Tensor, Tensor]) -> None:
        for metrics in (self.metrics, *self._for_one_batch):
            metric = members_of(metrics[part])[member]  # type: ignore[arg-type]
            metric.update(*(tensor.to(metric.device, copy=True) for tensor in arguments))  # it may work in place

    def _result(self, metrics: nn.ModuleDict, has_samples: bool, gathers: bool) -> Any:
        """It uses up `metrics`."""
        if gathers:
            has_samples = copies.take_states_of_all_ranks(metrics, has_samples, self.process_group)
        results = copies.result_of if has_samples else self._nothing
        return self._combine({part: results(metric) for part, metric in metrics.items()})  # type: ignore[arg-type]

    def _nothing(self, metric: AnyMetric) -> Any:
        nan = torch.full((), torch.nan, device=self.device)
        return dict.fromkeys(map(str, metric.keys()), nan) if isinstance(metric, MetricCollection) else nan


def _check_metric(metric: object, user: str) -> None:
    example = "JaccardIndex('multiclass', num_classes=21) or MeanAbsoluteError()"
    if not isinstance(metric, Metric | MetricCollection) or not members_of(metric):
        raise TypeError(f"The first argument of {user} is an instance of a metric, such as {example}; got {metric!r}.")
    for member in members_of(metric):
        if not update_takes(member, "preds", "target"):
            raise TypeError(
                f"{user} needs a metric whose update takes (preds, target), such as {example}, and that of "
                f"{type(member).__name__} takes {inspect.signature(member.update)}."
            )
