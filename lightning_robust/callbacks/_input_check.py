"""Noticing that a step prepares its inputs itself, so that the monitor measures another function than the user runs."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._errors import warn


class InputCheck:
    """Watches what `model` is called with, from now until `close`."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self._x = x.clone()
        self._matches: list[bool] = []
        self._handle = model.register_forward_pre_hook(self._note, prepend=True)

    @classmethod
    def start(cls, module: nn.Module, model: object, x: Tensor) -> "InputCheck | None":
        """`None` for compiled code, which would keep the hook for good."""
        is_compiled = getattr(module, "_compiler_ctx", None) or getattr(model, "_compiled_call_impl", None)
        if is_compiled or not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            return None
        return cls(model, x)

    def close(self) -> None:
        self._handle.remove()

    def report(self) -> None:
        if self._matches and not any(self._matches):
            warn(
                "The module's step changes the inputs before it calls the model, and RobustnessMonitor cannot see "
                "that, so it measures another function. Move that work, such as normalisation, into forward()."
            )

    def _note(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            self._matches.append(torch.equal(args[0].flatten(), self._x.flatten().to(args[0])))
