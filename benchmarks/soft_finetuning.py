"""Pretrained models, fine-tuned on Fashion-MNIST and tested under small rotations, as in the soft equivariance paper.

Run: python -m benchmarks.soft_finetuning. It downloads the model, and needs timm or transformers.
A row is `plain`, `augmentation`, `averaging`, `canonicalisation`, or a setting of SoftEquivariance such as
`C18,cutoff=1,hard` or `C18,softness=0.8,position_embeddings:0.5`. `augmentation+` may stand before a setting.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from benchmarks import jobs
from benchmarks.common import CACHE, describe_machine, quiet_trainer
from benchmarks.fashion import ShuffledBatches, fashion
from lightning_robust import modules, nets
from lightning_robust.callbacks import SoftEquivariance

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
DEGREES = 30
COLUMNS = {
    "upright": ("Upright", 100, 1),
    "rotated": (f"Within {DEGREES}°", 100, 1),
    "combined": ("Combined", 100, 1),
    "error": ("Invariance error", 1, 2),
    "quarter_turns": ("90° rotations", 100, 1),
}


@dataclass(frozen=True)
class Study:
    model: str = "resnet18"
    size: int = 0  # for this and the next two, 0 takes the model's entry in MODELS
    lr: float = 0.0
    images: int = 0
    batch_size: int = 32
    split: str = "test"
    test_images: int = 600
    precision: str = "bf16-mixed"
    device: str = "cpu"


def resnet18() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def dinov2() -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = transformers.AutoModelForImageClassification.from_pretrained
    return load("facebook/dinov2-small", num_labels=10, dtype=torch.float32).train()


def small_cnn() -> nn.Module:
    return nets.standard_cnn(depth=4)


# At 65 pixels the windows of the ResNet's strides lie symmetrically, so that it can become invariant to C4.
MODELS = {
    "resnet18": (resnet18, {"size": 65, "lr": 2e-3, "images": 3200}),
    "dinov2": (dinov2, {"size": 56, "lr": 3e-5, "images": 1600}),
    "scratch": (small_cnn, {"size": 28, "lr": 3e-3, "images": 6400}),
}
BASELINES = ["plain", "augmentation", "averaging", "canonicalisation"]
SETTINGS = {
    "resnet18": [
        "C4,softness=0",
        "C4,max_error=0.01",
        "C18,cutoff=1,hard",
        "C18,cutoff=net.conv1:1,hard",
        "C18,softness=net.conv1:0.95",
    ],
    "dinov2": ["C18,softness=0.8,position_embeddings:0.5"],
    "scratch": ["C4,softness=0", "C4,max_error=0.1"],
}


def soft_settings(row: str) -> dict:
    """The callback's arguments. `path:value` sets a part of the model, and `hard` is `smooth=False`."""
    group, *entries = row.split(",")
    settings: dict = {"group": group}
    for entry in entries:
        if entry == "hard":
            settings["smooth"] = False
            continue
        if "=" in entry:
            name, entry = entry.split("=")
        path, _, value = entry.rpartition(":")
        settings.setdefault(name, {})[f"*.{path}" if path else "*"] = float(value)
    return settings


def resized(x: Tensor, size: int) -> Tensor:
    return nn.functional.interpolate(x, size, mode="bilinear").expand(-1, 3, -1, -1)


def rotated(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each image by an angle of its own, bilinear and filled with black."""
    angle = math.radians(DEGREES) * (2 * torch.rand(len(x), generator=generator) - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3).to(x)
    return nn.functional.grid_sample(x, nn.functional.affine_grid(matrices, list(x.shape), False), align_corners=False)


def quarter_turned(x: Tensor, turns: tuple[int, ...]) -> Tensor:
    """The images get these numbers of turns, one after the other."""
    turned = x.clone()
    for index, count in enumerate(turns):
        turned[index :: len(turns)] = x[index :: len(turns)].rot90(count, (2, 3))
    return turned


class TrainingBatches(ShuffledBatches):
    def __init__(self, study: Study, augment: Callable[[Tensor], Tensor], seed: int) -> None:
        super().__init__(*fashion("train", study.images, study.device), study.batch_size, seed)
        self._size, self._augment = study.size, augment

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self._augment(resized(x, self._size)), y) for x, y in super().__iter__())


def finetuned(study: Study, row: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    net, methods = MODELS[study.model][0](), row.split("+")
    optimizer = functools.partial(torch.optim.AdamW, lr=study.lr, fused=True)
    training = {"optimizer": optimizer, "scheduler": "cosine", **IMAGENET}
    if "canonicalisation" in methods:
        module = modules.CanonicalizedClassifier(net, "C4", **training)
    else:
        module = modules.Classifier(net, **training)
    augment: Callable[[Tensor], Tensor] = nn.Identity()
    if "augmentation" in methods:
        augment = functools.partial(rotated, generator=torch.Generator().manual_seed(seed))
    elif "averaging" in methods:  # one pose of each image, so that training costs what it does in the other rows
        augment = functools.partial(quarter_turned, turns=(0, 1, 2, 3))
    callbacks = [SoftEquivariance(**soft_settings(method)) for method in methods if method not in BASELINES]
    trainer = quiet_trainer(*callbacks, max_epochs=1, accelerator=study.device, devices=1, precision=study.precision)
    trainer.fit(module, TrainingBatches(study, augment, seed))
    return (nets.GroupAverage(module, "C4") if "averaging" in methods else module).to(study.device).eval()


@torch.no_grad()
def measured(study: Study, model: nn.Module) -> dict[str, float]:
    x, y = fashion(study.split, study.test_images, study.device)
    x = resized(x, study.size)

    def log_probabilities(images: Tensor) -> Tensor:
        with torch.autocast(study.device, torch.bfloat16, enabled=study.precision == "bf16-mixed"):
            return torch.cat([model(part) for part in images.split(100)]).float().log_softmax(dim=1)

    angles = torch.Generator().manual_seed(0)
    views = {"upright": x, "rotated": rotated(x, angles), "quarter_turns": quarter_turned(x, (1, 2, 3))}
    outputs = {name: log_probabilities(images) for name, images in views.items()}
    result = {name: (output.argmax(dim=1) == y).float().mean().item() for name, output in outputs.items()}
    error = nn.functional.kl_div(outputs["rotated"], outputs["upright"], reduction="batchmean", log_target=True)
    return result | {"combined": math.sqrt(result["upright"] * result["rotated"]), "error": error.item()}


def completed(study: Study) -> Study:
    return replace(study, **{name: getattr(study, name) or value for name, value in MODELS[study.model][1].items()})


def run(study: Study, job: tuple[str, int]) -> dict:
    name = "{}-{}.json".format(*job).replace(":", "@")
    path = jobs.folder_for(study, CACHE / "soft_finetuning") / name
    return jobs.kept(path, lambda: measured(study, finetuned(study, *job)))


def main() -> None:
    parser = jobs.parser_for(__doc__, Study, model=MODELS, split=["val", "test"])
    parser.add_argument("--rows", nargs="+", help="by default the baselines and the model's entry in SETTINGS")
    options = parser.parse_args()
    study = completed(jobs.settings_from(options, Study))
    print(describe_machine(study.device))
    runs = [(row, seed) for row in options.rows or BASELINES + SETTINGS[study.model] for seed in options.seeds]
    results = jobs.in_parallel(functools.partial(run, study), runs, options.workers)
    jobs.print_table(jobs.by_row([row for row, _ in runs], results), COLUMNS)


if __name__ == "__main__":
    main()
