"""Pretrained models, fine-tuned on Fashion-MNIST and tested under small rotations, as in the soft equivariance paper.

Run: python -m benchmarks.soft_finetuning. It downloads the models, and needs timm and transformers.
"""

import functools
import math
import time
from dataclasses import dataclass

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
    "seconds": ("Seconds", 1, 0),
}


@dataclass(frozen=True)
class Study:
    model: str = "resnet18"
    size: int = 0  # 0 for the model's entry in MODELS, as with lr
    lr: float = 0.0
    images: int = 3200
    batch_size: int = 32
    split: str = "test"
    test_images: int = 1000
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


# With the image size and the learning rate. At 65 pixels the windows of the ResNet's strides lie symmetrically.
MODELS = {"resnet18": (resnet18, 65, 2e-3), "dinov2": (dinov2, 56, 2e-5), "scratch": (small_cnn, 32, 3e-3)}


def soft_settings(row: str) -> dict:
    """From a row such as `C18,softness=0.8,position_embeddings:0.5`, where `path:value` sets a part of the model."""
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


class TrainingBatches(ShuffledBatches):
    def __init__(self, study: Study, size: int, augment: bool, seed: int) -> None:
        count = min(study.images, 50_000)
        super().__init__(*fashion("train", count, study.device), study.batch_size, seed)
        self._size, self._angles = size, torch.Generator().manual_seed(seed) if augment else None

    def __iter__(self):
        for x, y in super().__iter__():
            x = resized(x, self._size)
            yield x if self._angles is None else rotated(x, self._angles), y


def finetuned(study: Study, row: str, seed: int, *callbacks) -> nn.Module:
    build, size, lr = MODELS[study.model]
    torch.manual_seed(seed)
    net = build()
    training = {"optimizer": lambda p, lr=study.lr or lr: torch.optim.AdamW(p, lr, fused=True), "scheduler": "cosine"}
    methods = [name for name in row.split("+") if name not in ("plain", "augmentation")]
    if methods == ["canonicalisation"]:
        module = modules.CanonicalizedClassifier(net, "C4", **IMAGENET, **training)
    elif methods == ["averaging"]:
        module = modules.Classifier(nets.GroupAverage(net, "C4"), **IMAGENET, **training)
    else:
        module = modules.Classifier(net, **IMAGENET, **training)
        callbacks += tuple(SoftEquivariance(**soft_settings(name)) for name in methods)
    batches = TrainingBatches(study, study.size or size, "augmentation" in row, seed)
    trainer = quiet_trainer(*callbacks, max_epochs=1, accelerator=study.device, devices=1, precision=study.precision)
    trainer.fit(module, batches)
    return module.to(study.device).eval()


@torch.no_grad()
def measured(study: Study, model: nn.Module) -> dict[str, float]:
    x, y = fashion(study.split, study.test_images, study.device)
    x = resized(x, study.size or MODELS[study.model][1])

    def log_probabilities(images: Tensor) -> Tensor:
        with torch.autocast(study.device, torch.bfloat16, enabled=study.precision == "bf16-mixed"):
            return torch.cat([model(part) for part in images.split(100)]).float().log_softmax(dim=1)

    turned = x.clone()
    for turns in (1, 2, 3):
        turned[turns - 1 :: 3] = x[turns - 1 :: 3].rot90(turns, (2, 3))
    views = {"upright": x, "rotated": rotated(x, torch.Generator().manual_seed(0)), "quarter_turns": turned}
    outputs = {name: log_probabilities(images) for name, images in views.items()}
    result = {name: (output.argmax(dim=1) == y).float().mean().item() for name, output in outputs.items()}
    error = nn.functional.kl_div(outputs["rotated"], outputs["upright"], reduction="batchmean", log_target=True)
    return result | {"combined": math.sqrt(result["upright"] * result["rotated"]), "error": error.item()}


def run(study: Study, job: tuple[str, int]) -> dict:
    def compute() -> dict:
        start = time.process_time()
        return measured(study, finetuned(study, *job)) | {"seconds": time.process_time() - start}

    name = "{}-{}.json".format(*job).replace(":", "@")
    return jobs.kept(jobs.folder_for(study, CACHE / "soft_finetuning") / name, compute)


def main() -> None:
    parser = jobs.parser_for(__doc__, Study, model=MODELS, split=["val", "test"])
    parser.add_argument("--rows", nargs="+")
    options = parser.parse_args()
    study = jobs.settings_from(options, Study)
    print(describe_machine(study.device))
    runs = [(row, seed) for seed in options.seeds for row in options.rows]
    results = jobs.in_parallel(functools.partial(run, study), runs, options.workers)
    jobs.print_table(jobs.by_row([row for row, _ in runs], results), COLUMNS)


if __name__ == "__main__":
    main()
