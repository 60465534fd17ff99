"""Trial passes that show how a step can be run again, and that this gives the step's own scores."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._errors import DEPENDS_ON_BATCH, warn
from lightning_robust._logits import agree, find_logits, with_batch_axis
from lightning_robust.core.discovery.module_calls import Arguments, arguments_of
from lightning_robust.core.discovery.step_model import StepModel
from lightning_robust.core.discovery.step_runner import CannotFollowError
from lightning_robust.core.discovery.watch import ModuleCall
from lightning_robust.core.rows import rows_of_batch
from lightning_robust.core.torch_calls import tensors_in

_TRIAL_SIZE = 3


@dataclass
class Findings:
    """They hold for every batch on which the step takes the same path."""

    is_direct: bool = False
    """The user's own model, called on the inputs alone, is the step's function."""
    combiner: nn.Module | None = None
    needs_whole_batch: bool = False
    passes_detach: bool = False
    as_floats: float | None = None


def feeds_like_the_step(model: nn.Module, arguments: Arguments, first: ModuleCall) -> bool:
    """Whether `model`, called with `arguments`, gives the step's first network what the step gave it."""
    args, kwargs = arguments
    with suppress(Exception), torch.no_grad():
        seen = arguments_of(first.module, lambda: model(*map(_copied, args), **kwargs))
        own, others = list(tensors_in(first.arguments)), list(tensors_in(seen))
        return seen is not None and len(own) == len(others) and all(map(torch.equal, own, others))
    return False


def gives_the_scores(model: nn.Module, x: Tensor, expected: Tensor) -> bool:
    with suppress(Exception), torch.no_grad():
        return _is_close(model(x.clone()), expected)
    return False


class ReplayChecks:
    """Use it inside the guard. `expected` holds the step's own scores, unless chance has a part in them."""

    def __init__(self, model: StepModel, expected: Tensor | None, is_training: bool) -> None:
        self._model, self._replay, self._expected, self._is_training = model, model.replay, expected, is_training
        self._rows, self._is_whole = self._replay.spare_rows.flip(0)[:_TRIAL_SIZE], False

    def needs_whole_batch(self, is_known: bool) -> bool:
        """Ask this first. Refuses a step that gives other scores each time."""
        if len(self._rows) == len(self._replay.inputs):  # a trial has to differ from the batch in its size
            self._rows = self._rows[torch.arange(len(self._rows) + 1) % len(self._rows)]
        fails = False
        if not is_known:
            try:
                if self._matches(self._replay.inputs[self._rows]):
                    return False
            except Exception:
                fails = True
        self._rows, self._is_whole = self._replay.spare_rows, True
        if not self._matches(self._replay.inputs[self._rows]):
            raise CannotFollowError(
                "gives other scores each time that it runs, as with a random generator that the module does not hold"
            )
        if not (is_known or fails or self._is_training):
            warn(DEPENDS_ON_BATCH)
        return True

    def as_floats(self) -> float | None:
        """A step may divide its bytes by 255 whatever their type, or only if they are bytes."""
        inputs = self._replay.inputs
        for factor in () if inputs.is_floating_point() else (1.0, 1 / 255):
            self._replay.as_floats = self._replay.shown_as = factor
            with suppress(Exception):
                x = inputs[self._rows].to(torch.get_default_dtype()) * factor
                if self._matches(x) and self._has_gradient(x):
                    return factor
        self._replay.as_floats = None
        return None

    def passes_detach(self, first: ModuleCall | None) -> bool:
        """Whether the step's `detach` calls have to be left out. Refuses a step that cuts the gradient otherwise."""
        x = self._replay.inputs[self._rows]
        if not x.is_floating_point() or self._has_gradient(x):
            return False
        self._replay.passes_detach = True
        if self._has_gradient(x):
            return True
        if first is not None:  # a model that hides its own gradient is a matter for the attack
            arguments = arguments_of(first.module, lambda: self._scores(x.clone().requires_grad_()))
            if not any(tensor.requires_grad for tensor in tensors_in(arguments)):
                raise CannotFollowError(
                    "leaves no gradient between the batch and the model, as a cast to integers does"
                )
        return False

    def _scores(self, x: Tensor) -> Any:
        with rows_of_batch(self._rows, len(self._replay.inputs) if self._is_whole else None):
            return self._model(x)

    @torch.no_grad()
    def _matches(self, x: Tensor) -> bool:
        scores = self._scores(x)
        if self._expected is None:
            return len(with_batch_axis(find_logits(scores), len(x))) == len(x)
        return _is_close(scores, self._expected[self._rows])

    def _has_gradient(self, x: Tensor) -> bool:
        x = x.clone().requires_grad_()
        scores = find_logits(self._scores(x))
        return scores.requires_grad and _reaches(scores, x)


def _reaches(output: Tensor, leaf: Tensor) -> bool:
    """Under FSDP2 the parameters keep their gradients, so that an output has one whether or not the inputs do."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return False


def _is_close(output: Any, expected: Tensor) -> bool:
    scores = find_logits(output)
    return scores.squeeze().shape == expected.squeeze().shape and agree(scores.reshape(expected.shape), expected)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
