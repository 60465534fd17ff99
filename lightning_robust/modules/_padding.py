"""Finding the sample that a `DistributedSampler` repeats to give each rank as many."""

from collections.abc import Sized
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler


def repeated_rows(loader: Any, batch_idx: int) -> slice | None:
    """The rows of this batch that another rank has too. Only a rank's last sample can be a repeat."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(batches, "sampler", getattr(loader, "sampler", None))
    if not isinstance(sampler, DistributedSampler) or not isinstance(sampler.dataset, Sized):
        return None
    last = len(sampler) - 1
    if last * sampler.num_replicas + sampler.rank < len(sampler.dataset):
        return None
    if batches is None:  # each item of the data set is a batch
        return slice(None) if batch_idx == last else None
    if type(batches) is BatchSampler:
        batch, row = divmod(last, batches.batch_size)
        return slice(row, row + 1) if batch == batch_idx else None
    indices, repeat = list(next(islice(batches, batch_idx, None), ())), list(sampler)[-1]
    return slice(indices.index(repeat), indices.index(repeat) + 1) if repeat in indices else None
