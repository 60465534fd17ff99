"""Seeing a module's calls, and ending a pass at one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_robust._shadowing import shadowed
from lightning_robust._sharding import is_shard_unit

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def around_calls(
    module: nn.Module,
    before: Callable[[nn.Module, Arguments], None] | None = None,
    after: Callable[[nn.Module, Arguments, Any], None] | None = None,
) -> Iterator[None]:
    """Either callback may raise. This replaces `forward`, since a hook would miss a direct call of it."""
    before, after = before or _do_nothing, after or _do_nothing
    if is_shard_unit(module):  # outside FSDP2's own hooks, which have to run in pairs
        with (
            module.register_forward_pre_hook(lambda m, *call: before(m, call), prepend=True, with_kwargs=True),
            module.register_forward_hook(lambda m, *call: after(m, call[:2], call[2]), with_kwargs=True),
        ):
            yield
        return
    forward = module.forward

    def watched_forward(*args: Any, **kwargs: Any) -> Any:
        before(module, (args, kwargs))
        output = forward(*args, **kwargs)
        after(module, (args, kwargs), output)
        return output

    # Others read the name, to tell a module that has no forward, and the signature.
    watched_forward.__qualname__, vars(watched_forward)["__wrapped__"] = getattr(forward, "__qualname__", ""), forward
    with shadowed(module, "forward", watched_forward):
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


def _do_nothing(*_: Any) -> None:
    pass
