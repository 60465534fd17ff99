"""What all metrics of a model share."""

import uuid
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available

from lightning_robust.attacks.internal import following_up
from lightning_robust.core.discovery.batch_reader import check_batch
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import import_extra, is_ours
from lightning_robust.core.guard import evaluation_guard, seed_global_generators
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.logits import Model
from lightning_robust.core.precision import float64_device, float64_on_cpu
from lightning_robust.core.probe.cache import ProbeCache
from lightning_robust.core.threat.noise import derive_seed

_ONLY_SUM = "value"


class RobustnessMetric(Metric):
    """The base of the metrics whose `update` takes `(model, x, y)`. Override `measure`.

    A subclass runs inside the evaluation guard, counts each sample once on any number of ranks, and works in
    `RobustnessMonitor`. Attacks that it calls are checked and followed up as in `AdversarialAccuracy`.

    Args:
        sums: The keys of the dict that `measure` returns, if it returns one. For values that are more than one number
            for each sample, a mapping from each key to zeros of that shape and dtype. Each sum is an attribute, beside
            `total`, the number of samples. A metric with a float64 sum, as these are by default, stays on the CPU
            when it is sent to a device without float64.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> class Confidence(RobustnessMetric):
        ...     def measure(self, model, x, y):
        ...         return model(x).softmax(dim=1).amax(dim=1)
        >>> Confidence()(lambda x: x, torch.zeros(3, 2), torch.tensor([0, 1, 1]))
        tensor(0.5000, dtype=torch.float64)
    """

    total: Tensor

    is_differentiable = False
    full_state_update = False  # otherwise calling the metric would attack each batch twice
    _needs_float64 = False

    def __init__(self, sums: Sequence[str] | Mapping[str, Tensor] = (_ONLY_SUM,), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(sums, str) or any(name == "total" or hasattr(self, name) for name in sums):
            raise ValueError(f"sums must list names that a metric does not use for anything else, got {sums!r}.")
        zeros = sums if isinstance(sums, Mapping) else dict.fromkeys(sums, float64_on_cpu(0))
        self._needs_float64 |= any(zero.dtype == torch.float64 for zero in zeros.values())
        self._device = self._place_for_states(torch.empty(0).device)
        # A MetricCollection merges metrics whose states are equal after one batch, such as two radii that happen to
        # tie. A state with a name of its own prevents that.
        counters = dict.fromkeys(("total", f"_identity_{uuid.uuid4().hex}"), torch.tensor(0))
        for name, zero in {**zeros, **counters}.items():
            self.add_state(name, zero.to(self.device, copy=True), dist_reduce_fx="sum")
        self._sums = tuple(zeros)
        self._needs_classes = is_ours(self.measure)  # a user's metric may be for any task
        self._batches_drawn = 0
        self._with_known_probes = ProbeCache().in_use

    @abstractmethod
    def measure(self, model: Model, x: Tensor, y: Tensor) -> Tensor | Mapping[str, Tensor]:
        """The method to override: a value for each sample, or a dict of those. To run a metric, call `update`.

        Gradients are on, and the model is frozen and in eval mode. `x` and `y` are copies, and are never empty.
        """

    def compute(self) -> Any:
        """The mean over all samples of what `measure` gave, or a dict of means. NaN if there were no samples."""
        means = {name: getattr(self, name) / self.total for name in self._sums}
        return means[_ONLY_SUM] if self._sums == (_ONLY_SUM,) else means

    def _find_model(self, model: Model) -> Model:
        return find_model(model)

    @torch.compiler.disable
    def update(self, model: Model, x: Tensor, y: Tensor) -> None:
        """Measure `model` on the inputs `x` with the labels `y`. It is probed once until the next `reset()`."""
        model = self._find_model(model)
        with lockstep(model):
            check_batch(x, y)
            if not len(x):
                return
            with (
                evaluation_guard(model, x, y.to(x.device)) as (x, y),
                self._with_known_probes(),
                nullcontext() if is_ours(self.measure) else following_up(),
            ):
                self._draw_afresh(x.device)
                measured = self.measure(model, x, y)
        self._add(measured, len(x))  # outside the guard, which restores a metric that is a part of the model

    def reset(self) -> None:
        """Start a new pass."""
        super().reset()
        self._with_known_probes = ProbeCache().in_use

    def _keep_results_of(self, twin: Any) -> None:
        """The monitor measures with copies. For a metric that holds more than the numbers which are logged."""

    def _draw_afresh(self, device: torch.device) -> None:
        """The guard puts the random state back, so a random model would repeat one draw in every batch."""
        self._batches_drawn += 1
        rank = torch.distributed.get_rank() if jit_distributed_available() else 0
        seed_global_generators(
            derive_seed(int(torch.randint(2**62, (), device="cpu")), rank, self._batches_drawn), device
        )

    def _add(self, measured: Tensor | Mapping[str, Tensor], count: int) -> None:
        values = measured if isinstance(measured, Mapping) else {_ONLY_SUM: measured}
        wanted = {name: (count, *getattr(self, name).shape) for name in self._sums}
        found = {name: tuple(rows.shape) if isinstance(rows, Tensor) else type(rows) for name, rows in values.items()}
        if found != wanted:
            raise ValueError(
                f"{type(self).__name__}.measure must return a tensor with one value for each sample, or a dict of "
                f"those with the keys given as sums=. Expected the shapes {wanted}, and got {found}."
            )
        if any(
            rows.is_floating_point() and not getattr(self, name).is_floating_point() for name, rows in values.items()
        ):
            raise TypeError("A sum of whole numbers would cut off the fractions. Give sums= floating-point zeros.")
        moved = {name: rows.detach().to(self.device) for name, rows in values.items()}
        sums = {name: rows.sum(dim=0, dtype=getattr(self, name).dtype) for name, rows in moved.items()}
        self._add_sums({**sums, "total": count})

    def _add_sums(self, sums: Mapping[str, Tensor | int]) -> None:
        for name, amount in sums.items():
            moved = amount.to(self.device) if isinstance(amount, Tensor) else amount
            # Not in place: a state that was reset in inference mode cannot be changed outside it.
            setattr(self, name, getattr(self, name) + moved)

    def _place_for_states(self, device: torch.device) -> torch.device:
        """They stay together, since `compute` combines them."""
        return float64_device(device) if self._needs_float64 else device

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> nn.Module:
        def move_only(state: Tensor) -> Tensor:
            # A module that is cast to bfloat16 would otherwise take the sums of its metrics along.
            moved = fn(state)
            return moved if moved.dtype == state.dtype else state.to(moved.device)

        target = fn(self.total.new_zeros(())).device
        if self._place_for_states(target) != target:
            return nn.Module._apply(self, move_only)  # a subclass's own buffers and modules, without the states
        return super()._apply(move_only, exclude_state)

    def persistent(self, mode: bool = False) -> None:
        """Choose whether the sums are saved in the `state_dict`."""
        # The identity state stays out, since no other instance could load it.
        self._persistent.update(dict.fromkeys((*self._sums, "total"), mode))

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw `compute()`, an earlier result `val` or a list of them, and return matplotlib's figure and axes."""
        import_extra("matplotlib.pyplot", "report")
        return self._plot(val, ax)
