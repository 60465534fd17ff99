"""Trial passes that show how a step can be run again, and that this gives the step's own scores."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.discovery.module_calls import arguments_of
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.discovery.replay.step_plan import StepPlan, is_close
from lightning_robust.core.discovery.step_runner import CannotFollowError
from lightning_robust.core.discovery.watch.step_watch import ModuleCall
from lightning_robust.core.errors import DEPENDS_ON_BATCH, warn
from lightning_robust.core.logits import find_logits, with_batch_axis
from lightning_robust.core.probe.graph import reaches
from lightning_robust.core.probe.straight_through import StraightThrough
from lightning_robust.core.rows import rows_of_batch
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.torch_calls import tensors_in

_TRIAL_SIZE = 3


def check_replay(plan: StepPlan, model: StepModel, is_training: bool) -> None:
    """Completes the plan's findings. Use it inside the guard."""
    is_random = plan.network_draws or (plan.draws and not is_training)
    checks = _Trials(model, None if is_random else _own_scores(plan, len(model.replay.inputs)), is_training)
    plan.findings.needs_whole_batch = checks.needs_whole_batch(is_known=plan.draws and is_training)
    checks.find_floats()
    checks.find_gradient(plan.first_call)


@torch.no_grad()
def _own_scores(plan: StepPlan, size: int) -> Tensor:
    """With a row for each sample of the batch."""
    scores = plan.prediction.scores
    if plan.findings.combiner is not None and plan.first_call is not None:
        args, kwargs = plan.first_call.arguments
        values = find_logits(plan.findings.combiner(*args, **kwargs))
    else:
        values = with_batch_axis(scores.to_logits(scores.value), size)
    rows = scores.origin.rows
    return values if rows is None else values.new_zeros(size, *values.shape[1:]).index_put_((rows,), values)


class _Trials:
    """`expected` holds the step's own scores, unless chance has a part in them."""

    def __init__(self, model: StepModel, expected: Tensor | None, is_training: bool) -> None:
        self._model, self._replay, self._expected, self._is_training = model, model.replay, expected, is_training
        self._findings = model.replay.plan.findings
        self._rows, self._is_whole = self._replay.spare_rows.flip(0)[:_TRIAL_SIZE], False

    def needs_whole_batch(self, is_known: bool) -> bool:
        """Ask this first. Refuses a step that gives other scores each time."""
        if len(self._rows) == len(self._replay.inputs):  # a trial has to differ from the batch in its size
            self._rows = self._rows[torch.arange(len(self._rows) + 1, device=self._rows.device) % len(self._rows)]
        fails = False
        if not is_known:
            try:
                if self._matches(self._replay.inputs[self._rows]):
                    return False
            except Exception:
                fails = True
        self._rows, self._is_whole = self._replay.spare_rows.flip(0)[:_TRIAL_SIZE], True
        if not self._spares_networks() and not self._matches(self._replay.inputs[self._rows]):
            raise CannotFollowError(
                "gives other scores each time that it runs, as with a random generator that the module does not hold"
            )
        is_reordered = self._replay.plan.prediction.scores.origin.rows is not None
        if not (is_known or fails or is_reordered or self._is_training):
            warn(DEPENDS_ON_BATCH)
        return True

    def _spares_networks(self) -> bool:
        plan, size = self._replay.plan, len(self._replay.inputs)
        if self._expected is None or plan.prediction.scores.origin.rows is not None or is_sharded(self._model):
            return False
        self._findings.spares_networks = len(self._rows) < size
        with suppress(Exception):
            if self._findings.spares_networks and self._matches(self._replay.inputs[self._rows]):
                return True
        self._findings.spares_networks = False
        return False

    def find_floats(self) -> None:
        """A step may divide its bytes by 255 whatever their type, or only if they are bytes."""
        inputs = self._replay.inputs
        for factor in () if inputs.is_floating_point() else (1.0, 1 / 255):
            self._findings.as_floats = self._replay.shown_as = factor
            with suppress(Exception):
                x = inputs[self._rows].to(torch.get_default_dtype()) * factor
                if self._matches(x) and self._has_gradient(x):
                    return
        self._findings.as_floats = None

    def find_gradient(self, first: ModuleCall | None) -> None:
        """Refuses a step that cuts the gradient in a way that attacks cannot pass."""
        x = self._replay.inputs[self._rows]
        if not x.is_floating_point() or self._has_gradient(x):
            return
        self._findings.passes_detach = True
        if first is not None and not self._has_gradient(x):  # a model that hides its own is a matter for the attack
            with StraightThrough() as passage:
                arguments = arguments_of(first.module, lambda: self._scores(x.clone().requires_grad_()))
                if not any(map(passage.has_gradient, tensors_in(arguments))):
                    raise CannotFollowError("has no gradient from the batch to the model, as after a lookup")

    def _scores(self, x: Tensor) -> Any:
        with rows_of_batch(self._rows, len(self._replay.inputs) if self._is_whole else None):
            return self._model(x)

    @torch.no_grad()
    def _matches(self, x: Tensor) -> bool:
        scores = self._scores(x)
        if self._expected is None:
            return len(with_batch_axis(find_logits(scores), len(x))) == len(x)
        return is_close(scores, self._expected[self._rows])

    def _has_gradient(self, x: Tensor) -> bool:
        x = x.clone().requires_grad_()
        scores = find_logits(self._scores(x))
        # Under FSDP2 the parameters keep their gradients, so that the scores have one whether or not the inputs do.
        return reaches(scores, x)
