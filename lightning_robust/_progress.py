"""A channel through which a long computation tells whoever started it how far it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("progress_listener", default=None)


def report_progress(share_done: float) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(share_done)


@contextmanager
def listen_to_progress(listener: Callable[[float], None] | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
