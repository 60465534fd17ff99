"""A channel through which metrics hand out the adversarial inputs that they would otherwise only count."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.core.shadowing import set_inside

ErrorListener = Callable[[Attack, Tensor, Tensor, Tensor], None]
"""Gets the attack, and of the samples that it broke, which may be none: the inputs, the attacked inputs, the labels."""

_listener: ContextVar[ErrorListener | None] = ContextVar("error_listener", default=None)


def listening_for_errors(listener: ErrorListener | None) -> AbstractContextManager[None]:
    return set_inside(_listener, listener)


def is_listened_to() -> bool:
    return _listener.get() is not None


def report_errors(attack: Attack, x: Tensor, attacked: Tensor, y: Tensor, broken: Tensor) -> None:
    """`broken` marks the samples that were right as they are, and are wrong after the attack."""
    if (listener := _listener.get()) is not None:
        listener(attack, x[broken], attacked[broken], y[broken])
