"""Acting once after each optimiser step that really changed the weights.

Lightning's own counters and hooks also count steps that a gradient scaler skipped, and LBFGS's inner evaluations. The
optimiser's post-hook does not, and it runs before weight averaging or a checkpoint can read the weights.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class OptimizerSteps:
    """Calls `action(optimizer)` with gradients and autocast off."""

    def __init__(self, action: Callable[[Optimizer], None], device_type: str, scaler: Any) -> None:
        self._action = action
        self._device_type = device_type
        self._scaler = scaler
        self._watched: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []
        self._depth = 0
        self._announced: dict[Optimizer, Tensor | float] = {}

    def watch(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            if optimizer in self._watched:
                continue
            self._watched.append(optimizer)
            try:
                self._handles.append(optimizer.register_step_pre_hook(self._enter))
                self._handles.append(optimizer.register_step_post_hook(self._leave))
            except AttributeError:
                continue  # a wrapper that skipped Optimizer.__init__ has no hooks; catch_up covers it

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def announce(self, optimizer: Optimizer) -> None:
        """Note that Lightning is about to step this optimiser."""
        if _has_gradients(optimizer):
            self._announced[optimizer] = self._scale()

    def catch_up(self) -> None:
        """At the end of a batch, act on announced steps that no hook reported and no overflow cancelled."""
        announced, self._announced = self._announced, {}
        for optimizer, scale in announced.items():
            if self._scale() >= scale:
                self._act(optimizer)

    def _enter(self, *_: Any) -> None:
        self._depth += 1

    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth:  # a subclass called super().step()
            return
        self._announced.pop(optimizer, None)
        # A fused optimiser is called after an overflow too, and skips the update itself.
        if not getattr(optimizer, "found_inf", False) and _has_gradients(optimizer):
            self._act(optimizer)

    def _act(self, optimizer: Optimizer) -> None:
        with torch.no_grad(), torch.autocast(self._device_type, enabled=False):
            self._action(optimizer)

    def _scale(self) -> Tensor | float:
        """It stays on the device, where `get_scale()` would wait for it in every step."""
        if self._scaler is None:
            return 1.0
        return self._scaler.scale(torch.ones((), dtype=torch.float32, device=self._device_type))


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
