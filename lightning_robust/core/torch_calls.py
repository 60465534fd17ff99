"""Reading the calls that a `TorchFunctionMode` sees."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

# These tell nothing about a tensor's values. `__get__` stands for attributes such as `shape` and `dtype`.
_METADATA = frozenset(
    {"__get__", "__len__", "dim", "is_contiguous", "is_floating_point", "ndimension", "numel", "size", "stride"}
)
_IN_PLACE_OPERATORS = frozenset(
    {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
    | {"__iand__", "__ifloordiv__", "__ilshift__", "__irshift__"}
)
_VALUE_READS = frozenset({"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"})
BACKWARD = (Tensor.backward, torch.autograd.backward)
CASTS = frozenset(
    {"bfloat16", "double", "float", "half", "byte", "char", "short", "int", "long"}
    | {"cpu", "cuda", "to", "to_copy", "type", "type_as"}
)
COPIES = CASTS | {"clone", "contiguous", "data", "detach"}
RESHAPES = frozenset({"flatten", "ravel", "reshape", "reshape_as", "squeeze", "unsqueeze", "view", "view_as"})


def is_metadata(func: Function) -> bool:
    return getattr(func, "__name__", None) in _METADATA


def reads_values(func: Function) -> bool:
    """Whether it takes a tensor's values into Python, where their use cannot be seen."""
    return getattr(func, "__name__", None) in _VALUE_READS


def detached_for_numpy(func: Function, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A step may hand a tensor to NumPy, as for logging, since its inputs have no gradient. Ours have one."""
    return (args[0].detach(), *args[1:]) if getattr(func, "__name__", None) in ("numpy", "__array__") else args


def name_of(func: Function) -> str:
    """One name for an operation's function, method, operator, attribute and in-place form."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
    return name.partition(".")[0].strip("_")


def is_in_place(func: Function) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def argument(args: tuple[Any, ...], kwargs: Mapping[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        yield from tensors_in(getattr(value, "__dict__", None))
