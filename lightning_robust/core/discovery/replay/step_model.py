"""A step as a model: it runs the step on other inputs, as far as the scores."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_reader import Path
from lightning_robust.core.discovery.module_calls import arguments_of, around_calls, on_fewer_rows
from lightning_robust.core.discovery.replay.step_plan import StepPlan
from lightning_robust.core.discovery.step_runner import (
    Point,
    Site,
    StepRun,
    results_of,
    site_of,
)
from lightning_robust.core.guard import is_guarded
from lightning_robust.core.logits import with_batch_axis
from lightning_robust.core.random_state import RandomState, forked_random_state
from lightning_robust.core.rows import current_rows, in_passes_of_distinct_rows, runs_whole_batch
from lightning_robust.core.torch_calls import BACKWARD, Function, detached_for_numpy, name_of, tensors_in


@dataclass
class Replay:
    """All that it takes to run a step again on one batch."""

    plan: StepPlan
    batch: Any
    input_path: Path
    inputs: Tensor
    indices: tuple[int, ...]
    spare_rows: Tensor
    """Labelled rows, whose other items stand in where it does not matter which."""
    random_state: RandomState | None
    """If set, every pass draws the same numbers, which are those that the real step will draw."""
    shown_as: float = 1.0
    """The factor with which the model's caller sees whole-number inputs as floats."""

    def for_the_step(self, x: Tensor) -> Tensor:
        factor = self.plan.findings.as_floats
        return x if factor in (None, self.shown_as) or not x.is_floating_point() else x / self.shown_as * factor

    def inputs_with(self, rows: Tensor | slice, x: Tensor) -> Tensor:
        """The whole batch's inputs as the step takes them, with the caller's `x` in these rows."""
        inputs = self.inputs.clone()
        if x.dtype != inputs.dtype:
            inputs = inputs.to(x.dtype) * (self.plan.findings.as_floats or 1)
        inputs[rows] = self.for_the_step(x)
        return inputs


class StepModel(nn.Module):
    """The function from inputs to scores that a step computes. Other attributes are those of the user's module.

    One instance serves batch after batch, so that what was built on it, such as its members, stays valid.
    """

    replay: Replay
    scope: nn.Module
    """The part of the module in which members and dotted paths are looked for."""

    def __init__(self, replay: Replay, scope: nn.Module | None) -> None:
        super().__init__()
        self.users_module = replay.plan.runner.module
        vars(self).update(replay=replay, scope=self.users_module if scope is None else scope)  # no second registration

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("users_module")
        if module is None:
            raise AttributeError(name)
        return module if name == "users_module" else getattr(module if hasattr(module, name) else self.scope, name)

    def forward(self, x: Tensor) -> Any:
        return in_passes_of_distinct_rows(self._one_pass, x)

    def _one_pass(self, x: Tensor) -> Any:
        replay, rows = self.replay, current_rows(len(x))
        if rows is None:
            rows = replay.spare_rows[torch.arange(len(x), device=x.device) % len(replay.spare_rows)]
        if not runs_whole_batch():
            return self._run(rows, replay.for_the_step(x).clone())
        everyone = torch.arange(len(replay.inputs), device=x.device)
        with ExitStack() as stack:
            if replay.plan.findings.spares_networks:
                # The fast path needs the same calls in each pass.
                part = rows if len(rows) < len(everyone) else everyone
                stack.enter_context(on_fewer_rows(replay.plan.networks, len(everyone), part, _places(part, everyone)))
            scores = self._run(everyone, replay.inputs_with(rows, x))
        if (order := replay.plan.prediction.scores.origin.rows) is None:
            return _rows_of(scores, rows, len(everyone))
        return _rows_of(scores, _places(order.to(x.device), everyone)[rows], len(order))

    def _run(self, rows: Tensor, x: Tensor) -> Any:
        replay, plan = self.replay, self.replay.plan
        batch = take_rows(replay.batch, len(replay.inputs), rows, {replay.input_path: x})
        if plan.findings.combiner is None or plan.first_call is None:
            return self._to_scores(batch, len(x))
        arguments = arguments_of(plan.first_call.module, lambda: self._to_scores(batch, len(x)))
        assert arguments is not None
        return plan.findings.combiner(*arguments[0], **arguments[1])

    def _to_scores(self, batch: Any, count: int) -> Any:
        replay, plan = self.replay, self.replay.plan
        scores, left_out = plan.prediction.scores, set(plan.sites.weight_changes)
        if is_guarded():  # outside, the parameters' gradients are the user's business
            left_out |= plan.sites.no_grads | (plan.sites.detaches if plan.findings.passes_detach else set())
        run = _RunToPoint(scores.point, left_out, plan.sites.on_inputs if plan.sites.changes_in_place else set())
        with ExitStack() as stack:
            if replay.random_state is not None:
                stack.enter_context(forked_random_state({replay.inputs.device}, plan.runner.silencer.generators))
                replay.random_state.restore()
            if isinstance(scores.point.site.callee, nn.Module):
                stack.enter_context(around_calls(scores.point.site.callee, after=run.note_return))
            plan.runner.run(run, batch, replay.indices)
        if not run.is_over:
            raise ValueError(
                f"{plan.runner.name} took another path on changed inputs, and never reached its scores. Name the "
                'classifier with model="dotted.path".'
            )
        return run.found if scores.point.item is None else scores.to_logits(with_batch_axis(run.found, count))


class _RunToPoint(StepRun):
    """At the sites in `copying`, autograd saves copies, since code that expects no gradient may work in place."""

    def __init__(self, point: Point, left_out: set[Site], copying: set[Site]) -> None:
        super().__init__()
        self.found: Any = None
        self._point, self._left_out, self._copying = point, left_out, copying
        self._callees = {point.site.callee, *(site.callee for site in left_out | copying)}
        self._wants_gradients = torch.is_grad_enabled() and is_guarded()

    def note_return(self, module: nn.Module, _arguments: Any, output: Any) -> None:
        self._note(Site(module), output, list(tensors_in(output)))

    def _note(self, site: Site, result: Any, items: list[Tensor]) -> None:
        if not self.is_over and self.count_call(site) == self._point.ordinal:
            self.found = result if self._point.item is None else items[self._point.item]
            self.stop()

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        site = site_of(func) if func in self._callees else None
        if site in self._left_out or func in BACKWARD:
            return args[0]
        args = detached_for_numpy(func, args)
        with ExitStack() as stack:
            if self._wants_gradients and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            if site in self._copying:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.clone, lambda copy: copy))
                func = _select_each if name_of(func) == "unbind" else func
            result = func(*args, **(kwargs or {}))
        if site == self._point.site:
            self._note(self._point.site, result, results_of(func, args, result))
        return result


def _select_each(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Like `unbind`, whose results autograd forbids to change."""
    return tuple(input.select(dim, index) for index in range(input.shape[dim]))


def _places(rows: Tensor, everyone: Tensor) -> Tensor:
    """For each sample of the batch, its place in `rows`, or 0."""
    return torch.zeros_like(everyone).index_put_((rows,), everyone[: len(rows)])


def _rows_of(output: Any, rows: Tensor, size: int) -> Any:
    """A run that ended inside a spared network has only these rows anyway."""

    def take(tensor: Tensor) -> Tensor:
        return tensor[rows if tensor.shape[:1] == (size,) else slice(None)] if tensor.ndim else tensor

    return tree_map_only(Tensor, take, getattr(output, "logits", output))
