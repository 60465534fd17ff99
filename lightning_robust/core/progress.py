"""A channel through which a long computation tells whoever started it how far it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from lightning_robust.core.shadowing import set_inside

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("progress_listener", default=None)


def report_progress(share_done: float) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(share_done)


def listen_to_progress(listener: Callable[[float], None] | None) -> AbstractContextManager[None]:
    return set_inside(_listener, listener)


def progress_of_part(part: int, parts: int) -> AbstractContextManager[None]:
    """Inside, progress is that of one of several equal parts of the work."""
    outer = _listener.get()
    return listen_to_progress(None if outer is None else lambda share_done: outer((part + share_done) / parts))
