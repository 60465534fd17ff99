"""Fine-tune a pretrained model with soft equivariance. Run: python examples/finetune_pretrained.py --softness 0

It downloads the model, and needs timm for "resnet18" or transformers for "dinov2".
"""

import argparse

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from lightning_robust.callbacks import RobustnessMonitor, SoftEquivariance
from lightning_robust.data import FashionMNISTDataModule
from lightning_robust.metrics import EquivarianceError, TransformedAccuracy
from lightning_robust.modules import Classifier
from lightning_robust.nets import Normalize

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class ToColour(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(x, self.size, mode="bilinear").expand(-1, 3, -1, -1)


def pretrained(name: str) -> tuple[nn.Module, int, float]:
    """The network with a new head, its input size, and a learning rate."""
    if name == "resnet18":
        import timm

        # At this size every strided layer gets an odd one, so that its windows are symmetric under 90° rotations.
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10), 65, 2e-3
    import transformers

    return (
        transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10),
        56,
        2e-5,
    )


def finetune(
    net: nn.Module,
    size: int,
    lr: float,
    data: lightning.LightningDataModule,
    setting: dict[str, float],
    images: int,
    test_images: int,
) -> dict[str, float]:
    """One epoch, with the callback unless `setting` is empty. Returns the test results."""
    model = nn.Sequential(ToColour(size), Normalize(**IMAGENET), net)
    module = Classifier(model, optimizer="adamw", lr=lr, scheduler="cosine")
    monitor = RobustnessMonitor(
        {
            "quarter_turns": TransformedAccuracy("C4"),
            "30_degrees": TransformedAccuracy("SO(2)", degrees=30, samples=2),
            "kl": EquivarianceError("C4", "kl"),
        }
    )
    trainer = lightning.Trainer(
        callbacks=[monitor, *([SoftEquivariance("C4", **setting)] if setting else [])],
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(Subset(data.train_dataloader().dataset, range(images)), 32))
    test_loader = DataLoader(Subset(data.test_dataloader().dataset, range(test_images)), 100)
    return dict(trainer.test(module, test_loader, verbose=False)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["resnet18", "dinov2"], default="resnet18")
    parser.add_argument("--images", type=int, default=3200)
    settings = parser.add_mutually_exclusive_group()
    settings.add_argument("--softness", type=float)
    settings.add_argument("--max-error", type=float)
    options = vars(parser.parse_args())
    setting = {name: options[name] for name in ("softness", "max_error") if options[name] is not None}
    torch.manual_seed(0)
    results = finetune(*pretrained(options["model"]), FashionMNISTDataModule(), setting, options["images"], 500)
    for name, value in results.items():
        print(f"{name:32}{value:.3f}")


if __name__ == "__main__":
    main()
