"""Taking back what a run of a step did to counters, lists and meters."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.frameworks import is_array
from lightning_robust.core.user_code import closure_of

LARGEST_CONTAINER_TO_SEARCH = 64

_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_trainer", "_fabric"})
_NUMBERS = (int, float, Tensor)
_PLAIN_DATA = (*_NUMBERS, type(None), str, tuple, list, dict, set, deque)
_DEEPEST_CONTAINER = 3
_LARGEST_CONTAINER_TO_COPY = 2**12
_LARGEST_TENSOR_TO_COPY = 2**20


def attributes_of(owner: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in _MODULE_INTERNALS}


@contextmanager
def state_restored(module: nn.Module, functions: Iterable[FunctionType] = ()) -> Iterator[None]:
    """For the module's attributes, and for the global and enclosed variables that `functions` name.

    Containers keep their identity, since a hook may fill one that the step then reads.
    """
    with ExitStack() as undo:
        _save_entries(vars(module), undo, _DEEPEST_CONTAINER, _MODULE_INTERNALS)
        for function in functions:
            _save_variables(function, undo)
        yield


class WeightMemory:
    """The weights, and the attributes that `state_restored` does not copy. Changes to them have to be left out."""

    def __init__(self, module: nn.Module) -> None:
        tensors = (value for value in attributes_of(module).values() if type(value) is Tensor)
        weights: list[Tensor] = [weight for weight in module.parameters() if type(weight) is nn.Parameter]
        weights += [tensor for tensor in tensors if tensor.layout is torch.strided and not _is_saved(tensor)]
        self._addresses = {weight.untyped_storage().data_ptr() for weight in weights}

    def holds(self, tensor: Tensor) -> bool:
        is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.numel() > 0
        return isinstance(tensor, nn.Parameter) or (is_dense and tensor.untyped_storage().data_ptr() in self._addresses)


def _is_saved(tensor: Tensor) -> bool:
    return tensor.ndim <= 2 and tensor.numel() <= _LARGEST_TENSOR_TO_COPY


def _save_variables(function: FunctionType, undo: ExitStack) -> None:
    names, namespace = function.__code__.co_names, function.__globals__
    for name in filter(namespace.__contains__, names):
        _save(namespace[name], undo, _DEEPEST_CONTAINER)
        if isinstance(namespace[name], _NUMBERS):
            undo.callback(namespace.__setitem__, name, namespace[name])
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, value in closure_of(function).items():
        _save(value, undo, _DEEPEST_CONTAINER)
        undo.callback(setattr, cells[name], "cell_contents", value)


def _save(value: Any, undo: ExitStack, depth: int) -> None:
    if isinstance(value, list | dict) and len(value) > _LARGEST_CONTAINER_TO_COPY:  # such as a data set's index
        undo.callback(_shorten, value, len(value))
    elif isinstance(value, list | set | deque):
        undo.callback(_refill, value, list(value))
    elif depth and (isinstance(value, dict) or _is_record(value)):
        _save_entries(value if isinstance(value, dict) else vars(value), undo, depth - 1)


def _save_entries(entries: dict[Any, Any], undo: ExitStack, depth: int, left_out: frozenset[str] | None = None) -> None:
    """`left_out` marks a module's attributes, which are searched however many they are."""
    saved = {key: value for key, value in entries.items() if key not in (left_out or ())}
    undo.callback(_restore_entries, entries, saved, left_out or frozenset())
    for key, value in saved.items() if left_out or len(saved) <= LARGEST_CONTAINER_TO_SEARCH else ():
        if isinstance(value, Tensor):  # writing its values back would break a backward pass that is still to come
            entries[key] = value.clone() if _is_saved(value) else value
        elif is_array(value):
            entries[key] = value.copy() if value.size <= _LARGEST_TENSOR_TO_COPY else value
        else:
            _save(value, undo, depth)


def _restore_entries(entries: dict[Any, Any], saved: dict[Any, Any], left_out: frozenset[str]) -> None:
    for key in entries.keys() - saved.keys() - left_out:
        del entries[key]
    for key, value in saved.items():
        if key not in entries or entries[key] is not value:
            entries[key] = value


def _shorten(container: list[Any] | dict[Any, Any], length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _refill(container: list[Any] | set[Any] | deque[Any], items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _is_record(value: object) -> bool:
    """Such as an average meter. What holds more than data, such as a lock or a file, may be in use elsewhere."""
    fields = getattr(value, "__dict__", None)
    is_plain_object = isinstance(fields, dict) and not isinstance(value, nn.Module | Tensor | FunctionType)
    return is_plain_object and all(isinstance(field, _PLAIN_DATA) or is_array(field) for field in vars(value).values())
