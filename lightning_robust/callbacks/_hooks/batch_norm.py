"""Measuring batch norm's running statistics anew, by running the module's own step on its latest batches."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_robust.callbacks._hooks.copies import copied_batch, copied_weights
from lightning_robust.core.collectives import summed_over_ranks
from lightning_robust.core.discovery.follower import own_step
from lightning_robust.core.discovery.module_calls import Arguments, around_calls
from lightning_robust.core.discovery.silence import Silencer, files_left_alone
from lightning_robust.core.discovery.step_runner import StepRun, StepRunner
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.precision import in_float64
from lightning_robust.core.random_state import forked_random_state
from lightning_robust.core.shadowing import do_nothing, shadowed
from lightning_robust.core.sharding import reshard

_BATCHES_KEPT = 10  # about what batch norm's default momentum remembers


def tracking_layers(module: nn.Module) -> list[Any]:
    """The batch norms whose statistics follow the data in train mode."""
    norms = (part for part in module.modules() if isinstance(part, _BatchNorm))
    return [norm for norm in norms if norm.track_running_stats and norm.running_var is not None and norm.momentum != 0]


@dataclass
class _Step:
    """What it takes to run one training step again, as far as its last batch norm."""

    batch: Any
    batch_idx: int
    in_training: list[nn.Module]
    counts_before: dict[Any, Tensor]
    calls: dict[Any, Tensor] = field(default_factory=dict)
    has_ended: bool = False

    def count_calls(self, has_ended: bool) -> None:
        self.calls = {layer: layer.num_batches_tracked - before for layer, before in self.counts_before.items()}
        self.has_ended = has_ended


class BatchNormStatistics:
    """Keeps the latest batches as the step got them, so adversarial training keeps its adversarial statistics.

    Attributes:
        are_stale: Whether weights have changed since the statistics were measured.
    """

    def __init__(self) -> None:
        self.are_stale = False
        self._steps: deque[_Step] = deque(maxlen=_BATCHES_KEPT)

    def begin_step(self, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._steps and self._steps[-1].batch_idx == batch_idx:  # LBFGS runs a step several times
            self._steps.pop()
        counts = {layer: layer.num_batches_tracked.clone() for layer in tracking_layers(module)}
        self._steps.append(_Step(copied_batch(batch), batch_idx, [m for m in module.modules() if m.training], counts))

    def see_loss(self) -> None:
        """The passes that other callbacks make after the loss are no part of the step."""
        self._steps[-1].count_calls(has_ended=True)

    def end_step(self, is_over: bool = True) -> None:
        """For a step that showed no loss."""
        if self._steps and not self._steps[-1].has_ended:
            self._steps[-1].count_calls(is_over)

    def forget_batches(self) -> None:
        self._steps.clear()

    @torch.compiler.disable
    def measure(self, module: LightningModule) -> None:
        """Set the statistics to their mean over the kept batches of all ranks. Every rank has to call it."""
        self.end_step(is_over=False)  # under manual optimisation, this runs inside the step
        layers, step = tracking_layers(module), own_step(module, "training_step")
        if not layers or step is None:
            return
        runner = StepRunner(module, "training_step", step, Silencer(module, [step]), as_in_training=False)
        # For each layer, rows for the values seen, and for that count times the mean and the variance.
        sums = {layer: in_float64(layer.running_var).new_zeros(3, layer.num_features) for layer in layers}
        with lockstep(module):
            for kept in self._steps:
                _add_statistics(module, runner, kept, sums)
        reshard(module)
        totals = summed_over_ranks(list(sums.values())) if module.trainer.world_size > 1 else sums.values()
        for layer, total in zip(layers, totals, strict=True):
            for buffer, measured in zip((layer.running_mean, layer.running_var), total[1:] / total[0], strict=True):
                renewed = torch.where(measured.isfinite(), measured, in_float64(buffer)).to(buffer.dtype)
                # Through data, as batch norm itself writes them: a backward pass may still be to come.
                buffer.data.copy_(renewed)


class _Replay(StepRun):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.backward and not args[0].requires_grad:  # the guard has frozen the weights
            return None
        return func(*args, **(kwargs or {}))


def _add_statistics(module: LightningModule, runner: StepRunner, step: _Step, sums: dict[Any, Tensor]) -> None:
    counts = torch.stack(list(step.calls.values())).tolist() if step.calls else []
    expected = {layer: calls for layer, calls in zip(step.calls, counts, strict=True) if calls > 0 and layer in sums}
    run, seen = _Replay(), []

    def add(layer: Any, _arguments: Arguments, output: Tensor) -> None:
        if not layer.training or run.is_over:
            return
        row = in_float64(torch.stack([torch.ones_like(layer.running_var), layer.running_mean, layer.running_var]))
        sums[layer] += output.numel() // layer.num_features * row
        seen.append(layer)
        if len(seen) == sum(expected.values()):
            run.stop()

    if not expected:
        return
    with evaluation_guard(module), ExitStack() as stack:
        stack.enter_context(forked_random_state((), runner.silencer.generators))
        stack.enter_context(copied_weights(module))
        stack.enter_context(files_left_alone(lambda: True))
        stack.enter_context(module.trainer.precision_plugin.forward_context())
        for part in step.in_training:
            part.training = True
        for layer in expected:  # the guard's copies of the buffers then hold the statistics of one call
            stack.enter_context(shadowed(layer, "momentum", 1.0))
            stack.enter_context(around_calls(layer, after=add))
        try:
            runner.run(run, copied_batch(step.batch), (step.batch_idx,), on_metric=do_nothing)
        except Exception as error:
            if set(seen) != set(expected):
                raise ValueError(
                    f"After changing the weights, a callback runs {runner.name} again to renew batch norm's "
                    f"statistics, and that raised {error!r}. Let the step run its networks before it needs the "
                    "gradients of their weights, or hold the statistics fixed with eval() on the batch norms."
                ) from error
