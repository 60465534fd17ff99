"""All ensemble defences on the same members, data and attacks. Run: python -m benchmarks.ensemble_comparison

Run it again to go on after an interruption; after editing a method, delete its files from the folder that it prints.
The goal for AdvEOAP is a transfer rate at least 0.15 below that of adversarial training, with no lower accuracy under
PGD. For the papers' scale, fetch the data with CIFAR10DataModule(download=True).prepare_data(), and give for example:

    --data cifar10 --architecture resnet20 --eps 0.031372549 --images 45000 --epochs 250 --batch-size 256 --augment
    --attack-steps 10 --optimizer sgd --lr 0.1 --weight-decay 5e-4
    --test-images 10000 --strong-images 10000 --device cuda
"""

import argparse
import dataclasses
import statistics
import warnings
from functools import partial

from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchmetrics import Metric

from benchmarks.common import describe_machine
from benchmarks.ensemble_cost import epoch_seconds
from benchmarks.ensemble_training import ARCHITECTURES, DATA, METHODS, Training, data_of, folder_of, trained
from benchmarks.jobs import by_row, folder_for, in_parallel, kept, parser_for, print_table, settings_from
from lightning_robust import Ensemble, RobustnessWarning
from lightning_robust.attacks import MORA, PGD, AutoAttack, Transfer, WorstCase
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy, DiversityDecomposition, TransferRate

SURROGATES, SURROGATE_SEED = ("plain", "adversarial"), 1000
BATCH_SIZE = 500
# The heading, scale and decimals of each metric, in two tables.
TABLES = (
    {
        "clean": ("Clean", 100, 1),
        "pgd": ("PGD", 100, 1),
        "pgd_on_subset": ("PGD, on the subset", 100, 1),
        "worst": ("Worst case, on the subset", 100, 1),
        "black_box": ("Black box", 100, 1),
        "transfer": ("Transfer rate", 1, 2),
    },
    {
        "average_loss": ("Members' loss", 1, 2),
        "gradient": ("Gradient diversity", 1, 2),
        "cross": ("Cross diversity", 1, 2),
        "ensemble_loss": ("Loss of the mean logits", 1, 2),
        "seconds": ("Epoch, s", 1, 1),
        "times_plain": ("Over the first row", 1, 1),
    },
)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """MORA and AutoAttack get the first `strong_images` of the `test_images`."""

    split: str = "test"
    test_images: int = 2000
    strong_images: int = 100
    strong_steps: int = 100
    queries: int = 5000


def measure(setup: Training, evaluation: Evaluation, method: str, seed: int, device: str) -> dict:
    images = getattr(data_of(setup), f"{evaluation.split}_dataloader")().dataset
    module, pgd = trained(setup, method, seed, device), PGD(setup.eps, steps=20)
    surrogates = [Transfer(pgd, trained(setup, name, SURROGATE_SEED, device)) for name in SURROGATES]
    steps = evaluation.strong_steps
    strong = [pgd, MORA(setup.eps, steps), AutoAttack(setup.eps, steps=steps, queries=evaluation.queries)]

    def run(metric: Metric, count: int, model: nn.Module = module) -> Tensor | dict[str, Tensor]:
        for x, y in DataLoader(Subset(images, range(min(count, len(images)))), BATCH_SIZE):
            metric.to(device).update(model, x.to(device), y.to(device))
        return metric.compute()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RobustnessWarning)
        metrics = {
            "clean": run(CleanAccuracy(), evaluation.test_images),
            "pgd": run(AdversarialAccuracy(pgd), evaluation.test_images),
            "pgd_on_subset": run(AdversarialAccuracy(pgd), evaluation.strong_images),
            "worst": run(AdversarialAccuracy(WorstCase(strong)), evaluation.strong_images),
            "black_box": run(AdversarialAccuracy(WorstCase(surrogates)), evaluation.test_images),
            "transfer": run(TransferRate(pgd), evaluation.test_images),
            **run(DiversityDecomposition(setup.eps), evaluation.test_images, Ensemble(module.members)),
        }
    notes = sorted({str(warning.message) for warning in caught if warning.category is RobustnessWarning})
    return {**{name: value.item() for name, value in metrics.items()}, "warnings": notes}


def result_of(setup: Training, evaluation: Evaluation, device: str, job: tuple[str, int]) -> dict:
    path = folder_for(evaluation, folder_of(setup)) / f"{job[0]}-{job[1]}.json"
    return kept(path, partial(measure, setup, evaluation, *job, device))


def prepare_surrogate(setup: Training, device: str, method: str) -> None:
    trained(setup, method, SURROGATE_SEED, device)


def print_tables(metrics: dict[str, dict[str, list]]) -> None:
    for table in TABLES:
        print_table(metrics, table)
    for method, values in metrics.items():
        for message in sorted({message for messages in values["warnings"] for message in messages}):
            print(f"{method}: {message}")
    for peer in [name for name in ("adversarial", "adversarial-each") if {name, "AdvEOAP"} <= metrics.keys()]:
        for key in ("transfer", "pgd", "worst"):
            gaps = [ours - theirs for ours, theirs in zip(metrics["AdvEOAP"][key], metrics[peer][key], strict=True)]
            print(f"AdvEOAP less {peer}, {key}: {statistics.mean(gaps):+.3f}, by seed {[round(g, 3) for g in gaps]}")


def parse_options() -> argparse.Namespace:
    parser = parser_for(__doc__, Training, Evaluation, data=DATA, architecture=ARCHITECTURES, split=("val", "test"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--timed-batches", type=int, default=20, help="in each of three rounds, after all else")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    setup, evaluation = settings_from(options, Training), settings_from(options, Evaluation)
    print(f"{describe_machine(options.device)}\n{setup}\n{evaluation}\nResults are kept in {folder_of(setup)}")
    in_parallel(partial(prepare_surrogate, setup, options.device), SURROGATES, options.workers)
    jobs = [(method, seed) for seed in options.seeds for method in options.methods]
    results = in_parallel(partial(result_of, setup, evaluation, options.device), jobs, options.workers)
    metrics = by_row((method for method, _ in jobs), results)
    seconds = epoch_seconds(setup, options.methods, options.device, options.timed_batches, rounds=3)
    for method, times in seconds.items():
        ratios = [own / first for own, first in zip(times, seconds[options.methods[0]], strict=True)]
        metrics[method] |= {"seconds": times, "times_plain": ratios}
    print_tables(metrics)


if __name__ == "__main__":
    main()
