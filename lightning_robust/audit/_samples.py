"""Dealing a data loader's samples to the ranks, each once and with an index that any run agrees on."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, cast

import torch
from torch.utils import data

from lightning_robust._batches import BatchReader
from lightning_robust.audit._digests import digest
from lightning_robust.audit._ranks import Ranks
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.transfer_hooks import TransferHooks
from lightning_robust.core.rows import PROBE_SIZE
from lightning_robust.core.torch_calls import tensors_in

_DRAW_FROM_ALL = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
EMPTY_DATA_SET = "The data set is empty, so there is nothing to audit. Check its path, its split and any filter."


class Batch(NamedTuple):
    indices: list[int]
    content: Any
    """As the step gets it."""

    def part(self, rows: slice) -> "Batch":
        chosen = torch.arange(len(self.indices))[rows]
        is_whole = len(chosen) == len(self.indices)
        return self if is_whole else Batch(self.indices[rows], take_rows(self.content, len(self.indices), chosen))


class Samples:
    """Iterating gives this rank's batches, by rising index.

    Attributes:
        probe: A first batch, the same on each rank.
        own_count: How many this rank gets, if that is known.
        selection: `"all"`; how `limit` chose, `"random"` or `"first"`; or `"loader"`, if that gave another number.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        reader: BatchReader,
        hooks: TransferHooks,
        ranks: Ranks,
        limit: int | None,
        seed: int,
    ) -> None:
        is_data_set = isinstance(loader, data.Dataset) and not isinstance(loader, data.IterableDataset)
        if is_data_set or not isinstance(loader, Iterable):
            raise TypeError(
                f"loader must give batches, got a {type(loader).__name__}. Pass a DataLoader, such as "
                "DataLoader(dataset, batch_size=128) or a LightningDataModule."
            )
        self._loader, self._reader, self._ranks, self._limit = loader, reader, ranks, limit
        self._hooks = hooks
        self.own_count: int | None = None
        self.selection = "all"
        if _can_be_indexed(loader):
            first, self._batches = self._by_index(cast(data.DataLoader, loader), seed)
        else:
            first, self._batches = self._in_turn(loader)
        self.probe = first
        self._check_ranks_agree(_digest(first.part(slice(PROBE_SIZE))))

    def __iter__(self) -> Iterator[Batch]:
        return self._batches

    def account_for(self, count: int) -> list[str]:
        """After the pass: a warning if the loader's own choice may have left samples out or repeated them."""
        loader = self._loader
        if self.selection != "all" or not isinstance(loader, data.DataLoader):
            return []
        if count == len(loader.dataset) if isinstance(loader.dataset, Sized) else not loader.drop_last:
            return []
        self.selection = "loader"
        if isinstance(loader.sampler, data.SubsetRandomSampler):
            return []
        return [
            "The loader's sampler or drop_last left samples out or repeated them, so the figures may depend on chance "
            "and on the batch size. Use DataLoader(dataset, batch_size), with a Subset for a part of the data."
        ]

    def _by_index(self, loader: data.DataLoader, seed: int) -> tuple[Batch, Iterator[Batch]]:
        indices = self._indices_of(loader)
        if not indices:
            raise ValueError(EMPTY_DATA_SET)
        if self._limit is not None and self._limit < len(indices):  # not the first, since many sets are sorted
            indices, self.selection = sorted(random.Random(seed).sample(indices, self._limit)), "random"
        own, size = indices[self._ranks.own :: self._ranks.count], cast(data.BatchSampler, loader.batch_sampler)
        self.own_count = len(own)
        groups = list(data.BatchSampler(own, size.batch_size, drop_last=False))
        return next(self._load(loader, [indices[: size.batch_size]], 0)), self._load(loader, groups, loader.num_workers)

    def _indices_of(self, loader: data.DataLoader) -> list[int]:
        sampler = cast(data.BatchSampler, loader.batch_sampler).sampler
        source = getattr(sampler, "dataset", getattr(sampler, "data_source", loader.dataset))
        if isinstance(sampler, _DRAW_FROM_ALL) and source is loader.dataset:
            return list(range(len(cast(Sized, loader.dataset))))
        return sorted(set().union(*self._ranks.gather(set(map(int, sampler)))))

    def _load(self, loader: data.DataLoader, groups: list[list[int]], workers: int) -> Iterator[Batch]:
        kept = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn, "num_workers": workers}
        again = data.DataLoader(loader.dataset, batch_sampler=groups, **cast(Any, kept))
        for indices, content in zip(groups, map(self._hooks, again), strict=True):
            if len(x := self._reader.inputs(content)) != len(indices):
                raise ValueError(
                    f"The loader made {len(x)} inputs of {len(indices)} samples. Pass iter(loader), whose batches "
                    "are taken as they come."
                )
            yield Batch(indices, content)

    def _in_turn(self, loader: Iterable[Any]) -> tuple[Batch, Iterator[Batch]]:
        """Each rank reads everything, and keeps its own samples of each batch."""
        batches = self._numbered(loader)
        first = next(batches, None)
        if first is None:
            raise ValueError(EMPTY_DATA_SET)

        def own_share() -> Iterator[Batch]:
            seen = ""
            for batch in itertools.chain([first], batches):
                seen = digest(seen, _digest(batch)) if self._ranks.count > 1 else seen
                own = slice((self._ranks.own - batch.indices[0]) % self._ranks.count, None, self._ranks.count)
                if batch.indices[own]:
                    yield batch.part(own)
            self._check_ranks_agree(seen)

        return first, own_share()

    def _numbered(self, loader: Iterable[Any]) -> Iterator[Batch]:
        start = 0
        for content in map(self._hooks, loader):
            size = len(self._reader.inputs(content))
            count = size if self._limit is None else min(size, self._limit - start)
            if count:
                yield Batch(list(range(start, start + size)), content).part(slice(count))
            start += count
            if count < size:
                self.selection = "first"
                return

    def _check_ranks_agree(self, seen: str) -> None:
        if not self._ranks.agree_on(seen):
            raise ValueError(
                "The ranks were given different data. Give each the whole set, without random changes: the audit "
                "shares it out. To audit on one rank alone, pass distributed=False."
            )


def _digest(batch: Batch) -> str:
    return digest(batch.indices, list(tensors_in(batch.content)))


def _can_be_indexed(loader: Any) -> bool:
    """A loader with a loop or batches of its own may do more than look samples up."""
    is_plain = getattr(type(loader), "__iter__", None) is data.DataLoader.__iter__
    return (
        is_plain
        and type(loader.batch_sampler) is data.BatchSampler
        and not isinstance(loader.dataset, data.IterableDataset)
    )
