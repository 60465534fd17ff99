"""The processes that share an audit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_robust.core.collectives import objects_from_each_rank

_Value = TypeVar("_Value")
# After a resume, one rank may have hours of work left and another none.
_TIMEOUT = timedelta(days=7)
_FAILED, _WORKING, _WAITING = -1, 0, 1


class AnotherRankFailedError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("Another rank of this audit failed or was stopped: see its output.")


class Ranks:
    """They keep comparing their states in the background, so that none works on for hours after another has failed."""

    def __init__(self, rank: int = 0, world_size: int = 1, group: Any = None) -> None:
        self.rank, self.world_size, self._group = rank, world_size, group
        self._comparison: Any = None
        self._lowest_state = torch.tensor(_WORKING, device="cpu")

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        self._compare_until(_WAITING)
        return objects_from_each_rank(value, self._group)

    def agree_on(self, value: object) -> bool:
        return all(other == value for other in self.gather(value))

    def adopt(self, metric: Any) -> None:
        """Make a metric of torchmetrics sum over these ranks, and not over all that there are."""
        metric.process_group, metric.distributed_available_fn = self._group, lambda: self.world_size > 1

    def raise_if_another_failed(self) -> None:
        """It does not wait."""
        if self.world_size > 1 and (self._comparison is None or self._comparison.is_completed()):
            self._finish_comparison()
            self._start_comparison(_WORKING)

    def announce_failure(self) -> None:
        with suppress(AnotherRankFailedError):
            self._compare_until(_FAILED)

    def _compare_until(self, state: int) -> None:
        self._finish_comparison()
        self._start_comparison(state)
        while self._finish_comparison() != state:
            self._start_comparison(state)

    def _start_comparison(self, state: int) -> None:
        self._lowest_state = torch.tensor(state, device="cpu")
        self._comparison = dist.all_reduce(self._lowest_state, dist.ReduceOp.MIN, self._group, async_op=True)

    def _finish_comparison(self) -> int:
        comparison, self._comparison = self._comparison, None
        try:
            if comparison is not None:
                comparison.wait()
        except RuntimeError as error:  # the connection closed
            self._lowest_state.fill_(_FAILED)
            raise AnotherRankFailedError from error
        if int(self._lowest_state) == _FAILED:
            raise AnotherRankFailedError
        return int(self._lowest_state)


@contextmanager
def joined_ranks(distributed: bool) -> Iterator[Ranks]:
    if not (distributed and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield Ranks()
        return
    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), group)
    try:
        yield ranks
        ranks.gather(None)
    except BaseException:
        ranks.announce_failure()
        raise
    finally:
        dist.destroy_process_group(group)
