"""The processes that share an audit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

_Value = TypeVar("_Value")
# After a resume, one rank may have hours of work left and another none.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1
    group: Any = None

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self.group)
        return values

    def agree_on(self, value: object) -> bool:
        return all(other == value for other in self.gather(value))


@contextmanager
def joined_ranks(distributed: bool) -> Iterator[Ranks]:
    if not (distributed and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield Ranks()
        return
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)
