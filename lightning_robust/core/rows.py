"""Which samples of the batch a model is being called on.

Attacks probe a few samples, work in chunks and drop those that are broken. A step that also reads a mask for each
sample has to get the matching rows of it. So whatever calls a model on a part of its inputs says which, with `on_rows`.
That costs nothing unless such a step is being followed.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.logits import find_logits
from lightning_robust.core.shadowing import set_inside
from lightning_robust.core.speculation import rarely

PROBE_SIZE = 4

Index = Tensor | slice | list[int]


class UnknownRowsError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The module's step reads more of each sample than its input, such as a mask, so the model has to be called "
            "on all the inputs that came with it, in their order. Call it as model(x), with a changed x of that length."
        )


class _Selection(NamedTuple):
    rows: Tensor
    whole_batch_size: int | None
    """Set if every pass runs the whole batch, as for a step that mixes its samples."""
    may_repeat: bool


_current: ContextVar[_Selection | None] = ContextVar("rows", default=None)


def rows_of_batch(
    rows: Tensor | None, whole_batch_size: int | None = None, may_repeat: bool = True
) -> AbstractContextManager[None]:
    """Inside, inputs stand for these rows of the step's batch. `None` says that it does not matter."""
    return set_inside(_current, None if rows is None else _Selection(rows, whole_batch_size, may_repeat))


def on_rows(index: Index | None) -> AbstractContextManager[None]:
    """Inside, inputs stand for `x[index]` of those outside."""
    selection = _current.get()
    if selection is None or index is None or len(selection.rows) == 1:
        return nullcontext()
    may_repeat = selection.may_repeat or not isinstance(index, slice)
    return rows_of_batch(selection.rows[index], selection.whole_batch_size, may_repeat)


@contextmanager
def first_rows(x: Tensor, count: int = PROBE_SIZE) -> Iterator[Tensor]:
    """A few of the inputs, to probe a model with."""
    current_rows(len(x))  # someone else's code may have chosen `x` without saying how
    with on_rows(slice(count)):
        yield x[:count]


def current_rows(count: int) -> Tensor | None:
    """The row of the batch for each of `count` inputs, if it matters."""
    selection = _current.get()
    if selection is None:
        return None
    if len(selection.rows) not in (1, count):
        raise UnknownRowsError
    return selection.rows.expand(count)


def runs_whole_batch() -> bool:
    selection = _current.get()
    return selection is not None and selection.whole_batch_size is not None


def own_rows(tensor: Tensor) -> Tensor:
    """Of a tensor from inside a pass over the whole batch, the part that belongs to the inputs."""
    selection = _current.get()
    return tensor if selection is None or tensor.shape[:1] != (selection.whole_batch_size,) else tensor[selection.rows]


def in_passes_of_distinct_rows(model: Callable[[Tensor], Any], x: Tensor) -> Any:
    """A pass over the whole batch has room for one input in each row, so versions of a sample get a pass each."""
    rows = current_rows(len(x)) if runs_whole_batch() else None
    if rows is None or not _have_repeats(rows):
        return model(x)
    passes = (rows[:, None] == rows).tril(-1).sum(dim=1)
    outputs = []
    for number in range(int(passes.max()) + 1):
        with on_rows(passes == number):
            outputs.append(find_logits(model(x[passes == number])))
    return torch.cat(outputs)[passes.argsort(stable=True).argsort()]


def _have_repeats(rows: Tensor) -> bool:
    """For the current rows. Looking at their values would wait for the device."""
    selection = _current.get()
    if selection is not None and not selection.may_repeat:
        return len(rows) > len(selection.rows)
    return rarely(rows.sort().values.diff() == 0)


def together_or_one_by_one(attack: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """For other people's attacks, which may drop samples without saying which. With one sample there is no doubt."""
    try:
        return attack(x, y)
    except UnknownRowsError:
        if len(x) == 1:
            raise
    results = []
    for row in range(len(x)):
        with on_rows(slice(row, row + 1)):
            results.append(attack(x[row : row + 1], y[row : row + 1]))
    return torch.cat(results)
