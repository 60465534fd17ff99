"""Dealing a data loader's samples to the ranks, each once and with an index that any run agrees on."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sized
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
            self._probes, self._batches = self._by_index(cast(data.DataLoader, loader), seed)
        else:
            self._probes, self._batches = self._in_turn(loader)

    def probe(self, is_usable: Callable[[Batch], bool]) -> Batch:
        """The first usable batch of all the data, the same on each rank. Ask once, before iterating."""
        probes, self._probes = self._probes, iter(())
        first = next(probes, None)
        if first is None:
            raise ValueError(EMPTY_DATA_SET)
        self._check_ranks_agree(_digest(first.part(slice(PROBE_SIZE))))
        found = next(filter(is_usable, itertools.chain([first], probes)), None)
        if found is None:
            raise ValueError(
                "The step ignores the label of every sample, so there is nothing to audit. Check the split."
            )
        return found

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

    def _by_index(self, loader: data.DataLoader, seed: int) -> tuple[Iterator[Batch], Iterator[Batch]]:
        indices = self._indices_of(loader)
        if self._limit is not None and self._limit < len(indices):  # not the first, since many sets are sorted
            indices, self.selection = sorted(random.Random(seed).sample(indices, self._limit)), "random"
        own, size = indices[self._ranks.own :: self._ranks.count], cast(data.BatchSampler, loader.batch_sampler)
        self.own_count = len(own)
        probes, groups = (list(data.BatchSampler(part, size.batch_size, drop_last=False)) for part in (indices, own))
        return self._load(loader, probes, 0), self._load(loader, groups, loader.num_workers)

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

    def _in_turn(self, loader: Iterable[Any]) -> tuple[Iterator[Batch], Iterator[Batch]]:
        """Each rank reads everything, and keeps its own samples of each batch."""
        batches, probed = self._numbered(loader), list[Batch]()

        def probes() -> Iterator[Batch]:
            for batch in batches:
                probed.append(batch)
                yield batch

        def own_share() -> Iterator[Batch]:
            seen = ""
            for batch in itertools.chain(probed, batches):
                seen = digest(seen, _digest(batch)) if self._ranks.count > 1 else seen
                own = slice((self._ranks.own - batch.indices[0]) % self._ranks.count, None, self._ranks.count)
                if batch.indices[own]:
                    yield batch.part(own)
            self._check_ranks_agree(seen)

        return probes(), own_share()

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
