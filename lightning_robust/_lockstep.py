"""An error in place of a hang, when the ranks of a sharded model stop making the same passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_robust._sharding import is_shard_unit, owning_module, reshard

_watched: ContextVar[frozenset[nn.Module]] = ContextVar("watched_units", default=frozenset())
_DONE, _FAILED = -1, -2


@contextmanager
def lockstep(model: object) -> Iterator[None]:
    """Under FSDP2, ranks compare what they are about to do before each forward and backward pass, and at the end."""
    module = owning_module(model)
    units = [] if module is None else [unit for unit in _outermost_units(module) if unit not in _watched.get()]
    if module is None or not units:
        yield
        return
    roll_call = _RollCall(module)
    with ExitStack() as stack:
        stack.callback(_watched.reset, _watched.set(_watched.get().union(*(unit.modules() for unit in units))))
        for number, unit in enumerate(units):
            # In front of FSDP2's own hooks, which start the collectives.
            stack.enter_context(unit.register_forward_pre_hook(partial(roll_call.announce, 2 * number), prepend=True))
            stack.enter_context(unit.register_forward_hook(partial(roll_call.watch, 2 * number + 1), prepend=True))
        try:
            yield
        except Exception:
            with suppress(RuntimeError):  # this rank's own error says more
                roll_call.announce(_FAILED)
            raise
        roll_call.announce(_DONE)


def _outermost_units(module: nn.Module) -> list[nn.Module]:
    if is_shard_unit(module):
        return [module]
    return list(dict.fromkeys(unit for child in module.children() for unit in _outermost_units(child)))


class _RollCall:
    def __init__(self, module: nn.Module) -> None:
        if not any(hasattr(parameter, "device_mesh") for parameter in module.parameters()):
            reshard(module)  # only the shards know their ranks
        shard: Any = next((parameter for parameter in module.parameters() if hasattr(parameter, "device_mesh")), None)
        placements = [] if shard is None else enumerate(shard.placements)
        self._groups = [shard.device_mesh.get_group(axis) for axis, kind in placements if not kind.is_replicate()]
        self._device = "cpu" if shard is None else shard.device
        self._is_over = False

    def watch(self, event: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        leaves = tree_leaves(output) if not hasattr(output, "__dataclass_fields__") else list(vars(output).values())
        for tensor in leaves:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(self.announce, event))

    def announce(self, event: int, *_: Any) -> None:
        if self._is_over:
            return
        extremes = torch.tensor([event, -event], device=self._device)
        for group in self._groups:
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
        highest, lowest = int(extremes[0]), -int(extremes[1])
        self._is_over = highest != lowest or event < 0
        if highest != lowest:
            raise RuntimeError(
                "Another rank raised an error during this attack or metric: see its output."
                if lowest == _FAILED
                else "Under FSDP2 every pass is a collective, and the ranks no longer make the same passes. Give each "
                "rank at least one sample, and use an attack of this library or one with a fixed number of steps; or "
                'evaluate with strategy="ddp".'
            )
