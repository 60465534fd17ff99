"""Which samples of a rank's batches count, so that any number of ranks measures the same ones, once each."""

import math
from collections.abc import Sized
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from lightning_robust._errors import warn


class SampleWindow:
    """Follows one data loader through one pass.

    A `DistributedSampler` deals samples to the ranks in turn and pads the last round with repeats. So a rank's j-th
    sample has the position `j * ranks + rank` in the data, and those that count are always the first of a batch.
    """

    def __init__(self, loader: Any, world_size: int, limit_batches: int | None) -> None:
        self._ranks, self._rank, self._size = 1, 0, math.inf
        self._batches_left = math.inf if limit_batches is None else limit_batches
        self._seen = 0
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
        dataset = getattr(loader, "dataset", None)
        if type(batch_sampler) is not BatchSampler or isinstance(dataset, IterableDataset):
            if world_size > 1:
                warn(
                    "RobustnessMonitor cannot see how this data loader shares samples between ranks, so a repeated "
                    "sample would count twice. Use a map-style data set with batch_size=, or evaluate on one device."
                )
        elif isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Sized):
            self._ranks, self._rank, self._size = sampler.num_replicas, sampler.rank, len(sampler.dataset)
            if limit_batches is not None:
                self._size = min(self._size, limit_batches * batch_sampler.batch_size)

    @property
    def is_open(self) -> bool:
        """Whether any rank has a sample that counts in its next batch."""
        return self._batches_left > 0 and self._seen * self._ranks < self._size

    def take(self, batch_size: int) -> int:
        """How many of this batch's first samples count."""
        first_position = self._seen * self._ranks + self._rank
        self._seen += batch_size
        self._batches_left -= 1
        return max(0, math.ceil(min(batch_size, (self._size - first_position) / self._ranks)))
