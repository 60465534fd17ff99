"""Finding inputs and labels in a batch, and putting other inputs in their place."""

import copy
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Key = str | int
Path = tuple[Key, ...]
"""The keys and positions that lead to an item."""

_USUAL_NAMES = {"input_key": ("image", "pixel_values", "x", "input"), "target_key": ("label", "labels", "y", "target")}
_USUAL_POSITIONS = {"input_key": 0, "target_key": 1}


@dataclass(frozen=True)
class BatchReader:
    """Reads tuples, lists, named tuples and mappings. A key of `None` means the usual place."""

    input_key: Key | None = None
    target_key: Key | None = None

    def read(self, batch: Any) -> tuple[Tensor, Tensor]:
        return self.inputs(batch), item_at(batch, self.target_path(batch))

    def inputs(self, batch: Any) -> Tensor:
        return item_at(batch, self.input_path(batch))

    def input_path(self, batch: Any) -> Path:
        return _locate(batch, "input_key", self.input_key)

    def target_path(self, batch: Any) -> Path:
        return _locate(batch, "target_key", self.target_key)

    def with_inputs(self, batch: Any, inputs: Tensor) -> Any:
        """A new batch of the same type. The given one may belong to an in-memory data set, so it is not touched."""
        return with_item(batch, self.input_path(batch), inputs)


def check_batch(x: Tensor, y: Tensor) -> None:
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        raise TypeError(f"x and y must be tensors, got {type(x).__name__} and {type(y).__name__}.")
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise ValueError(f"x and y need the same batch axis, got the shapes {tuple(x.shape)} and {tuple(y.shape)}.")


def item_at(batch: Any, path: Path) -> Any:
    return item_at(batch[path[0]], path[1:]) if path else batch


def with_item(batch: Any, path: Path, item: Any) -> Any:
    if not path:
        return item
    key, value = path[0], with_item(batch[path[0]], path[1:], item)
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed[key] = value
        return changed
    if isinstance(batch, Mapping):
        return {**batch, key: value}
    items = list(batch)
    items[int(key)] = value
    return sequence_like(batch, items)


def sequence_like(original: Any, items: list[Any]) -> Any:
    return original._make(items) if hasattr(original, "_fields") else type(original)(items)


def _locate(batch: Any, keyword: str, key: Key | None) -> Path:
    if isinstance(batch, Mapping):
        found = _choose_name(list(batch), keyword, key)
    elif isinstance(batch, tuple | list):
        found = _choose_position(batch, keyword, key) % len(batch)
    else:
        raise TypeError(
            f"Cannot find inputs and labels in a batch of type {type(batch).__name__}. "
            "Make the data loader give (inputs, labels), a named tuple or a dict."
        )
    if isinstance(batch[found], Tensor):
        return (found,)
    if keyword == "input_key":  # as in ((inputs, mask), labels)
        with suppress(TypeError, ValueError):
            return (found, *_locate(batch[found], keyword, None))
    raise TypeError(
        f"batch[{found!r}] is a {type(batch[found]).__name__}, not a tensor. Choose another item with {keyword}=."
    )


def _choose_name(names: list[Key], keyword: str, key: Key | None) -> Key:
    wanted = _USUAL_NAMES[keyword] if key is None else (key,)
    candidates = [name for name in names if name in wanted]
    if len(candidates) > 1:
        raise ValueError(f"The batch has several candidates, {candidates}. Choose one with {keyword}=.")
    if not candidates:
        raise ValueError(f"The batch has the keys {names}, and none of {list(wanted)}. Choose one with {keyword}=.")
    return candidates[0]


def _choose_position(batch: tuple[Any, ...] | list[Any], keyword: str, key: Key | None) -> int:
    fields: list[Key] = list(getattr(batch, "_fields", ()))
    if isinstance(key, str) and not fields:
        raise ValueError(f"{keyword}={key!r} is a name, but the batch is a {type(batch).__name__}. Give a position.")
    if isinstance(key, str) or (key is None and any(name in fields for name in _USUAL_NAMES[keyword])):
        return fields.index(_choose_name(fields, keyword, key))
    position = _USUAL_POSITIONS[keyword] if key is None else key
    if not -len(batch) <= position < len(batch):
        raise ValueError(
            f"The batch has {len(batch)} item(s), and none at position {position}. "
            f"Make the data loader give (inputs, labels), or choose a position with {keyword}=."
        )
    return position
