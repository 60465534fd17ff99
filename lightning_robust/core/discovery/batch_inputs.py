"""A batch's inputs as one tensor, also where they come as a list of samples, as a detector's images do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.discovery.batch_reader import BatchReader, Path, item_at, sequence_like, with_item


class BatchInputs(NamedTuple):
    """One tensor, which may be the batch itself, or a list with a tensor for each sample."""

    path: Path
    item: Tensor | Sequence[Tensor]

    @classmethod
    def of(cls, batch: Any, reader: BatchReader) -> "BatchInputs":
        path = () if isinstance(batch, Tensor) else reader.input_path(batch)
        path = path[:-1] if lists_samples(batch, path) else path
        return cls(path, item_at(batch, path))

    @property
    def is_list(self) -> bool:
        return not isinstance(self.item, Tensor)

    @property
    def sample_size(self) -> int:
        """The entries of the largest sample."""
        return self.item.shape[1:].numel() if isinstance(self.item, Tensor) else max(map(Tensor.numel, self.item))

    def stacked(self) -> Tensor:
        return self.item if isinstance(self.item, Tensor) else _padded(self.item)

    def unstacked(self, x: Tensor) -> Any:
        """The first samples, or all, in the form that they came in."""
        return x if isinstance(self.item, Tensor) else _cropped(x, self.item[: len(x)])

    def replaced(self, batch: Any, x: Tensor) -> Any:
        return with_item(batch, self.path, self.unstacked(x))


def lists_samples(batch: Any, input_path: Path) -> bool:
    """Whether the tensor at `input_path` is one sample of a list, and not a whole field as in `((x, mask), y)`."""
    if len(input_path) != 2 or not isinstance(entries := item_at(batch, input_path[:1]), tuple | list):
        return False
    if not all(isinstance(entry, Tensor) and entry.ndim == entries[0].ndim > 0 for entry in entries):
        return False
    others = [item for item in (batch.values() if isinstance(batch, Mapping) else batch) if item is not entries]
    has_targets_for_each = any(_length(item) == len(entries) for item in others)
    if len({len(entry) for entry in entries}) > 1:
        return has_targets_for_each or not others
    # Their first axes agree, as those of fields do, and as the channels of images do.
    are_images = len(entries) > 2 and entries[0].ndim == 3 and len({entry.shape for entry in entries}) > 1
    return has_targets_for_each and (are_images or not any(_holds_fields(item, len(entries[0])) for item in others))


def _length(item: Any) -> int | None:
    return len(item) if isinstance(item, tuple | list) or (isinstance(item, Tensor) and item.ndim) else None


def _holds_fields(item: Any, size: int) -> bool:
    parts = item if isinstance(item, tuple | list) and item else [item]
    return all(isinstance(part, Tensor) and _length(part) == size for part in parts)


def _padded(samples: Sequence[Tensor]) -> Tensor:
    """One batch. The padding repeats each sample's edge, and so stays within the input bounds."""
    rows, shape = [], [max(sizes) for sizes in zip(*(sample.shape for sample in samples), strict=True)]
    for sample in samples:
        for axis, size in enumerate(shape):
            if sample.shape[axis] < size:
                sample = sample.index_select(
                    axis, torch.arange(size, device=sample.device).clamp(max=sample.shape[axis] - 1)
                )
        rows.append(sample)
    return torch.stack(rows)


def _cropped(x: Tensor, like: Sequence[Tensor]) -> Any:
    """The inverse of `_padded(like)`, in tensors of their own."""
    return sequence_like(
        like, [row[tuple(map(slice, sample.shape))].clone() for row, sample in zip(x, like, strict=True)]
    )
