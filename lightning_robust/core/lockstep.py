"""An error in place of a hang, when the ranks of a sharded model stop making the same passes."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from lightning_robust.core.collectives import collective_device
from lightning_robust.core.sharding import is_shard_unit, owning_module, reshard

_current: "ContextVar[_RollCall | None]" = ContextVar("roll_call", default=None)
_DONE, _FAILED, _ASKING = -1, -2, 2**30


@contextmanager
def lockstep(model: object) -> Iterator[None]:
    """Under FSDP2, ranks compare what they are about to do before each forward and backward pass, and at the end."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield
    elif (outer := _current.get()) is not None:
        outer.cover(model)
        yield
    else:
        with ExitStack() as hooks:
            roll_call = _RollCall(hooks)
            hooks.callback(_current.reset, _current.set(roll_call))
            roll_call.cover(model)
            try:
                yield
            except Exception:
                with suppress(RuntimeError):  # this rank's own error says more
                    roll_call.announce(_FAILED)
                raise
            roll_call.announce(_DONE)


def on_any_rank(flag: bool) -> bool:
    """Inside `lockstep`: whether a rank that shares the sharded model passes `True`. All of them have to ask."""
    roll_call = _current.get()
    return flag if roll_call is None else roll_call.compare(_ASKING, flag)


class _RollCall:
    def __init__(self, hooks: ExitStack) -> None:
        self._hooks = hooks
        self._covered: set[nn.Module] = set()
        self._groups: list[Any] = []
        self._device, self._events, self._is_over = torch.device("cpu"), itertools.count(), False

    def cover(self, model: object) -> None:
        module = owning_module(model)
        if module is None:  # a plain function shows its modules only by calling them
            self._hooks.enter_context(register_module_forward_pre_hook(self._cover_if_unit))
            return
        for part in module.modules():
            self._cover_if_unit(part)

    def _cover_if_unit(self, unit: nn.Module, *_: Any) -> None:
        if unit in self._covered or not is_shard_unit(unit):
            return
        self._covered.update(unit.modules())
        if not self._groups:
            self._find_ranks(unit)
        # In front of FSDP2's own hooks, which start the collectives.
        forward, backward = partial(self.announce, next(self._events)), partial(self._watch, next(self._events))
        self._hooks.enter_context(unit.register_forward_pre_hook(forward, prepend=True))
        self._hooks.enter_context(unit.register_forward_hook(backward, prepend=True))

    def _find_ranks(self, unit: nn.Module) -> None:
        if not any(hasattr(parameter, "device_mesh") for parameter in unit.parameters()):
            reshard(unit)  # only the shards know their ranks
        shard: Any = next((parameter for parameter in unit.parameters() if hasattr(parameter, "device_mesh")), None)
        if shard is not None:
            axes = [axis for axis, placement in enumerate(shard.placements) if not placement.is_replicate()]
            self._groups, self._device = [shard.device_mesh.get_group(axis) for axis in axes], shard.device

    def _watch(self, event: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        for tensor in tree_leaves(vars(output) if dataclasses.is_dataclass(output) else output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(self.announce, event))

    def announce(self, event: int, *_: Any) -> None:
        self.compare(event, False)

    def compare(self, event: int, flag: bool) -> bool:
        if self._is_over or not self._groups:
            return flag
        extremes = torch.tensor([event, -event, flag], device="cpu")
        for group in self._groups:
            extremes = extremes.to(collective_device(self._device, group))
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
        highest, negated_lowest, is_set = extremes.tolist()
        lowest = -negated_lowest
        self._is_over = highest != lowest or event < 0
        if highest != lowest:
            raise RuntimeError(
                "Another rank raised an error during this attack or metric: see its output."
                if lowest == _FAILED
                else "Under FSDP2 every pass is a collective, and the ranks no longer make the same passes. Give each "
                "rank at least one sample, pass the module and not a lambda, and use an attack of this library or one "
                'with a fixed number of steps; or evaluate with strategy="ddp".'
            )
        return bool(is_set)
