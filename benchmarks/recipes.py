"""The recipes for a single model, on Fashion-MNIST. Run: python -m benchmarks.recipes

Run it again to go on after an interruption; after editing a recipe, delete its files from the folder that it prints.
"""

import dataclasses
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import CACHE, describe_machine, quiet_trainer
from benchmarks.fashion import ShuffledBatches, fashion
from benchmarks.jobs import by_row, folder_for, in_parallel, kept, parser_for, print_table, settings_from
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import (
    AWP,
    TRADES,
    AdversarialTraining,
    FastAdversarialTraining,
    RobustnessMonitor,
    SpectralClip,
)
from lightning_robust.data import FashionMNISTDataModule
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy
from lightning_robust.modules import Classifier

FOLDER = CACHE / "recipes"
VALIDATION_IMAGES = 500
COLUMNS = {"clean": ("Clean", 100, 1), "triage": ("Triage", 100, 1), "time": ("Time, over the first row", 1, 1)}


@dataclasses.dataclass(frozen=True)
class Study:
    eps: float = 0.1
    width: int = 8
    images: int = 20_000
    epochs: int = 6
    batch_size: int = 128
    lr: float = 3e-3
    split: str = "test"
    test_images: int = 2000
    device: str = "cpu"


def cnn(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, width, 3, 2, 1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(2 * width * 49, 8 * width), nn.ReLU(), nn.Linear(8 * width, 10)),
    )


def whole_recipe(eps: float, folder: str) -> list[Callback]:
    monitor = RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(eps, steps=10))}, progress_seconds=None)
    return [
        TRADES(eps),
        AWP(),
        EMAWeightAveraging(decay=0.995),
        monitor,
        ModelCheckpoint(folder, monitor="val/pgd", mode="max"),
    ]


RECIPES: dict[str, Callable[[float, str], list[Callback]]] = {
    "Plain": lambda *_: [],
    "SpectralClip": lambda *_: [SpectralClip()],
    "FastAdversarialTraining": lambda eps, _: [FastAdversarialTraining(eps)],
    "FastAdversarialTraining, warm-up": lambda eps, _: [FastAdversarialTraining(eps, warmup_epochs=1)],
    "AdversarialTraining": lambda eps, _: [AdversarialTraining(PGD(eps, steps=10))],
    "AdversarialTraining, warm-up": lambda eps, _: [AdversarialTraining(PGD(eps, steps=10), warmup_epochs=1)],
    "AdversarialTraining, AWP": lambda eps, _: [AdversarialTraining(PGD(eps, steps=10)), AWP()],
    "TRADES": lambda eps, _: [TRADES(eps)],
    "TRADES, AWP": lambda eps, _: [TRADES(eps), AWP()],
    "TRADES, AWP, averaging, best checkpoint": whole_recipe,
}


def trained(study: Study, recipe: str, seed: int) -> tuple[Classifier, int]:
    """And its number of steps. A seed gives every recipe the same first weights and the same batches."""
    torch.manual_seed(seed)
    source = FashionMNISTDataModule
    module = Classifier(cnn(study.width), mean=source.mean, std=source.std, lr=study.lr, scheduler="cosine")
    batches = ShuffledBatches(*fashion("train", study.images, study.device), study.batch_size, seed)
    held_out = DataLoader(TensorDataset(*fashion("val", VALIDATION_IMAGES)), VALIDATION_IMAGES)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = RECIPES[recipe](study.eps, folder)
        selects = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        settings = {"accelerator": study.device, "devices": 1, "num_sanity_val_steps": 0}
        trainer = quiet_trainer(*callbacks, max_epochs=study.epochs, enable_checkpointing=selects, **settings)
        trainer.fit(module, batches, held_out if selects else None)
        if selects:
            best = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
            module.load_state_dict(best["state_dict"])
    return module.to(study.device).eval(), trainer.global_step


def measure(study: Study, recipe: str, seed: int) -> dict:
    module, steps = trained(study, recipe, seed)
    x, y = fashion(study.split, study.test_images, study.device)
    metrics = {"clean": CleanAccuracy().to(study.device), "triage": AdversarialAccuracy(eps=study.eps).to(study.device)}
    for metric in metrics.values():
        metric.update(module, x, y)
    return {"steps": steps} | {name: metric.compute().item() for name, metric in metrics.items()}


def result_of(study: Study, job: tuple[str, int]) -> dict:
    return kept(path_of(study, *job), partial(measure, study, *job))


def path_of(study: Study, recipe: str, seed: int) -> Path:
    return folder_for(study, FOLDER) / f"{recipe.replace(', ', '+').replace(' ', '-')}-{seed}.json"


def relative_times(study: Study, recipes: list[str], rounds: int) -> dict[str, list[float]]:
    """Of one whole epoch, with its checks and its validation. The recipes alternate, and a short round warms up."""
    seconds: dict[str, list[float]] = {recipe: [] for recipe in recipes}
    for images in (2 * study.batch_size, *[study.images] * rounds):
        fashion("train", images, study.device)
        for recipe, times in seconds.items():
            start = time.perf_counter()
            trained(dataclasses.replace(study, epochs=1, images=images), recipe, 0)
            times.append(time.perf_counter() - start)
    first = seconds[recipes[0]]
    print(f"An epoch of {recipes[0]} takes {torch.tensor(first[1:]).median():.2f} s.")
    return {recipe: [a / b for a, b in zip(own[1:], first[1:], strict=True)] for recipe, own in seconds.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__, Study, split=("val", "test"), device=("cpu", "cuda"))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=3, help="of timing, after all else; 0 for none")
    options = parser.parse_args(arguments)
    study = settings_from(options, Study)
    print(f"{describe_machine(study.device)}\n{study}\nResults are kept in {folder_for(study, FOLDER)}")
    jobs = [(recipe, seed) for seed in options.seeds for recipe in reversed(options.recipes)]  # the long ones first
    results = by_row((recipe for recipe, _ in jobs), in_parallel(partial(result_of, study), jobs, options.workers))
    rows = {recipe: results[recipe] for recipe in options.recipes}
    for recipe, times in relative_times(study, options.recipes, options.rounds).items() if options.rounds else ():
        rows[recipe]["time"] = times
    print_table(rows, {key: style for key, style in COLUMNS.items() if options.rounds or key != "time"})
    for recipe, row in rows.items():
        if min(row["steps"]) < study.epochs * (study.images // study.batch_size):
            print(f"{recipe} stopped early, after {row['steps']} steps.")


if __name__ == "__main__":
    main()
