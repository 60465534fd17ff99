"""Checks that do not make the host wait for a GPU.

Reading a flag stalls the device's queue. So work goes ahead as if no rare case had come up, and its flags are read once
at the end. If one was set, the work is done again with each flag read on the spot, as it always is on a CPU. Errors,
warnings and results are therefore the CPU's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


@dataclass
class _Attempt:
    guesses: bool
    unread: dict[torch.device, Tensor] = field(default_factory=dict)
    met_rare_case: bool = False

    def has_guessed_wrong(self) -> bool:
        return any(map(bool, self.unread.values()))

    def run(self, compute: Callable[[], _Result]) -> _Result:
        token = _attempt.set(self)
        try:
            return compute()
        finally:
            _attempt.reset(token)


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def rarely(flags: Tensor) -> bool:
    """Whether any of the flags is set. A speculation guesses that none is, so what follows must survive a wrong guess.

    It may raise or give nonsense, but not index out of range, which ends a CUDA process.
    """
    flag, attempt = flags.any(), _attempt.get()
    if attempt is None or flag.is_cpu:
        return bool(flag)
    if attempt.guesses:
        attempt.unread[flag.device] = attempt.unread.get(flag.device, flag) | flag
        return False
    attempt.met_rare_case |= (is_set := bool(flag))
    return is_set


def expecting(expected: bool, flag: Tensor) -> bool:
    """The value of one flag, which a speculation guesses to be as `expected`."""
    return expected != rarely(~flag if expected else flag)


@contextmanager
def outside_speculation() -> Iterator[None]:
    """For work whose result is kept, and so must not rest on a guess that is checked later."""
    token = _attempt.set(None)
    try:
        yield
    finally:
        _attempt.reset(token)


def can_skip(flags: Tensor) -> bool:
    """For work that changes nothing where the flags are clear. Only on a CPU is looking cheaper than doing it."""
    return flags.is_cpu and not flags.any()


class Speculation:
    """Keep one for work that recurs. It stops guessing while the rare case keeps coming up."""

    _guesses = True

    def run(self, compute: Callable[[], _Result]) -> _Result:
        """`compute` may be called twice, so it has to leave no trace. Inside another speculation, it joins that."""
        if _attempt.get() is not None:
            return compute()
        if self._guesses:
            guess = _Attempt(guesses=True)
            try:
                result = guess.run(compute)
            except Exception:
                if not guess.has_guessed_wrong():
                    raise
            else:
                if not guess.has_guessed_wrong():
                    return result
        result = (checked := _Attempt(guesses=False)).run(compute)
        self._guesses = not checked.met_rare_case
        return result
