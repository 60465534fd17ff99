"""AdvEOAP against adversarial training at equal time, under Triage. Run: python -m benchmarks.ensemble_equal_time

It times a step of each method, and gives each the number of steps that fills the same time, with a whole cosine
schedule. Each method's learning rate, and then AdvEOAP's weights, are chosen on validation images with a seed of their
own. Run it again to go on after an interruption.
"""

import dataclasses
import math
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from scipy import stats

from benchmarks.common import CACHE, describe_machine, describe_ratio, quiet_trainer
from benchmarks.ensemble_training import Training, untrained
from benchmarks.fashion import ShuffledBatches, fashion
from benchmarks.jobs import by_row, folder_for, in_parallel, kept, parser_for, print_table, settings_from
from lightning_robust.attacks import Triage
from lightning_robust.callbacks import AdvEOAP, AdversarialTraining

# logdet_weight, entropy_weight and task_weight.
WEIGHTS = {
    "default": (0.5, 10, 1),
    "paper": (0.5, 10, 0),
    "zero": (0, 0, 0),
    "weak": (0.1, 2, 0),
    "logdet": (0.5, 0, 0),
    "entropy": (0, 10, 0),
}
BASELINE = "adversarial"
LEARNING_RATES = (0.005, 0.01, 0.02)
TUNING_SEED = 100
BATCH_SIZE = 500
COLUMNS = {"steps": ("Steps", 1, 0), "seconds": ("Training, s", 1, 1), "clean": ("Clean", 100, 1)}
COLUMNS |= {"robust": ("Triage", 100, 1)}


@dataclasses.dataclass(frozen=True)
class Study:
    """Every run gets the time in which adversarial training of the same members takes `steps` steps."""

    steps: int = 200
    batch_size: int = 128
    images: int = 25_600
    val_images: int = 1000
    test_images: int = 2000
    timed_steps: int = 4
    timed_rounds: int = 7
    device: str = "cpu"


class Run(NamedTuple):
    members: int
    method: str
    lr: float
    seed: int = TUNING_SEED
    split: str = "val"


