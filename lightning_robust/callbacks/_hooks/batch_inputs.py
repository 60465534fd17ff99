"""A batch's inputs, for what needs neither labels nor a prediction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_robust.core.discovery.batch_reader import BatchReader, Path, item_at, with_item
from lightning_robust.core.discovery.sample_lists import cropped, lists_samples, padded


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
        return self.item if isinstance(self.item, Tensor) else padded(self.item)

    def unstacked(self, x: Tensor) -> Any:
        """The first samples, or all, in the form that they came in."""
        return x if isinstance(self.item, Tensor) else cropped(x, self.item[: len(x)])

    def replaced(self, batch: Any, x: Tensor) -> Any:
        return with_item(batch, self.path, self.unstacked(x))
