"""Speculation on work that calls a model, whose passes are made again after a wrong guess."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_robust.core.random_state import RandomState, generators_of
from lightning_robust.core.sharding import is_sharded, owning_module
from lightning_robust.core.speculation import Speculation

_Result = TypeVar("_Result")

_by_model: WeakKeyDictionary[Any, dict[type, Speculation]] = WeakKeyDictionary()


def speculate(compute: Callable[[], _Result], model: object, x: Tensor, speculation: Speculation | type) -> _Result:
    """Each attempt gets the same random numbers. The work's class stands for a speculation kept with the model."""
    if x.is_cpu or _may_be_sharded(model):
        return compute()
    start = RandomState({x.device}, generators_of(model))

    def from_the_start() -> _Result:
        start.restore()
        return compute()

    if not isinstance(speculation, Speculation):
        speculation = _speculations_of(model).setdefault(speculation, Speculation())
    return speculation.run(from_the_start)


def _may_be_sharded(model: object) -> bool:
    """Ranks that share a model have to make the same passes. A plain function does not show its modules."""
    if owning_module(model) is None:
        return torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_sharded(model)


def _speculations_of(model: object) -> dict[type, Speculation]:
    try:
        return _by_model.setdefault(getattr(model, "__self__", model), {})
    except TypeError:  # it has no hash or no weak reference
        return {}