class StepClock(Callback):
    """On a CPU it reads the process's own time, which other processes disturb less."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        on_cpu = module.device.type == "cpu"
        if not on_cpu:
            torch.cuda.synchronize()
        self.ends.append(time.process_time() if on_cpu else time.perf_counter())


def trained(study: Study, run: Run, steps: int) -> tuple[LightningModule, float]:
    """With the mean seconds of a step, after the first. A seed gives all methods the same first weights and batches."""
    setup, clock = Training(members=run.members, lr=run.lr), StepClock()
    module = untrained(setup, BASELINE, run.seed)
    method = (
        AdversarialTraining(setup.attack) if run.method == BASELINE else AdvEOAP(setup.attack, *WEIGHTS[run.method])
    )
    batches = ShuffledBatches(*fashion("train", study.images, study.device), study.batch_size, run.seed)
    trainer = quiet_trainer(method, clock, max_steps=steps, limit_val_batches=0, accelerator=study.device, devices=1)
    trainer.fit(module, batches)
    return module.to(study.device).eval(), (clock.ends[-1] - clock.ends[0]) / (steps - 1)


def step_seconds(study: Study, members: int) -> dict[str, list[float]]:
    """For each method and round. The methods alternate. AdvEOAP computes all of its terms whatever their weights."""
    seconds: dict[str, list[float]] = {BASELINE: [], "default": []}
    for _ in range(study.timed_rounds):
        for method, times in seconds.items():
            times.append(trained(study, Run(members, method, LEARNING_RATES[0]), study.timed_steps + 1)[1])
    return seconds


def kept_seconds(study: Study, folder: Path, members: int) -> tuple[list[float], list[float]]:
    """Of a step of AdvEOAP, and of the baseline."""
    seconds = kept(folder / f"{members}-costs.json", partial(step_seconds, study, members))
    return seconds["default"], seconds[BASELINE]


def measure(study: Study, run: Run, steps: int) -> dict:
    module, seconds = trained(study, run, steps)
    images, labels = fashion(run.split, getattr(study, f"{run.split}_images"), study.device)
    clean, survives = [], []
    for x, y in zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
        adversarial = Triage(Training.eps)(module, x, y)
        with torch.no_grad():
            correct = module(x).argmax(dim=1) == y
            clean += correct.tolist()
            survives += (correct & (module(adversarial).argmax(dim=1) == y)).int().tolist()
    accuracies = {"clean": statistics.fmean(clean), "robust": statistics.fmean(survives)}
    return {"steps": steps, "seconds": steps * seconds, **accuracies, "survives": survives}


def result_of(study: Study, folder: Path, run: Run) -> dict:
    cost = statistics.median(map(operator.truediv, *kept_seconds(study, folder, run.members)))
    steps = study.steps if run.method == BASELINE else max(round(study.steps / cost), 2)
    return kept(folder / f"{'-'.join(map(str, run))}.json", partial(measure, study, run, steps))


def paired_difference(ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]]) -> tuple[float, float]:
    """The mean difference of two tables of seeds by images, and half of its 95% interval, for new seeds and images.

    The noise of single cells counts in both parts, so the interval errs on the wide side.
    """
    gaps = torch.tensor(ours, dtype=torch.float64) - torch.tensor(theirs, dtype=torch.float64)
    halves = [
        stats.t.ppf(0.975, len(means) - 1) * means.std().item() / math.sqrt(len(means)) if len(means) > 1 else math.inf
        for means in (gaps.mean(dim=1), gaps.mean(dim=0))
    ]
    return gaps.mean().item(), math.hypot(*halves)


def label(run: Run) -> str:
    weights = "" if run.method == BASELINE else f" {WEIGHTS[run.method]}"
    return f"{run.members} members, {run.method}{weights}, lr {run.lr}"


def tabled(study: Study, folder: Path, workers: int, runs: list[Run]) -> dict[str, dict[str, list]]:
    rows = by_row(map(label, runs), in_parallel(partial(result_of, study, folder), runs, workers))
    print_table(rows, COLUMNS)
    return rows


def tuned(members: int, results: Callable[[list[Run]], dict]) -> tuple[Run, Run]:
    """The best run of the baseline, and that of AdvEOAP."""

    def best(runs: list[Run]) -> Run:
        rows = results(runs)
        return max(runs, key=lambda run: rows[label(run)]["robust"])

    theirs, ours = (best([Run(members, method, lr) for lr in LEARNING_RATES]) for method in (BASELINE, "paper"))
    return theirs, best([ours._replace(method=method) for method in WEIGHTS])


def print_difference(ours: dict[str, list], theirs: dict[str, list]) -> None:
    gap, half = (100 * value for value in paired_difference(ours["survives"], theirs["survives"]))
    by_seed = [round(100 * (own - base), 2) for own, base in zip(ours["robust"], theirs["robust"], strict=True)]
    print(f"\nAdvEOAP less {BASELINE}: {gap:+.1f} points ({gap - half:+.1f} to {gap + half:+.1f}), by seed {by_seed}")


def main() -> None:
    parser = parser_for(__doc__, Study, device=("cpu", "cuda"))
    parser.add_argument("--members", nargs="+", type=int, default=[3, 8])
    parser.add_argument("--tune-each", action="store_true", help="tune at every number of members, not only the first")
    options = parser.parse_args()
    study = settings_from(options, Study)
    folder = folder_for(study, CACHE / "equal_time")
    torch.set_num_threads(1)  # steps are timed as the workers take them
    print(f"{describe_machine(study.device)}\n{study}\nResults are kept in {folder}")
    for members in options.members:  # before the workers start, and compete
        cost = describe_ratio(*kept_seconds(study, folder, members))
        print(f"With {members} members, a step of AdvEOAP takes {cost} as long.")
    results = partial(tabled, study, folder, options.workers)
    for members in options.members:
        chosen = tuned(members if options.tune_each else options.members[0], results)
        runs = [Run(members, run.method, run.lr, seed, "test") for seed in options.seeds for run in chosen]
        theirs, ours = results(runs).values()
        print_difference(ours, theirs)


if __name__ == "__main__":
    main()
