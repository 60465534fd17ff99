"""Timing, and the model and data that the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust.data import FashionMNISTDataModule
from lightning_robust.nets import resnet20

_CACHE = Path(__file__).parent / ".cache"


def describe_machine() -> str:
    return (
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, "
        f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    )


def time_interleaved(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each run in each round. They take turns, so that a slow spell of the machine hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def describe_ratio(numerators: list[float], denominators: list[float]) -> str:
    """The median of the ratios within rounds, and their range."""
    ratios = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def cifar_shaped(loader: DataLoader, count: int) -> tuple[Tensor, Tensor]:
    """The first Fashion-MNIST images of a loader, padded to 3x32x32."""
    images, labels = zip(*(loader.dataset[index] for index in range(count)), strict=True)
    return nn.functional.pad(torch.stack(images), (2, 2, 2, 2)).repeat(1, 3, 1, 1), torch.tensor(labels)


def held_out_images(count: int) -> tuple[Tensor, Tensor]:
    return cifar_shaped(FashionMNISTDataModule().test_dataloader(), count)


def trained_resnet20() -> nn.Module:
    """One epoch of plain training on 40,000 Fashion-MNIST images. It takes minutes, so the weights are kept."""
    torch.manual_seed(0)
    data = FashionMNISTDataModule()
    model = resnet20(mean=data.mean, std=data.std)
    path = _CACHE / "resnet20.pt"
    if not path.exists():
        x, y = cifar_shaped(data.train_dataloader(), 40_000)
        batches = list(zip(x.split(128), y.split(128), strict=True))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=len(batches))
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()
        _CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()
