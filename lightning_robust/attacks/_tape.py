"""A record of the torch calls in one forward pass, and of which call reads which result.

Watching the real `forward` run, rather than tracing it with proxies, works on any code and needs no copy of the model.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These tell nothing about a tensor's values. `__get__` stands for attributes such as `shape` and `dtype`.
_METADATA = frozenset(
    {"__get__", "__len__", "dim", "is_contiguous", "is_floating_point", "ndimension", "numel", "size", "stride"}
)


def is_metadata(func: Callable[..., Any]) -> bool:
    return getattr(func, "__name__", None) in _METADATA


@dataclass(eq=False)
class Call:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    parents: list[tuple[Tensor, "Call"]]
    """The arguments that an earlier call made, each with that call."""
    grad_enabled: bool
    readers: int = 0

    def sole_source(self, position: int = 0) -> "Call | None":
        """The call that made a positional argument, if nothing else reads its result."""
        argument = self.args[position] if position < len(self.args) else None
        return next((call for tensor, call in self.parents if tensor is argument and call.readers == 1), None)

    def named(self, names: tuple[str, ...]) -> dict[str, Any]:
        return dict(zip(names, self.args, strict=False)) | self.kwargs


class Tape(TorchFunctionMode):
    """Records the calls made inside its `with` block. It keeps their tensors alive, so use a small batch."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._makers: dict[int, Call] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if is_metadata(func) and not isinstance(output, Tensor):
            return output
        parents = [(t, self._makers[id(t)]) for t in tensors_in((args, kwargs)) if id(t) in self._makers]
        for _, parent in parents:
            parent.readers += 1
        if not is_metadata(func):
            call = Call(func, args, kwargs, output, parents, torch.is_grad_enabled())
            self.calls.append(call)
            self._makers.update({id(tensor): call for tensor in tensors_in(output)})
        return output

    def maker_of(self, tensor: Tensor) -> Call | None:
        return self._makers.get(id(tensor))

    def largest_activation(self, batch_size: int) -> int:
        """In bytes, among the results whose first axis can be the batch."""
        results = tensors_in([call.output for call in self.calls if call.parents])
        return max((t.nbytes for t in results if t.ndim > 0 and len(t) == batch_size), default=0)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
