"""Seeing a module's calls, and ending a pass at one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust.core.shadowing import do_nothing, shadowed
from lightning_robust.core.sharding import is_shard_unit

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def around_calls(
    module: nn.Module,
    before: Callable[[nn.Module, Arguments], None] | None = None,
    after: Callable[[nn.Module, Arguments, Any], None] | None = None,
) -> Iterator[None]:
    """Either callback may raise. This replaces `forward`, since a hook would miss a direct call of it."""
    before, after = before or do_nothing, after or do_nothing
    if is_shard_unit(module):  # outside FSDP2's own hooks, which have to run in pairs
        with (
            module.register_forward_pre_hook(lambda m, *call: before(m, call), prepend=True, with_kwargs=True),
            module.register_forward_hook(lambda m, *call: after(m, call[:2], call[2]), with_kwargs=True),
        ):
            yield
        return
    with shadowed(module, "forward", _WatchedForward(module, before, after)):
        yield


class _WatchedForward:
    """A step may copy or save its network. The copy then gets its own `forward`, and not a call of the original's."""

    def __init__(self, module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> None:
        self._module, self._before, self._after = module, before, after
        # Others read the name, to tell a module that has no forward, and the signature.
        self.__wrapped__, self.__qualname__ = module.forward, getattr(module.forward, "__qualname__", "")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._before(self._module, (args, kwargs))
        output = self.__wrapped__(*args, **kwargs)
        self._after(self._module, (args, kwargs), output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)  # of torch and Python alone, so that it loads without this library


@contextmanager
def on_fewer_rows(networks: Iterable[nn.Module], size: int, rows: Tensor | slice, places: Tensor) -> Iterator[None]:
    """The networks compute only these `rows` of a batch of `size`. Row `i` of what they return is their `places[i]`-th.

    A step's own code is cheap beside them, and may need all samples, if only to draw the same random numbers.
    """
    is_inside, count = False, len(range(size)[rows]) if isinstance(rows, slice) else len(rows)

    def take(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.shape[:1] == (size,) else tensor

    def spread(tensor: Tensor) -> Tensor:
        return tensor.index_select(0, places) if tensor.shape[:1] == (count,) else tensor

    def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return forward(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, take, (args, kwargs))
        is_inside = True
        try:
            return tree_map_only(Tensor, spread, forward(*args, **kwargs))
        finally:
            is_inside = False

    with ExitStack() as stack:
        for network in networks:
            stack.enter_context(shadowed(network, "forward", partial(call, network.forward)))
        yield


class _Called(BaseException):
    """Not an Exception, so that user code lets it through."""


def arguments_of(module: nn.Module, run: Callable[[], object]) -> Arguments | None:
    """Those of the first call of `module` in `run`, which goes no further."""

    def stop(_: nn.Module, arguments: Arguments) -> None:
        raise _Called(arguments)

    try:
        with around_calls(module, stop), torch.compiler.set_stance("force_eager"):
            run()
    except _Called as call:
        return call.args[0]
    return None
