"""The state of random number generators, to compare it or to go back to it."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from lightning_robust.core.frameworks import is_instance
from lightning_robust.core.sharding import owning_module
from lightning_robust.core.user_code import values_named_by

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SETTINGS = frozenset({bool, int, float, str, tuple, type(None)})  # most attributes, which should cost little
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


class RandomState:
    """A snapshot of the global generators of Python, numpy and torch, and of any `generators` besides."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[Any] = ()) -> None:
        accesses: list[_Access] = [(random.getstate, random.setstate), (torch.get_rng_state, torch.set_rng_state)]
        if (numpy := sys.modules.get("numpy")) is not None:
            accesses.append((numpy.random.get_state, numpy.random.set_state))
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                accesses.append((partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device)))
        accesses += filter(None, map(_access_to, generators))
        self._saved = [(read, write, read()) for read, write in accesses]

    def restore(self) -> None:
        for _, write, state in self._saved:
            write(state)

    def has_advanced(self) -> bool:
        """Whether anything was drawn since the snapshot."""
        return not all(_is_same(read(), state) for read, _, state in self._saved)


@contextmanager
def forked_random_state(devices: Iterable[torch.device], generators: Iterable[Any] = ()) -> Iterator[None]:
    state = RandomState(devices, generators)
    try:
        yield
    finally:
        state.restore()


def generators_of(model: object) -> list[Any]:
    """Those that the model's modules hold as attributes, or that a function or its modules do."""
    named = values_named_by(model) if (owner := owning_module(model)) is None else [owner]
    modules = (part for module in named if isinstance(module, nn.Module) for part in module.modules())
    held = (value for part in modules for name, value in vars(part).items() if name not in _OF_EVERY_MODULE)
    return [value for value in chain(named, held) if type(value) not in _SETTINGS and is_generator(value)]


def is_generator(value: object) -> bool:
    return _access_to(value) is not None


def _access_to(generator: Any) -> _Access | None:
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return generator.getstate, generator.setstate
    if isinstance(generator, torch.Generator) or is_instance(generator, "numpy.random", "RandomState"):
        return generator.get_state, generator.set_state
    if is_instance(generator, "numpy.random", "Generator"):
        return partial(getattr, generator.bit_generator, "state"), partial(setattr, generator.bit_generator, "state")
    return None


def _is_same(first: Any, second: Any) -> bool:
    return (
        torch.equal(first, second) if isinstance(first, torch.Tensor) else pickle.dumps(first) == pickle.dumps(second)
    )
