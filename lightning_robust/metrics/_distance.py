"""The distance from each sample to the nearest error found."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from lightning_robust.attacks import MinimumNorm
from lightning_robust.attacks.internal import check_inputs
from lightning_robust.core.errors import import_extra
from lightning_robust.core.logits import Model
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.metrics._accuracy import probed_for_task
from lightning_robust.metrics._base import RobustnessMetric
from lightning_robust.metrics._found_errors import report_errors


class AdversarialDistance(RobustnessMetric):
    """How far each sample is from the nearest error that `MinimumNorm` finds, in pixel units.

    A sample that is wrong already has the distance 0, and one with no error found an infinite one. The accuracy at any
    radius is the share of distances above it. Each is an estimate from above: a stronger attack may find less.

    Args:
        norm: `"l2"`, `"linf"` or `"l1"`.
        kwargs: For `torchmetrics.Metric`.

    The other arguments are those of `MinimumNorm`.

    Example:
        >>> metric = AdversarialDistance("linf")
        >>> x, y = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.4, 0.6]]), torch.tensor([0, 0, 0])
        >>> round(metric(lambda x: 5 * x, x, y)["median"].item(), 2)
        0.1
        >>> (metric.distances() > 0.25).tolist()
        [True, False, False]
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    _needs_float64 = True

    found: list[Tensor]

    def __init__(
        self,
        norm: str = "l2",
        *,
        steps: int = 20,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__((), **kwargs)
        self.attack = MinimumNorm(norm, steps=steps, space=space, seed=seed, tuned=tuned)
        self.add_state("found", [], dist_reduce_fx="cat")

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        check_inputs(self.attack, x)
        probed, y = probed_for_task(self.attack.task, model, x, y)
        nearest, distances = self.attack._nearest(probed, x, y)
        report_errors(self.attack, x, nearest, y, ((distances > 0) & distances.isfinite()).to(x.device))
        return {"distance": distances}

    def compute(self) -> dict[str, Tensor]:
        """The `"median"` over all samples: the least radius at which at most half survive. NaN if there were none."""
        return {"median": self._gathered().median()}

    def distances(self) -> Tensor:
        """One for each sample, in the order of the updates, rank after rank. Call it on every rank.

        Under `RobustnessMonitor` they are those of the latest pass over the first data loader.
        """
        with self.sync_context(
            self.dist_sync_fn, should_sync=self._to_sync and not self._is_synced, should_unsync=not self._is_synced
        ):
            return self._gathered()

    def persistent(self, mode: bool = False) -> None:
        """Choose whether the distances are saved in the `state_dict`."""
        super().persistent(mode)
        self._persistent["found"] = mode

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw the accuracy at every radius, and return matplotlib's figure and axes.

        Given an earlier result `val` or a list of them, it draws their medians.
        """
        if val is not None:
            return super().plot(val, ax)
        ax = import_extra("matplotlib.pyplot", "report").subplots()[1] if ax is None else ax
        distances = self.distances().cpu().sort().values
        radii = torch.cat([distances.new_zeros(1), distances[distances.isfinite()]]).unique()
        accuracies = 1 - torch.searchsorted(distances, radii, right=True) / len(distances)
        ax.plot(radii.tolist(), accuracies.tolist(), drawstyle="steps-post")
        ax.set(xlabel=f"eps ({self.attack.norm})", ylabel="Accuracy under attack", ylim=(-0.02, 1.02))
        return ax.figure, ax

    def _keep_results_of(self, twin: "AdversarialDistance") -> None:
        self.to(twin.device)  # `distances` gathers there, and NCCL takes nothing from the CPU
        self.found, self.total, self._computed = list(twin.found), twin.total, None

    def _add(self, measured: Tensor | Mapping[str, Tensor], count: int) -> None:
        assert isinstance(measured, Mapping)
        self.found.append(measured["distance"].to(self.device).double())
        self._add_sums({"total": count})

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # A rank without samples would otherwise send nothing, or another dtype than the rest.
        self.found = [self._gathered().to(self.device)]
        super()._sync_dist(*args, **kwargs)

    def _gathered(self) -> Tensor:
        """The state is a list, or while it is synchronised one tensor."""
        return dim_zero_cat(self.found) if len(self.found) else torch.empty(0, dtype=torch.float64, device=self.device)
