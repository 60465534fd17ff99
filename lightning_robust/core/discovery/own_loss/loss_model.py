"""A training step as a model: it runs the step on other inputs, and gives the loss that the step returns."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from lightning_robust.core.discovery.batch_inputs import BatchInputs
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.python_state import WeightMemory
from lightning_robust.core.discovery.silence import files_left_alone
from lightning_robust.core.discovery.step_runner import StepRun, StepRunner
from lightning_robust.core.guard import guard_without_copies
from lightning_robust.core.probe.traits import BatchLoss
from lightning_robust.core.random_state import RandomState, forked_random_state
from lightning_robust.core.rows import current_rows, in_passes_of_distinct_rows
from lightning_robust.core.shadowing import do_nothing
from lightning_robust.core.torch_calls import BACKWARD, Function, detached_for_numpy, is_in_place, tensors_in


class NoLossError(ValueError):
    """The step skips the batch."""


@dataclass
class LossReplay:
    """All that it takes to run a step to its end again on one batch.

    Attributes:
        batch: A copy, without its inputs.
        found: Its inputs as they came.
        inputs: A copy of those, in one tensor.
        in_training: The modules that are in training mode in the real step.
        random_state: Every pass draws the numbers that the real step will.
    """

    runner: StepRunner
    batch: Any
    found: BatchInputs
    inputs: Tensor
    indices: tuple[int, ...]
    in_training: list[nn.Module]
    random_state: RandomState

    def batch_with(self, inputs: Tensor) -> Any:
        return self.found.replaced(take_rows(self.batch, len(inputs), slice(None)), inputs)

    @contextmanager
    def as_in_the_real_step(self) -> Iterator[None]:
        """A detector gives its losses only in training mode. Buffers that this updates are copies for one pass."""
        wants_gradients = torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.enter_context(guard_without_copies(self.runner.module, self.inputs))
            stack.enter_context(torch.set_grad_enabled(wants_gradients))
            stack.enter_context(forked_random_state({self.inputs.device}, self.runner.silencer.generators))
            self.random_state.restore()
            for part in self.in_training:
                stack.callback(setattr, part, "training", part.training)
                part.training = True
            yield


def modules_in_training(root: nn.Module) -> list[nn.Module]:
    """But for dropout and batch norm, which attacks always find in eval mode."""
    parts = (part for part in root.modules() if not isinstance(part, _DropoutNd | _NormBase))
    return [part for part in parts if getattr(part, "training", False)]


class LossModel(BatchLoss):
    """Gives each input the loss of the whole batch, as `(B, 1)`. The batch's other samples stay clean."""

    def __init__(self, replay: LossReplay) -> None:
        super().__init__()
        self.users_module, self.replay = replay.runner.module, replay

    def forward(self, x: Tensor) -> Tensor:
        return in_passes_of_distinct_rows(self._one_pass, x)

    def _one_pass(self, x: Tensor) -> Tensor:
        replay, rows = self.replay, current_rows(len(x))
        assert rows is not None
        inputs, run = replay.inputs.to(x.dtype).index_copy(0, rows, x), _RunToEnd(self.users_module)
        with replay.as_in_the_real_step(), files_left_alone(lambda: True):
            try:
                replay.runner.run(run, replay.batch_with(inputs), replay.indices, on_metric=do_nothing)
            except Exception:  # after a backward pass, it may stem from what is silenced
                if not run.losses:
                    raise
        if (loss := total_loss(run.losses)) is None:
            raise NoLossError(f"{replay.runner.name} gives no loss for this batch.")
        return loss.expand(len(x), 1)


def total_loss(results: list[Any]) -> Tensor | None:
    """From what a step gave to its backward passes, or else from what it returned."""
    losses = [result.get("loss") if isinstance(result, Mapping) else result for result in results]
    sums = [loss.sum() for loss in losses if isinstance(loss, Tensor) and loss.is_floating_point()]
    return torch.stack(sums).sum() if sums else None


class _RunToEnd(StepRun):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._weights = WeightMemory(module)

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in BACKWARD:
            return self.note_backward(args[0])
        if is_in_place(func) and any(map(self._weights.holds, tensors_in(args[:1]))):
            return args[0]  # such as the update of an averaged copy
        return func(*detached_for_numpy(func, args), **(kwargs or {}))
