"""Checks that do not make the host wait for a GPU.

Reading a flag stalls the device's queue. So work goes ahead as if no rare case had come up, and its flags are read once
at the end. If one was set, the work is done again with each flag read on the spot, as it always is on a CPU. Errors,
warnings and results are therefore the CPU's.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from lightning_robust.core.errors import warn
from lightning_robust.core.shadowing import set_inside

_Result = TypeVar("_Result")

_WRONG_GUESS = ""


class _Attempt:
    def __init__(self, guesses: bool) -> None:
        self.guesses, self.met_rare_case = guesses, False
        self.effects: list[Callable[[], None]] = []
        self._unread: dict[torch.device, dict[str, Tensor]] = {}  # by the message of their warning

    def note(self, message: str, flag: Tensor) -> None:
        flags = self._unread.setdefault(flag.device, {})
        flags[message] = flags[message] | flag if message in flags else flag

    def run(self, compute: Callable[[], _Result]) -> _Result:
        with set_inside(_attempt, self):
            return compute()

    def conclude(self) -> bool:
        """Read the flags, and say whether the guesses were right. If so, give the warnings and have the effects."""
        for flags in self._unread.values():
            for message, is_set in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True):
                if is_set and message == _WRONG_GUESS:
                    return False
                if is_set:
                    self.effects.append(partial(warn, message))
        for effect in self.effects:
            effect()
        return True


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def rarely(flags: Tensor) -> bool:
    """Whether any of the flags is set. A speculation guesses that none is, so what follows must survive a wrong guess.

    It may raise or give nonsense, but not index out of range, which ends a CUDA process.
    """
    flag, attempt = flags.any(), _attempt.get()
    if attempt is None or flag.is_cpu:
        return bool(flag)
    if attempt.guesses:
        attempt.note(_WRONG_GUESS, flag)
        return False
    attempt.met_rare_case |= (is_set := bool(flag))
    return is_set


def expecting(expected: bool, flag: Tensor) -> bool:
    """The value of one flag, which a speculation guesses to be as `expected`."""
    return expected != rarely(~flag if expected else flag)


def warn_if(flags: Tensor, message: str) -> None:
    """If any is set. A speculation warns at its end, and repeats nothing for it."""
    if (attempt := _attempt.get()) is not None and not flags.is_cpu:
        attempt.note(message, flags.any())
    elif flags.any():
        warn(message)


def once_confirmed(effect: Callable[[], None]) -> None:
    """For what must not happen twice, nor after a wrong guess."""
    if (attempt := _attempt.get()) is not None and attempt.guesses:
        attempt.effects.append(effect)
    else:
        effect()


def outside_speculation() -> AbstractContextManager[None]:
    """For work whose result is kept, and so must not rest on a guess that is checked later."""
    return set_inside(_attempt, None)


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
                if guess.conclude():
                    raise
            else:
                if guess.conclude():
                    return result
        result = (checked := _Attempt(guesses=False)).run(compute)
        self._guesses = not checked.met_rare_case
        checked.conclude()
        return result
