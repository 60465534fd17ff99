"""A step as a model: it runs the step on other inputs, as far as the scores."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._batches import Path
from lightning_robust._guard import is_guarded
from lightning_robust._logits import with_batch_axis
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.dataflow import Scores
from lightning_robust.core.discovery.module_calls import arguments_of, around_calls
from lightning_robust.core.discovery.step_runner import (
    CannotFollowError,
    Point,
    Site,
    StepRun,
    StepRunner,
    results_of,
    site_of,
)
from lightning_robust.core.discovery.watch import Sites
from lightning_robust.core.random_state import RandomState, forked_random_state
from lightning_robust.core.rows import current_rows, in_passes_of_distinct_rows, runs_whole_batch
from lightning_robust.core.torch_calls import Function, name_of, reads_values, tensors_in


@dataclass
class Replay:
    """All that it takes to run a step again on one batch."""

    runner: StepRunner
    batch: Any
    input_path: Path
    inputs: Tensor
    indices: tuple[int, ...]
    scores: Scores
    sites: Sites
    spare_rows: Tensor
    """Labelled rows, whose other items stand in where it does not matter which."""
    random_state: RandomState | None = None
    """If set, every pass draws the same numbers, which are those that the real step will draw."""
    first_network: nn.Module | None = None
    combiner: nn.Module | None = None
    """If set, it gives the scores, from the arguments that the step has for `first_network`."""
    passes_detach: bool = False
    as_floats: float | None = None
    """If the inputs are whole numbers, the factor with which floats give the step the same scores."""
    shown_as: float = 1.0
    """The factor with which the model's caller sees whole-number inputs."""

    def step_inputs(self, x: Tensor) -> Tensor:
        """From the caller's units to the step's."""
        is_converted = self.as_floats is not None and x.is_floating_point() and self.as_floats != self.shown_as
        return x / self.shown_as * self.as_floats if is_converted else x  # type: ignore[operator]


class StepModel(nn.Module):
    """The function from inputs to scores that a step computes. Other attributes are those of the user's module.

    One instance serves batch after batch, so that what was built on it, such as its members, stays valid.
    """

    def __init__(self, replay: Replay, scope: nn.Module | None) -> None:
        super().__init__()
        self.users_module = replay.runner.module
        vars(self).update(replay=replay, scope=scope or replay.runner.module)

    replay: Replay
    scope: nn.Module
    """The part of the module in which members and dotted paths are looked for."""

    def __getattr__(self, name: str) -> Any:
        module = self._modules["users_module"]
        if name == "users_module":
            return module
        return getattr(module if hasattr(module, name) else self.scope, name)

    def forward(self, x: Tensor) -> Any:
        return in_passes_of_distinct_rows(self._one_pass, x)

    def _one_pass(self, x: Tensor) -> Any:
        replay, rows, size = self.replay, current_rows(len(x)), len(self.replay.inputs)
        x, is_whole = replay.step_inputs(x), runs_whole_batch()
        if rows is None:
            rows = replay.spare_rows[torch.arange(len(x), device=x.device) % len(replay.spare_rows)]
        if not is_whole:
            return self._run(take_rows(replay.batch, size, rows, {replay.input_path: x.clone()}), len(x))
        everyone = torch.arange(size, device=x.device)
        others = (
            replay.inputs if replay.inputs.dtype == x.dtype else replay.inputs.to(x.dtype) * (replay.as_floats or 1)
        )
        scores = self._run(
            take_rows(replay.batch, size, everyone, {replay.input_path: others.index_put((rows,), x)}), size
        )
        if (order := replay.scores.origin.rows) is not None and replay.combiner is None:
            rows = torch.zeros_like(everyone).index_put_((order.to(x.device),), everyone[: len(order)])[rows]
        return _rows_of(scores, rows)

    def _run(self, batch: Any, count: int) -> Any:
        replay = self.replay
        if replay.combiner is None or replay.first_network is None:
            return self._to_scores(batch, count)
        arguments = arguments_of(replay.first_network, lambda: self._to_scores(batch, count))
        assert arguments is not None
        return replay.combiner(*arguments[0], **arguments[1])

    def _to_scores(self, batch: Any, count: int) -> Any:
        replay, point = self.replay, self.replay.scores.point
        left_out = set(replay.sites.weight_changes)
        if is_guarded():  # outside, the parameters' gradients are the user's business
            left_out |= replay.sites.no_grads | (replay.sites.detaches if replay.passes_detach else set())
        run = _RunToPoint(point, left_out)
        generators = replay.runner.silencer.generators
        with ExitStack() as stack:
            if replay.random_state is not None:
                stack.enter_context(forked_random_state({replay.inputs.device}, generators))
                replay.random_state.restore()
            if isinstance(point.site.callee, nn.Module):
                stack.enter_context(around_calls(point.site.callee, after=run.note_return))
            replay.runner.run(run, batch, replay.indices)
        if not run.is_over:
            raise CannotFollowError(
                f"{replay.runner.name} took another path on changed inputs, and never reached its scores. Name the "
                'classifier with model="dotted.path".'
            )
        if point.item is None:
            return run.found
        return replay.scores.to_logits(with_batch_axis(run.found, count))


class _RunToPoint(StepRun):
    def __init__(self, point: Point, left_out: set[Site]) -> None:
        super().__init__()
        self.found: Any = None
        self._point, self._left_out = point, left_out
        self._callees = {point.site.callee, *(site.callee for site in left_out)}
        self._wants_gradients = torch.is_grad_enabled() and is_guarded()

    def note_return(self, module: nn.Module, _arguments: Any, output: Any) -> None:
        self._note(Site(module), output, list(tensors_in(output)))

    def _note(self, site: Site, result: Any, items: list[Tensor]) -> None:
        if not self.is_over and self.next_turn(site) == self._point.turn:
            self.found = result if self._point.item is None else items[self._point.item]
            self.stop()

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        site = site_of(func) if func in self._callees else None
        if site in self._left_out or func in _BACKWARD:
            return args[0]
        if reads_values(func) and name_of(func) in ("numpy", "array"):  # as for logging, where inputs have no gradient
            args = (args[0].detach(), *args[1:])
        if self._wants_gradients and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                result = func(*args, **(kwargs or {}))
        else:
            result = func(*args, **(kwargs or {}))
        if site == self._point.site:
            self._note(self._point.site, result, results_of(func, args, result))
        return result


_BACKWARD = (Tensor.backward, torch.autograd.backward)


def _rows_of(output: Any, rows: Tensor) -> Any:
    if isinstance(output, Mapping):
        return {key: _rows_of(value, rows) for key, value in output.items()}
    if isinstance(output, tuple | list):
        return [_rows_of(value, rows) for value in output]
    if isinstance(output, Tensor):
        return output[rows] if output.ndim else output
    return output.logits[rows] if hasattr(output, "logits") else output
