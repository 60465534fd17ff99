"""A user's function `(model, x, y)` as an attack."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_robust.attacks._base import (
    Attack,
    AttackFunction,
    Outcome,
    early_stop_inside,
    held_to_budget,
    nested_attacks,
    search_with,
)
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import together_or_one_by_one
from lightning_robust.core.shadowing import shadowed
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import checked_space
from lightning_robust.tasks import Task
from lightning_robust.tasks.internal import checked_task, with_default_task


class _FunctionAttack(Attack):
    """It gets the user's own model, inside the guard. Its budget is its own business."""

    def __init__(self, function: AttackFunction) -> None:
        self.function = function

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        own_task = with_default_task(self.task) if "task" in vars(self) else nullcontext()
        with early_stop_inside(self.early_stop), own_task:
            return Outcome(together_or_one_by_one(partial(self._run, probed), x, y))

    def _run(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Tensor:
        # A guard of its own, so that nothing it does to the model or the batch reaches the verdict.
        with evaluation_guard(probed.model, x, y) as copies, _with_passing_gradients(probed) as model:
            result = self.function(model, *copies)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise ValueError(f"The attack {self.function!r} must return a tensor shaped like x, {tuple(x.shape)}.")
        return result.detach().to(x.device, x.dtype)


@contextmanager
def _with_passing_gradients(probed: ProbedModel) -> Iterator[Model]:
    """A module stays the same object, since a function may reach into it."""

    def passing(forward: Model, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        with probed.passing_gradients():
            return forward(x.clone(), *args, **kwargs)

    if probed.passing_gradients is nullcontext:
        yield probed.model
    elif isinstance(probed.model, nn.Module):
        with shadowed(probed.model, "forward", partial(passing, probed.model.forward)):
            yield probed.model
    else:
        yield partial(passing, probed.model)


def as_attack(
    attack: Attack | AttackFunction, user: str, space: InputSpace | None = None, task: Task | None = None
) -> Attack:
    """Check an `attack` argument. A `space` or a `task` replaces the attack's own."""
    if isinstance(attack, type) or not callable(attack) or not _takes_three_arguments(attack):
        raise TypeError(
            f"{user} needs an attack such as PGD(eps=8 / 255), or a function (model, x, y); got {attack!r}."
        )
    if hasattr(attack, "supported_mode"):
        raise TypeError(
            f"{user} got an attack of torchattacks, which holds a model of its own. Name it instead, as in "
            f'TorchAttack("{type(attack).__name__}", eps=8 / 255).'
        )
    attack = attack if isinstance(attack, Attack) else _FunctionAttack(attack)
    if task is not None:
        attack = attack._replace(task=checked_task(task))
        for part in nested_attacks(attack):
            part._check_task()
    return attack if space is None else attack._replace(space=checked_space(space))


def _takes_three_arguments(function: AttackFunction) -> bool:
    try:
        inspect.signature(function).bind("model", "x", "y")
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        pass
    return True


def run_attack(attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
    """For a caller that is inside the guard already, and has checked the inputs and probed the model."""
    if type(attack).__call__ is Attack.__call__:
        return search_with(attack, probed, x, y)
    return Outcome(held_to_budget(attack, x, _FunctionAttack(attack)._search(probed, x, y).inputs))
