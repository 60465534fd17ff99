"""Working through a large batch a slab at a time, so that what is kept for each sample never exists for all at once.

A chunk is what one pass takes. A slab goes through a whole check, attack or section of an audit.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from torch import Tensor

from lightning_robust.core.progress import progress_of_part, report_progress
from lightning_robust.core.rows import current_rows, on_rows
from lightning_robust.core.shadowing import do_nothing

_Result = TypeVar("_Result")

# Each slab pays again for an attack's set-up, so usual batches of small images stay whole: 682 of CIFAR's fit.
_WHOLE_BYTES = 8 * 2**20
_SLAB_BYTES = 6 * 2**20  # Triage needs about 30 times this

_has_worked_in_slabs = threading.Event()


def slabs_of(x: Tensor, may_split: bool = True) -> list[slice]:
    """Nearly equal slices that cover the batch, none of which would be split again.

    Off the CPU there is one. Small passes would leave the device idle, and its activations outweigh the inputs anyway.
    """
    if not (may_split and x.is_cpu) or (size := x.numel() * x.element_size()) <= _WHOLE_BYTES:
        return [slice(None)]
    return equal_slices(len(x), max(_SLAB_BYTES * len(x) // size, 1))


def equal_slices(count: int, longest: int) -> list[slice]:
    parts = math.ceil(count / longest)
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def split_into_slabs(x: Tensor) -> list[Tensor]:
    """Views, for arithmetic that calls no model."""
    return [x] if len(slabs := slabs_of(x)) == 1 else [x[slab] for slab in slabs]


def map_slabs(compute: Callable[[slice], _Result], slabs: Sequence[slice]) -> list[_Result]:
    """For work that calls the model: each slab is on its own rows, and is an equal part of the progress."""
    if len(slabs) == 1:
        return [compute(slabs[0])]
    current_rows(slabs[-1].stop)  # someone else's code may have chosen the inputs without saying how
    results = []
    for part, slab in enumerate(slabs):
        with on_rows(slab), progress_of_part(part, len(slabs)):
            report_progress(0)
            results.append(compute(slab))
    _has_worked_in_slabs.set()
    return results


def release_free_memory() -> None:
    """glibc keeps what the slabs have freed, and maps new pages for the far larger tensors of a whole batch."""
    if _has_worked_in_slabs.is_set() and sys.platform == "linux":
        _has_worked_in_slabs.clear()
        getattr(ctypes.CDLL(None), "malloc_trim", do_nothing)(0)
