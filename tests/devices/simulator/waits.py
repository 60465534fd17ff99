"""The calls that make the host wait until a GPU has emptied its queue."""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

import lightning_robust
from tests.devices.simulator.rules import INDEXING

LIBRARY = f"{Path(lightning_robust.__file__).parent}/"

_READ_A_VALUE = {"_local_scalar_dense", "equal"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"}
_CHECK_CONVERGENCE = {"_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"}
_WAITING = _READ_A_VALUE | _SIZED_BY_VALUES | _CHECK_CONVERGENCE
_CUDA_WARNING = "called a synchronizing CUDA operation"

_counters = []


@contextmanager
def counting_waits(folder=LIBRARY):
    """Yields a `Counter` of the waits under code in `folder`, by its innermost line. `.total()` gives their number."""
    _counters.append((folder, counter := Counter()))
    try:
        with _noting_waits_for_cuda() if torch.cuda.is_initialized() else nullcontext():
            yield counter
    finally:
        _counters.pop()


@contextmanager
def _noting_waits_for_cuda():
    """There torch itself can warn of each wait."""

    def note(message, *details):
        if _CUDA_WARNING not in str(message):
            return show(message, *details)
        for folder, counter in _counters:
            counter.update(f"{line} wait" for line in _innermost_line(folder))

    mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning
    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{_CUDA_WARNING}")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def note_call(operator, args, kwargs, hosts):
    for folder, counter in _counters:
        if waits := _waits_of(operator._opname, args, kwargs, hosts):
            counter.update(f"{line} {wait}" for line in _innermost_line(folder) for wait in waits)


def _waits_of(name, args, kwargs, hosts):
    if name == "copy_" and hosts:
        return ["copy to the host" if args[0].is_cpu else "copy to the device"]
    if name in INDEXING:
        is_a_fill = len(args) > 2 and args[2].is_cpu  # with a mask, that is a masked_fill
        indices = (index for index in args[1] if index is not None)
        return ["index" for index in indices if index.is_cpu or (index.dtype == torch.bool and not is_a_fill)]
    is_unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
    return [name] if name in _WAITING or is_unsized else []


def _innermost_line(folder):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(folder):
        frame = frame.f_back
    return [f"{frame.f_code.co_filename.removeprefix(folder)}:{frame.f_lineno}"] if frame else []
