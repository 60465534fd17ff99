"""The items of a batch, however it nests them, and a copy of it that holds only some samples."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

from torch import Tensor

from lightning_robust.core.discovery.batch_reader import Path, sequence_like
from lightning_robust.core.frameworks import is_array


def map_items(batch: Any, size: int, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A new batch of the same build. A list with an entry for each of the `size` samples is one item."""

    def visit(key: Any, value: Any) -> Any:
        return map_items(value, size, change, (*path, key))

    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed.update({key: visit(key, value) for key, value in batch.items()})
        return changed
    if isinstance(batch, Mapping):
        return {key: visit(key, value) for key, value in batch.items()}
    if isinstance(batch, tuple | list) and not (path and _lists_samples(batch, size)):
        return sequence_like(batch, [visit(place, value) for place, value in enumerate(batch)])
    if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__") and not isinstance(batch, type):
        record = copy.copy(batch)
        vars(record).update({name: visit(name, value) for name, value in vars(batch).items()})
        return record
    return change(path, batch)


def items_of(batch: Any, size: int) -> dict[Path, Any]:
    items: dict[Path, Any] = {}
    map_items(batch, size, items.setdefault)
    return items


def is_per_sample(item: Any, size: int) -> bool:
    if isinstance(item, tuple | list):
        return len(item) == size
    return (isinstance(item, Tensor) or is_array(item)) and item.shape[:1] == (size,)


def take_rows(batch: Any, size: int, rows: Tensor | slice, replacements: Mapping[Path, Any] | None = None) -> Any:
    """These samples, in tensors of their own, so that a step may change them in place."""

    @cache
    def listed() -> list[int]:
        return list(range(size)[rows]) if isinstance(rows, slice) else rows.tolist()

    def take(path: Path, item: Any) -> Any:
        if replacements and path in replacements:
            return replacements[path]
        if not is_per_sample(item, size):
            return item.clone() if isinstance(item, Tensor) else item
        if isinstance(item, Tensor):
            return item[rows].clone() if isinstance(rows, slice) else item[rows.to(item.device)]
        if isinstance(item, tuple | list):
            return sequence_like(item, [copy.deepcopy(item[row]) for row in listed()])
        return item[listed()]

    return map_items(batch, size, take)


def _lists_samples(values: tuple[Any, ...] | list[Any], size: int) -> bool:
    """Names and boxes do. The default collation also makes lists of fields, each of which holds all samples."""
    holds_fields = any(isinstance(value, Tensor) for value in values) and all(is_per_sample(v, size) for v in values)
    return len(values) == size and not hasattr(values, "_fields") and not holds_fields
