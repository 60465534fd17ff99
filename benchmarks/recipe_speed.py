"""A training step of each recipe on ResNet-20, against hand-written loops. Run: python -m benchmarks.recipe_speed

The goals: TRADES and AdversarialTraining are at least 1.5 times as fast as by hand, and fast training costs at most 2.5
plain steps. The callbacks run under a Trainer, and the loops without one. What happens once in an epoch is left out,
and so are fast training's checks, which come every 100 steps. benchmarks.recipes times whole epochs.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.common import describe_machine, describe_ratio, held_out_images, quiet_trainer, trained_resnet20
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AWP, TRADES, AdversarialTraining, FastAdversarialTraining

EPS, STEPS, BETA = 8 / 255, 10, 6.0
Batches = list[tuple[Tensor, Tensor]]


def plain_loss(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(net(x), y)


def pgd_loss(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    net.eval()
    adversarial = ascend(net, x, torch.empty_like(x).uniform_(-EPS, EPS), partial(F.cross_entropy, target=y))
    return F.cross_entropy(net.train()(adversarial), y)


def trades_loss(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Each pass is made once: one for the search's target, and two with gradients for the weights."""
    with torch.no_grad():
        target = net.eval()(x)
    adversarial = ascend(net, x, 0.001 * torch.randn_like(x), partial(divergence, target))
    logits = net.train()(x)
    return F.cross_entropy(logits, y) + BETA * divergence(logits, net(adversarial))


def divergence(clean: Tensor, moved: Tensor) -> Tensor:
    return F.kl_div(moved.log_softmax(dim=1), clean.log_softmax(dim=1), reduction="batchmean", log_target=True)


def ascend(net: nn.Module, x: Tensor, start: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
    """With the weights frozen, so that no pass keeps or computes anything for their gradients."""
    low, high = (x - EPS).clamp_(min=0), (x + EPS).clamp_(max=1)
    found = (x + start).clamp_(low, high)
    net.requires_grad_(False)
    for _ in range(STEPS):
        (gradient,) = torch.autograd.grad(loss_of(net(found.requires_grad_())), found)
        found = found.detach().add(gradient.sign(), alpha=EPS / 4).clamp_(low, high)
    net.requires_grad_(True)
    return found


BY_HAND = {"plain": plain_loss, "AdversarialTraining": pgd_loss, "TRADES": trades_loss}
CALLBACKS = {
    "AdversarialTraining": lambda: [AdversarialTraining(PGD(EPS, STEPS))],
    "TRADES": lambda: [TRADES(EPS, BETA, STEPS)],
    "FastAdversarialTraining": lambda: [FastAdversarialTraining(EPS)],
    "AWP": lambda: [AWP()],
    "TRADES and AWP": lambda: [TRADES(EPS, BETA, STEPS), AWP()],
}


class Module(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return plain_loss(self, *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)


class Laps(Callback):
    """Times the steps after the first, in which the callbacks get to know the module."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._ends = clock, []

    def on_train_batch_end(self, *_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._ends.append(self._clock())

    def seconds_per_step(self) -> float:
        return (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)


def by_hand(name: str, net: nn.Module, batches: Batches, laps: Laps) -> None:
    optimizer = Module(net).configure_optimizers()
    for x, y in batches:
        optimizer.zero_grad()
        BY_HAND[name](net, x, y).backward()
        optimizer.step()
        laps.on_train_batch_end()


def with_callbacks(name: str, net: nn.Module, batches: Batches, laps: Laps) -> None:
    trainer = quiet_trainer(*CALLBACKS[name](), laps, accelerator=batches[0][0].device.type, devices=1, max_epochs=1)
    trainer.fit(Module(net), iter(batches))


def measure(net: nn.Module, batches: Batches, rounds: int, clock: Callable[[], float]) -> dict[str, list[float]]:
    """Seconds per step in each round. The runs alternate, so that a slow spell of the machine hits them all."""
    runs = {}
    for name in BY_HAND | CALLBACKS:
        runs |= {f"{name}, by hand": partial(by_hand, name)} if name in BY_HAND else {}
        runs |= {name: partial(with_callbacks, name)} if name in CALLBACKS else {}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run(copy.deepcopy(net).train(), batches, laps := Laps(clock))
            seconds[name].append(laps.seconds_per_step())
    return seconds


def report(seconds: dict[str, list[float]]) -> None:
    print("\n| Step | Seconds | In plain steps | Speed-up over the loop |\n|---|---|---|---|")
    for name, times in seconds.items():
        cost, loop = describe_ratio(times, seconds["plain, by hand"]), seconds.get(f"{name}, by hand")
        print(f"| {name} | {statistics.median(times):.3f} | {cost} | {describe_ratio(loop, times) if loop else ''} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--channels-last", action="store_true", help="for the net, in every run")
    parser.add_argument("--process-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    net = trained_resnet20().to(options.device, memory_format=layout)
    x, y = held_out_images((options.steps + 1) * options.batch_size, options.device)
    batches = list(zip(x.split(options.batch_size), y.split(options.batch_size), strict=True))
    print(describe_machine(options.device))
    report(measure(net, batches, options.rounds, time.process_time if options.process_time else time.perf_counter))


if __name__ == "__main__":
    main()
