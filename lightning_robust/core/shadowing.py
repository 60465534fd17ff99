"""Putting something in place of a module's method, or of a context variable's value, for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Value = TypeVar("_Value")


@contextmanager
def shadowed(owner: object, name: str, replacement: object) -> Iterator[None]:
    """What the instance itself held under that name, as after `torch.compile`, comes back afterwards."""
    had_one, previous = name in vars(owner), vars(owner).get(name)
    vars(owner)[name] = replacement
    try:
        yield
    finally:
        if had_one:
            vars(owner)[name] = previous
        else:
            del vars(owner)[name]


@contextmanager
def set_inside(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class ProcessWideChange:
    """The first to enter makes the change and the last to leave undoes it, in whatever order threads do so."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change, self._undo, self._lock, self._entered = change, ExitStack(), threading.Lock(), 0

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with self._lock:
            if not self._entered:
                self._undo.enter_context(self._change())
            self._entered += 1
        try:
            yield
        finally:
            with self._lock:
                self._entered -= 1
                if not self._entered:
                    self._undo.close()


def do_nothing(*_: object, **__: object) -> None:
    pass


def put_back(owner: object, name: str, previous: object) -> None:
    if previous is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = previous
