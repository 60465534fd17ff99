"""Plain, clipped and LOTOS ensembles, in the white and the black box. Run: python -m benchmarks.lotos_transfer

On the strided CNN, `LOTOS()` has to halve the transfer rate of both others, gain accuracy under PGD, and cost at most
5 points of clean accuracy. To compare settings, use `--split val --seeds 100`.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from lightning import Callback
from torch import Tensor, nn

from benchmarks import jobs
from benchmarks.common import CACHE, describe_machine, quiet_trainer
from benchmarks.fashion import ShuffledBatches, fashion
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, SpectralClip
from lightning_robust.metrics import AdversarialAccuracy, TransferRate
from lightning_robust.modules import EnsembleClassifier
from lightning_robust.nets import resnet20
from lightning_robust.spectral import estimate_singular, find_operators


@dataclass(frozen=True)
class Study:
    images: int = 10_000
    epochs: int = 3
    batch_size: int = 64
    optimizer: str = "adam"
    lr: float = 0.002
    split: str = "test"
    clean_images: int = 2000
    attacked_images: int = 500
    triage_images: int = 100
    eps: float = 0.05
    device: str = "cpu"

    @property
    def attack(self) -> PGD:
        return PGD(self.eps, steps=10, early_stop=False)


def strided() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def pooled(batch_norm: bool = False) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        norm = [nn.BatchNorm2d(outputs)] if batch_norm else []
        return [nn.Conv2d(inputs, outputs, 3, padding=1), *norm, nn.MaxPool2d(2), nn.ReLU()]

    return nn.Sequential(*stage(1, 8), *stage(8, 16), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))


ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "strided": strided,
    "pooled": pooled,
    "pooled-bn": partial(pooled, batch_norm=True),
    "resnet20": partial(resnet20, 10, 1, batch_norm=False),
    "resnet20-bn": partial(resnet20, 10, 1),
}
METHODS: dict[str, Callable[[], Callback]] = {
    "plain": Callback,
    "SpectralClip": SpectralClip,
    "LOTOS": LOTOS,
    "paper": partial(LOTOS, weight=0.05, mal=0.8, max_norm=1.0),
}
SURROGATES = ("plain", "LOTOS")

WHITE_BOX = {
    "clean": ("Clean", 100, 1),
    "pgd": ("PGD", 100, 1),
    "triage": ("Triage", 100, 1),
    "transfer": ("Transfer rate", 1, 2),
    "on_vectors": ("Gain on top vectors", 1, 2),
    "on_attacks": ("Gain on attacks", 1, 2),
    "seconds": ("Seconds", 1, 0),
}
BLACK_BOX = {
    f"{surrogate} {source}": (f"{surrogate}, {source}", 100, 1)
    for surrogate in SURROGATES
    for source in ("members", "whole")
}


def folder_of(study: Study) -> Path:
    return jobs.folder_for(study, CACHE / "lotos_transfer")


def trained(study: Study, architecture: str, method: str, seed: int) -> tuple[EnsembleClassifier, float]:
    """Three members in eval mode, and the seconds that their training took: on a CPU, those of the process."""
    torch.manual_seed(seed)
    members = [ARCHITECTURES[architecture]() for _ in range(3)]
    module = EnsembleClassifier(members, mean=0.286, std=0.353, optimizer=study.optimizer, lr=study.lr)
    module.to(memory_format=torch.channels_last)
    path = folder_of(study) / f"{architecture}-{method}-{seed}.pt"
    if not path.exists():
        batches = ShuffledBatches(*fashion("train", study.images, study.device), study.batch_size, seed)
        clock = time.process_time if study.device == "cpu" else time.perf_counter
        trainer, start = quiet_trainer(METHODS[method](), max_epochs=study.epochs, accelerator=study.device), clock()
        trainer.fit(module, batches)
        torch.save((module.state_dict(), clock() - start), unfinished := path.with_suffix(".unfinished"))
        unfinished.replace(path)
    weights, seconds = torch.load(path, weights_only=True)
    module.load_state_dict(weights)
    return module.to(study.device).eval(), seconds


def samples(study: Study, count: int) -> tuple[Tensor, Tensor]:
    x, y = fashion(study.split, study.clean_images, study.device)
    return x[:count], y[:count]


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return (torch.cat([model(part) for part in x.split(250)]).argmax(dim=1) == y).float().mean().item()


@torch.no_grad()
def gains_on_others(members: nn.ModuleList, x: Tensor, changes: list[Tensor]) -> dict[str, float]:
    """A first layer's gain on the others' top vectors, and on their attacks, as shares of that on its own."""
    layers = [list(find_operators(member, x[:2], batch_norm="paired").values())[:2] for member in members]
    operators = [second if second.batch_norm is not None else first for first, second in layers]

    def share(inputs: list[Tensor]) -> float:
        gains = [[(operator(v).norm() / v.norm()).item() for v in inputs] for operator in operators]
        return statistics.mean(gains[a][b] / gains[a][a] for a, b in itertools.permutations(range(len(members)), 2))

    vectors = [estimate_singular(operator).vectors for operator in operators]
    return {"on_vectors": share(vectors), "on_attacks": share(changes)}


def white_box(study: Study, job: tuple[str, str, int]) -> dict:
    def measure() -> dict:
        module, seconds = trained(study, *job)
        x, y = samples(study, study.attacked_images)
        few = x[:50], y[:50]
        results = {
            "clean": accuracy(module, *samples(study, study.clean_images)),
            "pgd": AdversarialAccuracy(PGD(study.eps, steps=10))(module, x, y).item(),
            "transfer": TransferRate(study.attack).to(study.device)(module, x, y).item(),
            **gains_on_others(module.members, x, [study.attack(member, *few) - few[0] for member in module.members]),
            "seconds": seconds,
        }
        if study.triage_images:
            results["triage"] = AdversarialAccuracy(eps=study.eps)(module, *samples(study, study.triage_images)).item()
        return results

    return jobs.kept(folder_of(study) / f"{'-'.join(map(str, job))}.json", measure)


def black_box(study: Study, methods: list[str], job: tuple[str, int, int]) -> dict:
    """Each method's accuracy on inputs made on surrogates of another seed: on each member alone, and on the whole."""
    architecture, seed, surrogates_seed = job

    def measure() -> dict:
        x, y = samples(study, study.attacked_images)
        targets = {method: trained(study, architecture, method, seed)[0] for method in methods}
        results: dict[str, dict[str, float]] = {method: {} for method in methods}
        for name in SURROGATES:
            surrogate = trained(study, architecture, name, surrogates_seed)[0]
            for kind, sources in {"members": surrogate.members, "whole": [surrogate]}.items():
                attacked = torch.cat([study.attack(source, x, y) for source in sources])
                for method, target in targets.items():
                    results[method][f"{name} {kind}"] = accuracy(target, attacked, y.repeat(len(sources)))
        return results

    return jobs.kept(folder_of(study) / f"black-box-{'-'.join(map(str, (*job, *methods)))}.json", measure)


def main() -> None:
    parser = jobs.parser_for(__doc__, Study, split=("val", "test"))
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES)[:3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    options = parser.parse_args()
    study, seeds, methods = jobs.settings_from(options, Study), options.seeds, options.methods
    print(describe_machine(study.device))
    runs = list(itertools.product(options.architectures, methods, seeds))
    results = jobs.in_parallel(partial(white_box, study), runs, options.workers)
    columns = {key: column for key, column in WHITE_BOX.items() if key in results[0]}
    jobs.print_table(jobs.by_row((f"{net}, {method}" for net, method, _ in runs), results), columns)
    if len(seeds) < 2 or not set(SURROGATES) <= set(methods):
        print("\nThe black box takes its surrogates from these runs, so it needs two seeds, plain and LOTOS.")
        return
    pairs = [(net, *pair) for net in options.architectures for pair in zip(seeds, seeds[1:] + seeds[:1], strict=True)]
    results = jobs.in_parallel(partial(black_box, study, methods), pairs, options.workers)
    names = [f"{net}, {method}" for net, *_ in pairs for method in methods]
    jobs.print_table(jobs.by_row(names, (result[method] for result in results for method in methods)), BLACK_BOX)


if __name__ == "__main__":
    main()
