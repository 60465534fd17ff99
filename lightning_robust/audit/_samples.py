"""Sharing a data loader's samples among the ranks, each once and with an index that any run agrees on."""

import copy
import itertools
import random
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.utils import data

from lightning_robust.audit._digests import digest
from lightning_robust.audit._loaders import IndexBatches, batches_of, has_own_loop, in_batches, length_of, regrouped
from lightning_robust.audit._ranks import Ranks
from lightning_robust.core.discovery.batch_inputs import lists_samples
from lightning_robust.core.discovery.batch_items import map_items, take_rows
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.transfer_hooks import TransferHooks
from lightning_robust.core.rows import PROBE_SIZE
from lightning_robust.core.torch_calls import tensors_in

EMPTY_DATA_SET = "The data set is empty, so there is nothing to audit. Check its path, its split and any filter."


class Batch(NamedTuple):
    indices: list[int]
    content: Any
    """As the step gets it."""

    def subset(self, rows: slice | list[int]) -> "Batch":
        chosen = torch.arange(len(self.indices), device="cpu")[rows]
        if len(chosen) == len(self.indices):
            return self
        return Batch([self.indices[row] for row in chosen], take_rows(self.content, len(self.indices), chosen))


class Samples:
    """Iterating gives this rank's batches.

    Attributes:
        own_count: How many this rank gets, if that is known.
        selection: `"all"`; how `limit` chose, `"random"` or `"first"`; or `"loader"`, if its sampler chose a subset.
        dataset: What the samples' indices point into, if they are more than places in a stream.
        doubts: After the pass, whether samples may have been left out.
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
        self._reader, self._hooks, self._ranks, self._limit, self._seed = reader, hooks, ranks, limit, seed
        self.own_count: int | None = None
        self.selection = "all"
        self.dataset: data.Dataset | None = None
        self.doubts: list[str] = []
        self._expected_count: int | None = None
        self._check_ranks_agree(length_of(getattr(loader, "dataset", None)))
        groups = batches_of(loader, ranks.gather)
        if isinstance(loader, data.DataLoader) and loader.batch_sampler is not None:
            self._expected_count = length_of(loader.dataset) if groups is None else sum(map(len, groups))
            if length_of(loader.dataset) not in (None, self._expected_count):
                self.selection = "loader"
            if groups is not None and not has_own_loop(loader):
                self._probes, self._batches = self._by_index(loader, groups)
                return
            loader = regrouped(loader, groups)
        self._probes, self._batches = self._as_stream(loader)

    def probe(self, is_usable: Callable[[Batch], bool]) -> Batch:
        """The first usable batch of all the data, the same on each rank. Ask once, before iterating."""
        probes, self._probes = self._probes, iter(())
        first = next(probes, None)
        if first is None:
            raise ValueError(EMPTY_DATA_SET)
        self._check_ranks_agree(_digest(first.subset(slice(PROBE_SIZE))))
        found = next(filter(is_usable, itertools.chain([first], probes)), None)
        if found is None:
            raise ValueError(
                "The step ignores the label of every sample, so there is nothing to audit. Check the split."
            )
        return found

    def __iter__(self) -> Iterator[Batch]:
        return self._batches

    def _draw(self, indices: list[int]) -> list[int]:
        """At random, since many sets are sorted."""
        if self._limit is None or self._limit >= len(indices):
            return indices
        self.selection = "random"
        return sorted(random.Random(self._seed).sample(indices, self._limit))

    def _by_index(self, loader: data.DataLoader, groups: IndexBatches) -> tuple[Iterator[Batch], Iterator[Batch]]:
        def batched(indices: list[int]) -> IndexBatches:
            if type(loader.batch_sampler) is data.BatchSampler:
                return in_batches(indices, max(map(len, groups), default=1))
            wanted = set(indices)
            return [kept for group in groups if (kept := [index for index in group if index in wanted])]

        chosen = self._draw(sorted(itertools.chain(*groups)))
        own = chosen[self._ranks.rank :: self._ranks.world_size]
        self.own_count, self.dataset = len(own), loader.dataset
        if self._ranks.world_size > 1:  # now, since reading costs little beside attacking
            seen = ""
            for batch in self._load(loader, batched(chosen), loader.num_workers):
                self._ranks.raise_if_another_failed()
                seen = digest(seen, _digest(batch))
            self._check_ranks_agree(seen)
        return self._load(loader, batched(chosen), 0), self._load(loader, batched(own), loader.num_workers)

    def _load(self, loader: data.DataLoader, groups: IndexBatches, workers: int) -> Iterator[Batch]:
        kept = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn, "num_workers": workers}
        again = data.DataLoader(loader.dataset, batch_sampler=groups, **cast(Any, kept))
        for indices, content in zip(groups, map(self._hooks, again), strict=True):
            if (size := self._size_of(content)) != len(indices):
                raise ValueError(
                    f"The loader made {size} inputs of {len(indices)} samples. Pass iter(loader), whose batches "
                    "are taken as they come."
                )
            yield Batch(indices, content)

    def _as_stream(self, loader: Iterable[Any]) -> tuple[Iterator[Batch], Iterator[Batch]]:
        """Each rank reads everything, and keeps its own samples of each batch."""
        batches, probed = self._numbered(loader), list[Batch]()

        def probes() -> Iterator[Batch]:
            for batch in batches:
                probed.append(batch)
                yield batch

        def own_share() -> Iterator[Batch]:
            seen, offset = "", 0
            for batch in itertools.chain(probed, batches):
                seen = digest(seen, _digest(batch)) if self._ranks.world_size > 1 else seen
                own = slice((self._ranks.rank - offset) % self._ranks.world_size, None, self._ranks.world_size)
                offset += len(batch.indices)
                if batch.indices[own]:
                    yield batch.subset(own)
            self._check_ranks_agree(seen)

        return probes(), own_share()

    def _numbered(self, loader: Iterable[Any]) -> Iterator[Batch]:
        """The samples within the limit. A stream may never end, or be readable only once, so it gives its first."""
        wanted: Container[int] = range(self._limit or sys.maxsize)
        takes_first = not isinstance(loader, Sequence | data.DataLoader) or length_of(loader) is None
        if self._limit is not None and not takes_first:
            total = sum(self._size_of(self._hooks(_copy_of(content))) for content in loader)
            wanted = set(self._draw(list(range(total))))
        start = 0
        for content in map(self._hooks, loader):
            indices = list(range(start, start + self._size_of(content)))
            if rows := [row for row, index in enumerate(indices) if index in wanted]:
                yield Batch(indices, content).subset(rows)
            start += len(indices)
            if takes_first and len(rows) < len(indices):
                self.selection = "first"
                return
        self._check_count(start)

    def _size_of(self, content: Any) -> int:
        inputs = self._reader.inputs(content)
        if lists_samples(content, self._reader.input_path(content)):
            raise ValueError(
                "The batch's inputs are a list with a tensor for each sample, as a detector's are, and an audit has no "
                "metric for detection. For classes, masks or real numbers, stack the samples into one tensor: resize "
                "them, or use batch_size=1 with the default collate_fn."
            )
        return len(inputs)

    def _check_count(self, count: int) -> None:
        if self._expected_count is None or count == self._expected_count:
            return
        found = f"The loader gave {count:,} samples and has {self._expected_count:,}"
        fix = "If the number is right, pass iter(loader), whose batches are taken as they come."
        if count > self._expected_count:
            raise ValueError(
                f"{found}, so it repeats some, as a stream does that each worker reads whole. Use "
                f"DataLoader(dataset, batch_size) without workers. {fix}"
            )
        # No refusal, since a stream's length may be an estimate.
        self.selection = self.selection if self.selection == "random" else "loader"
        self.doubts.append(f"{found}, so it may have left samples out. Use DataLoader(dataset, batch_size). {fix}")

    def _check_ranks_agree(self, seen: object) -> None:
        if not self._ranks.agree_on(seen):
            raise ValueError(
                "The ranks were given different data. Give each the whole set, without random changes: the audit "
                "shares it out. To audit on one rank alone, pass distributed=False."
            )


def _copy_of(content: Any) -> Any:
    """A hook may change a batch in place, and a list gives the same batch twice."""
    return map_items(content, 0, lambda _, item: item.clone() if torch.is_tensor(item) else copy.deepcopy(item))


def _digest(batch: Batch) -> str:
    return digest(batch.indices, list(tensors_in(batch.content)))
