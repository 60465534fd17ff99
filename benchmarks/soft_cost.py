"""Building projectors, and a step with SoftEquivariance. Run: python -m benchmarks.soft_cost

The goals are a Schur route at least 100 times as fast as the dense one, and a step of at most 1.05 times a plain one.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from lightning import Callback
from torch.utils.data import DataLoader

from benchmarks.common import describe_machine, describe_ratio, quiet_trainer, time_interleaved
from lightning_robust.callbacks import SoftEquivariance
from lightning_robust.modules import ResNet
from lightning_robust.symmetry import as_representation, equivariant_projector
from lightning_robust.symmetry._spectrum import spectrum_of

METHODS = {
    "plain": Callback,
    "softness": partial(SoftEquivariance, "C4", softness=0.5),
    "max_error": partial(SoftEquivariance, "C4", max_error=0.05),
}


def build_and_apply(source: str, target: str, route: str) -> None:
    spectrum_of.cache_clear()
    reps = as_representation("C4", source), as_representation("C4", target)
    equivariant_projector(*reps, softness=0.5, route=route)(torch.rand(reps[1].size, reps[0].size))


def compare_routes() -> None:
    runs = {route: partial(build_and_apply, "grid(8,8)", "grid(8,8)", route) for route in ("dense", "schur")}
    runs["14x14"] = partial(build_and_apply, "grid(14,14)", "grid(14,14)", "auto")
    runs["37x37 position grid"] = partial(build_and_apply, "S", "grid(37,37)", "auto")
    seconds = time_interleaved(runs, rounds=3)
    print(", ".join(f"{name} {statistics.median(values):.3f} s" for name, values in seconds.items()))
    print(f"at 8x8, the largest dense size, dense over Schur: {describe_ratio(seconds['dense'], seconds['schur'])}")


class Stopwatch(Callback):
    """When each step ends, and how much of it lies between one backward pass and the next forward pass."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.outside_passes: list[float] = []
        self.backward_end: float | None = None

    def on_train_batch_start(self, *_: object) -> None:
        if self.backward_end is not None:
            self.outside_passes.append(time.perf_counter() - self.backward_end)

    def on_after_backward(self, *_: object) -> None:
        self.backward_end = time.perf_counter()

    def on_train_batch_end(self, *_: object) -> None:
        self.ends.append(time.perf_counter())


def compare_steps(rounds: int, steps: int) -> None:
    data = DataLoader([(torch.rand(128, 3, 32, 32), torch.randint(10, (128,)))] * (steps + 1), batch_size=None)
    seconds: dict[str, list[float]] = {name: [] for name in METHODS}
    outside: dict[str, list[float]] = {name: [] for name in METHODS}
    for _ in range(rounds):
        for name, method in METHODS.items():
            watch = Stopwatch()
            quiet_trainer(method(), watch, max_epochs=1).fit(ResNet(depth=18, optimizer="sgd"), data)
            seconds[name].append((watch.ends[-1] - watch.ends[0]) / steps)
            outside[name] += watch.outside_passes
    plain = statistics.median(seconds["plain"])
    print(f"ResNet-18, batch 128: a plain step takes {plain:.2f} s. Against it:")
    for name in list(METHODS)[1:]:
        # The callback does nothing within the passes, whose time varies by more than it costs.
        added = statistics.median(outside[name]) - statistics.median(outside["plain"])
        print(f"  {name:10} {describe_ratio(seconds[name], seconds['plain'])}; outside the passes {added / plain:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    compare_routes()
    compare_steps(options.rounds, options.steps)


if __name__ == "__main__":
    main()
