"""Interleaved rounds within a limit of time, and their table."""

import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.common import added_peak, describe_ratio


class Timing(NamedTuple):
    seconds: float
    outcome: str = ""


Runs = dict[str, Callable[[], Timing]]


class Comparison(NamedTuple):
    """Each run times itself, so that it can leave out its preparation.

    A peer named "PEER, VARIANT" has the precision and layout of our run "VARIANT", which is then compared with it.
    """

    title: str
    ours: Runs
    peers: Runs


class OutOfTime(BaseException):
    """No `Exception`, which the code that it stops might catch."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    previous = signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3), 2)  # it repeats, since a finaliser swallows errors
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def clock(device: torch.device) -> float:
    """The time when the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_megabytes(work: Callable[[], object], device: torch.device) -> float:
    """Above what was held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - held) / 2**20
    if sys.platform == "linux":
        return added_peak(work)
    work()
    return float("nan")


def compare(comparison: Comparison, device: torch.device, seconds: float, rounds: int) -> str:
    """The first round warms up and measures memory. The runs alternate, so that a slow spell hits them all."""
    runs, start = comparison.ours | comparison.peers, time.monotonic()
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    peaks = {}

    def record(name: str) -> None:
        timings[name].append(runs[name]())

    with suppress(OutOfTime), time_limit(seconds):
        for name in runs:
            peaks[name] = peak_megabytes(partial(record, name), device)
        for done in range(1, rounds + 1):
            if (time.monotonic() - start) * (done + 1) / done > seconds:
                break
            for name in runs:
                record(name)
    return table(comparison, timings, peaks)


def table(comparison: Comparison, timings: dict[str, list[Timing]], peaks: dict[str, float]) -> str:
    rounds = min(map(len, timings.values())) - 1
    counted = slice(1, rounds + 1) if rounds > 0 else slice(1)
    seconds = {name: [timing.seconds for timing in timings[name][counted]] for name in peaks}
    variants = {f"{peer}, {name}" for peer in comparison.peers for name in comparison.ours}
    peers = [name for name in comparison.peers if name in peaks and name not in variants]
    basis = f"medians of {rounds} after a warm-up" if rounds > 0 else "one call each, with no warm-up"
    lines = [f"{comparison.title} ({basis})"]
    lines.append(f"  {'':38}{'ms':>9}{'peak MB':>9}  " + "".join(f"{f'speed / {peer}':30}" for peer in peers))
    for name in timings:
        if name not in peaks:
            lines.append(f"  {name:38} out of time")
            continue
        alike = (f"{peer}, {name}" if f"{peer}, {name}" in timings else peer for peer in peers)
        ratios = "".join(
            f"{describe_ratio(seconds[peer], seconds[name]) if peer != name and peer in peaks else '':30}"
            for peer in alike
        )
        figures = f"{1e3 * statistics.median(seconds[name]):9.1f}{peaks[name]:9.0f}"
        lines.append(f"  {name:38}{figures}  {ratios}{timings[name][-1].outcome}")
    return "\n".join(line.rstrip() for line in lines)
